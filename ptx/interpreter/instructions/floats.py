"""Floating-point arithmetic. The approximate forms are in approximations.py."""

from fractions import Fraction
from functools import reduce

import numpy as np

from ptx.interpreter.block import Run
from ptx.interpreter.caveats import Caveat
from ptx.interpreter.decoder import Instruction, instruction
from ptx.interpreter.instructions.elementwise import Function, elementwise
from ptx.interpreter.rounding import ROUNDINGS, add_to_odd, round_to, saturate, with_canonical_nans
from ptx.interpreter.types import DTYPES, FLOATS, HALF_PAIRS, bit_type, element_type, width

TYPES = FLOATS + HALF_PAIRS


def exact_fma(a: float, b: float, c: float) -> float:
    if not (np.isfinite(a) and np.isfinite(b)) or a == 0 or b == 0:
        return a * b + c
    if not np.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return np.inf if exact > 0 else -np.inf


def fma_float32(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    product = np.multiply(a, b, dtype=np.float64)
    total = product + c
    # Rounding twice goes wrong only from a tie, and a float32 tie has its low 28 bits clear in float64.
    suspect = (total.view(np.int64) & 0xFFFFFFF == 0) & (total != total.astype(np.float32))
    return add_to_odd(product, c.astype(np.float64), "rn") if np.count_nonzero(suspect) else total


# Opcode: how many sources; the result in float64, good for any rounding to float32 or less; NumPy's own, to nearest.
ARITHMETIC: dict[str, tuple[int, Function, Function]] = {
    "add": (2, lambda mode, a, b: add_to_odd(a, b, mode), np.add),
    "sub": (2, lambda mode, a, b: add_to_odd(a, -b, mode), np.subtract),
    "mul": (2, lambda _, a, b: a * b, np.multiply),
    "fma": (3, lambda mode, a, b, c: add_to_odd(a * b, c, mode), fma_float32),
    "mad": (3, lambda mode, a, b, c: add_to_odd(a * b, c, mode), fma_float32),
    "div": (2, lambda _, a, b: a / b, np.divide),
    "rcp": (1, lambda _, a: 1 / a, np.reciprocal),
    "sqrt": (1, lambda _, a: np.sqrt(a), np.sqrt),
}


@instruction(*ARITHMETIC, types=TYPES)
@instruction("add", "sub", "mul", "fma", types=("f32x2",))
def arithmetic(ins: Instruction) -> Run:
    type_ = ins.choice(*TYPES, "f32x2")
    if type_ == "f32x2":
        ins.needs_target(lambda target: target.has_float_pairs)
    element = element_type(type_)
    sources, exact, nearest = ARITHMETIC[ins.opcode]
    modes = tuple(ROUNDINGS) if element == "f32" else ("rn",)
    stated = ins.option(*modes) if ins.opcode in ("add", "sub", "mul") else ins.choice(*modes)
    mode = stated or "rn"
    saturates = element in ("f16", "f32") and ins.flag("sat")
    if element == "f64" and sources == 3:
        nearest = np.vectorize(exact_fma, otypes=[np.float64])
    flushes = element == "f32" and "ftz" in ins.modifiers
    is_native = mode == "rn" and element in ("f32", "f64") and not flushes

    def rounded(*values: np.ndarray) -> np.ndarray:
        wide = nearest(*values) if is_native else exact(mode, *(value.astype(np.float64) for value in values))
        if flushes:  # What counts is whether the result would be subnormal if the exponent had no lower limit.
            wide = np.where(np.abs(round_to(2 * wide, element, mode)) < 2.0**-125, 0 * wide, wide)
        result = round_to(wide, element, mode)
        return saturate(result) if saturates else result

    run = elementwise(ins, rounded, type_, sources)
    return run if stated else ins.with_caveat(Caveat.FUSABLE, run)


@instruction("abs", "neg", types=TYPES)
def change_sign(ins: Instruction) -> Run:
    """The ISA leaves the bits of a NaN's result open; here only its sign changes."""
    type_ = ins.choice(*TYPES)
    element = element_type(type_)
    bits = DTYPES[bit_type(element)]
    sign = bits.type(1 << width(element) - 1)
    if ins.opcode == "abs":
        return elementwise(ins, lambda a: (a.view(bits) & ~sign).view(a.dtype), type_, 1)
    return elementwise(ins, lambda a: (a.view(bits) ^ sign).view(a.dtype), type_, 1)


@instruction("copysign")
def copy_sign(ins: Instruction) -> Run:
    type_ = ins.choice("f32", "f64")
    return ins.compute(lambda a, b: np.copysign(b, a), type_, type_, type_)


@instruction("min", "max", types=TYPES)
def extreme(ins: Instruction) -> Run:
    type_ = ins.choice(*TYPES)
    element = element_type(type_)
    bits, keeps_nans = DTYPES[bit_type(element)], element != "f64" and ins.flag("NaN")
    beats, of_zeros = (np.greater, np.bitwise_and) if ins.opcode == "max" else (np.less, np.bitwise_or)
    xors_signs = element != "f64" and ins.flag("xorsign") and bool(ins.choice("abs"))

    def better(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a_is_nan, b_is_nan = a != a, b != b
        result = np.where(beats(a, b) | b_is_nan, a, b)
        if np.count_nonzero(equal := a == b):  # -0 is less than +0.
            np.copyto(result.view(bits), of_zeros(a.view(bits), b.view(bits)), where=equal)
        return with_canonical_nans(result, a_is_nan | b_is_nan if keeps_nans else a_is_nan & b_is_nan, element)

    def by_magnitude(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        result = better(np.abs(a), np.abs(b))
        return np.where((np.signbit(a) != np.signbit(b)) & (result == result), -result, result)

    if xors_signs:
        return elementwise(ins, by_magnitude, type_, 2)
    sources = 3 if type_ == "f32" and len(ins.operands) == 4 else 2
    return elementwise(ins, lambda *values: reduce(better, values), type_, sources)


TESTS: dict[str, Function] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: a == a,
    "notanumber": np.isnan,
    "normal": lambda a: np.isfinite(a) & ((a == 0) | (np.abs(a) >= np.finfo(a.dtype).tiny)),  # Zero counts.
    "subnormal": lambda a: (a != 0) & (np.abs(a) < np.finfo(a.dtype).tiny),
}


@instruction("testp")
def classify(ins: Instruction) -> Run:
    return ins.compute(TESTS[ins.choice(*TESTS)], "pred", ins.choice("f32", "f64"))
