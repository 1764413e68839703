"""`cvt`."""

from collections.abc import Callable

import numpy as np

from ptx.interpreter.block import Run
from ptx.interpreter.decoder import Instruction, instruction
from ptx.interpreter.instructions.elements import spread
from ptx.interpreter.rounding import ROUNDINGS, flush_subnormals, integer_to_odd, limits, round_to, saturate
from ptx.interpreter.types import DTYPES, FLOATS, HALF_PAIRS, INTEGERS, element_type, width

Convert = Callable[[np.ndarray], np.ndarray]

WHOLE = ("u8", "s8", *INTEGERS)
BYTE_PAIRS = ("e4m3x2", "e5m2x2")
PAIRS = HALF_PAIRS + BYTE_PAIRS
MICROSCALING = ("e2m1x2", "ue8m0x2")
TO_INTEGRAL = {f"{mode}i": function for mode, function in ROUNDINGS.items()}


@instruction("cvt")
def convert(ins: Instruction) -> Run:
    target, source = (ins.choice(*WHOLE, *FLOATS, *PAIRS, *MICROSCALING) for _ in range(2))
    if target in MICROSCALING or source in MICROSCALING:
        return convert_microscaling(ins, target, source)
    if target in PAIRS or source in PAIRS:
        return convert_pair(ins, target, source)
    if source in WHOLE:
        function = resize(ins, target, source) if target in WHOLE else from_integer(ins, target)
    else:
        function = to_integer(ins, target, source) if target in WHOLE else between_floats(ins, target, source)
    if "f32" in (target, source) and ins.flag("ftz"):
        function = flushing(function, target, source)
    return ins.compute(function, target, source, wider=True)


def flushing(function: Convert, target: str, source: str) -> Convert:
    def flushed(a: np.ndarray) -> np.ndarray:
        result = function(flush_subnormals(a, source) if source == "f32" else a)
        return flush_subnormals(result, target) if target == "f32" else result

    return flushed


def resize(ins: Instruction, target: str, source: str) -> Convert:
    if not ins.flag("sat"):
        return np.asarray
    to, of = np.iinfo(DTYPES[target]), np.iinfo(DTYPES[source])
    return lambda a: a.clip(max(to.min, of.min), min(to.max, of.max))


def from_integer(ins: Instruction, target: str) -> Convert:
    if target == "f64":
        ins.choice("rn")
        return lambda a: a.astype(np.float64)
    mode = ins.choice(*ROUNDINGS)
    return lambda a: round_to(integer_to_odd(a), target, mode)


def to_integer(ins: Instruction, target: str, source: str) -> Convert:
    to_integral, dtype = TO_INTEGRAL[ins.choice(*TO_INTEGRAL)], DTYPES[target]
    ins.flag("sat")  # It always saturates.
    lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    from_nan = np.array(1 << width(target) - 1 if source == "f64" or width(target) == 64 else 0).astype(dtype)

    def clamped(a: np.ndarray) -> np.ndarray:
        whole = to_integral(a.astype(np.float64))
        result = np.where(whole >= float(highest + 1), dtype.type(highest), np.maximum(whole, lowest).astype(dtype))
        return np.where(a != a, from_nan, result)

    return clamped


def between_floats(ins: Instruction, target: str, source: str) -> Convert:
    to_integral = TO_INTEGRAL.get(ins.option(*TO_INTEGRAL) or "") if target == source else None
    narrows = width(target) < width(source)
    mode = ins.choice(*ROUNDINGS) if narrows else ins.option(*ROUNDINGS) or "rn"
    saturates = ins.flag("sat")
    clamps_negatives, finite = (narrows and target != "f32" and ins.flag(name) for name in ("relu", "satfinite"))
    if target in ("e4m3", "e5m2") and not finite:
        raise ins.error("needs .satfinite")
    if (target, source) == ("f32", "bf16") and not saturates:
        return lambda a: a.astype(np.float32)  # A shift, which keeps a NaN's bits.
    wide, largest = np.float64 if source == "f64" else np.float32, limits(target)[2]

    def converted(a: np.ndarray) -> np.ndarray:
        values: np.ndarray = a.astype(wide, copy=False)
        if to_integral:
            values = to_integral(values)
        if saturates:
            values = saturate(values)
        if clamps_negatives:
            values = np.where(values <= 0, 0, values)
        if finite:
            values = np.minimum(np.maximum(values, -largest), largest)
        return round_to(values, target, mode)

    return converted


def convert_pair(ins: Instruction, target: str, source: str) -> Run:
    if (
        target not in PAIRS
        or source not in ("f32", *PAIRS)
        or width(element_type(target)) == width(element_type(source))
    ):
        raise ins.error("the interpreter does not know this pair of types")
    return on_pairs(ins, between_floats(ins, element_type(target), element_type(source)), target, source)


def on_pairs(ins: Instruction, function: Convert, target: str, source: str) -> Run:
    """`function` takes the elements of all pairs in a row, low before high."""
    packed = DTYPES[target]
    if source == "f32":
        return ins.compute(
            lambda high, low: function(np.array((low, high)).T.ravel()).view(packed), target, "f32", "f32"
        )
    return ins.compute(lambda a: function(a.copy().view(DTYPES[element_type(source)])).view(packed), target, source)


def convert_microscaling(ins: Instruction, target: str, source: str) -> Run:
    ins.needs_target(lambda target: target.converts_fp4)
    if target == "e2m1x2" and source in ("f32", *HALF_PAIRS):
        return on_pairs(ins, to_fp4(ins), target, source)
    if target == "ue8m0x2" and source in ("f32", "bf16x2"):
        return on_pairs(ins, to_scales(ins), target, source)
    if (target, source) not in (("f16x2", "e2m1x2"), ("bf16x2", "ue8m0x2")):
        raise ins.error("the interpreter does not know this pair of types")
    ins.choice("rn")
    is_fp4 = source == "e2m1x2"
    clamps_negatives = is_fp4 and ins.flag("relu")

    def widened(codes: np.ndarray) -> np.ndarray:
        values = (spread(codes.view(np.uint8), 4).view(codes.dtype) if is_fp4 else codes).astype(np.float32)
        return round_to(np.where(values <= 0, 0, values) if clamps_negatives else values, element_type(target), "rn")

    return on_pairs(ins, widened, target, source)


def to_fp4(ins: Instruction) -> Convert:
    ins.choice("rn")
    ins.choice("satfinite")
    clamps_negatives, largest = ins.flag("relu"), limits("e2m1")[2]

    def packed(a: np.ndarray) -> np.ndarray:
        values = np.where(a != a, largest, a.astype(np.float32).clip(-largest, largest))  # FP4 has no NaN.
        codes = (np.where(values <= 0, 0, values) if clamps_negatives else values).astype(DTYPES["e2m1"]).view(np.uint8)
        return codes[::2] | codes[1::2] << 4

    return packed


def to_scales(ins: Instruction) -> Convert:
    """The sign is dropped, and what lies below the smallest scale becomes that, as in CUDA's own cuda_fp8.hpp."""
    rounds_up, finite = ins.choice("rz", "rp") == "rp", ins.flag("satfinite")

    def codes(a: np.ndarray) -> np.ndarray:
        sizes = np.abs(a.astype(np.float64)).clip(2.0**-127, 2.0**128)
        fractions, exponents = np.frexp(sizes)
        biased = np.minimum(exponents + 126 + (rounds_up & (fractions > 0.5)), 0xFE if finite else 0xFF)
        return np.where(a != a, 0xFF, biased).astype(np.uint8)

    return codes
