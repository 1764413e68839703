"""`.approx` and `.full`. The ISA bounds their error and hides their bits, so they give the nearest number here."""

import numpy as np

from ptx.interpreter.block import Run
from ptx.interpreter.caveats import Caveat
from ptx.interpreter.decoder import Instruction, instruction
from ptx.interpreter.instructions.elementwise import Function, elementwise
from ptx.interpreter.rounding import flush_subnormals, round_to
from ptx.interpreter.types import HALF_PAIRS, element_type

WITH_HALVES = ("f32", "f16", "bf16", *HALF_PAIRS)
FUNCTIONS: dict[str, tuple[Function, tuple[str, ...]]] = {
    "ex2": (np.exp2, WITH_HALVES),
    "tanh": (np.tanh, WITH_HALVES),
    "lg2": (np.log2, ("f32",)),
    "sin": (np.sin, ("f32",)),
    "cos": (np.cos, ("f32",)),
    "sqrt": (np.sqrt, ("f32",)),
    "rcp": (np.reciprocal, ("f32", "f64")),
    "rsqrt": (lambda a: 1 / np.sqrt(a), ("f32", "f64")),
}
UPPER_WORD = np.uint64(0xFFFFFFFF << 32)


def upper_word(values: np.ndarray) -> np.ndarray:
    """All that the `.approx.ftz.f64` forms read and write."""
    return flush_subnormals((values.view(np.uint64) & UPPER_WORD).view(np.float64), "f64")


@instruction(*(f"{name}.approx" for name in FUNCTIONS))
def approximate(ins: Instruction) -> Run:
    function, types = FUNCTIONS[ins.opcode.removesuffix(".approx")]
    type_ = ins.choice(*types)
    element = element_type(type_)
    flushes = element in ("bf16", "f64") and ins.flag("ftz")  # `elementwise` takes the flag of the other types.

    def nearest(a: np.ndarray) -> np.ndarray:
        return round_to(function(a.astype(np.float64)), element, "rn")

    def flushed(a: np.ndarray) -> np.ndarray:
        if element == "f64":
            return upper_word(function(upper_word(a)))
        return flush_subnormals(nearest(flush_subnormals(a, element)), element)

    return ins.with_caveat(Caveat.APPROXIMATE, elementwise(ins, flushed if flushes else nearest, type_, 1))


@instruction("div.approx", "div.full")
def divide(ins: Instruction) -> Run:
    type_, by_reciprocal = ins.choice("f32"), ins.opcode == "div.approx"

    def quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if by_reciprocal:  # The reciprocal of a number above 2^126 is subnormal, and is flushed.
            b = np.where(np.abs(b) > 2.0**126, np.copysign(np.float32(np.inf), b), b)
        return round_to(a / b, type_, "rn")

    return ins.with_caveat(Caveat.APPROXIMATE, elementwise(ins, quotient, type_, 2))
