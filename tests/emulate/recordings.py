"""Other people's recordings of tensor cores, which are not part of the repository."""

from pathlib import Path

import numpy as np
import pytest


def recorded(name):
    for folder in Path(__file__).parents:
        if (folder / "shared" / "vectors").is_dir():
            return dict(np.load(folder / "shared" / "vectors" / f"{name}.npz"))
    pytest.skip("no folder above this one has the third-party recordings in shared/vectors")
