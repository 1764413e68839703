"""Floating-point instructions that treat each element of their registers alike."""

from collections.abc import Callable

import numpy as np

from ptx.interpreter.block import Run
from ptx.interpreter.decoder import Instruction
from ptx.interpreter.rounding import flush_subnormals
from ptx.interpreter.types import DTYPES, element_type

Function = Callable[..., np.ndarray]


def elementwise(ins: Instruction, function: Function, type_: str, sources: int) -> Run:
    """Applies a function to each element of the registers, with `.ftz` on its sources and result."""
    element, inner = element_type(type_), function
    if element in ("f16", "f32") and ins.flag("ftz"):

        def inner(*values: np.ndarray) -> np.ndarray:
            return flush_subnormals(function(*(flush_subnormals(value, element) for value in values)), element)

    def on_pairs(*pairs: np.ndarray) -> np.ndarray:
        return inner(*(pair.copy().view(DTYPES[element]) for pair in pairs)).view(DTYPES[type_])

    return ins.compute(inner if element == type_ else on_pairs, type_, *[type_] * sources)
