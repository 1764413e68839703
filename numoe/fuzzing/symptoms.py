"""What comes of calling a kernel: its arrays, or how it failed."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

Arrays = dict[str, np.ndarray]


class Symptom(NamedTuple):
    """How a kernel failed."""

    kind: str  # wrong_values, wrong_type, raised, crashed, hung, changed_input, unrepeatable or overwritten.
    evidence: str
    seen: Mapping[str, np.ndarray] = {}
    rows: tuple[int, ...] = ()

    @property
    def fatal(self) -> bool:
        return self.kind in ("crashed", "hung")


Outcome = Arrays | Symptom
