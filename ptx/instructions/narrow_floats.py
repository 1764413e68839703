"""Conversions to and from FP8 and FP4: by one instruction where the target has it, and else by a few."""

from ptx.instructions.arithmetic import absolute, add, larger, minimum_number, unpack_fp16
from ptx.language import (
    Floats,
    Operation,
    b16,
    b32,
    bits_of,
    device_function,
    f32,
    fold,
    from_bits,
    instruction,
    int32,
    only_where,
    select,
)
from ptx.targets import target_named

_ONE, _EXPONENT, _LARGEST_FP4 = 0x3F800000, 0x7F800000, 6.0
_LEAST_NORMAL_E4M3, _LARGEST_E4M3 = 127 - 6 << 23, 448.0
_SHIFTS = tuple(range(0, 32, 4))

_convert_to_e2m1 = instruction(
    "{\n.reg .b8 pair<4>;\n"
    + "".join(f"cvt.rn.satfinite.e2m1x2.f32 pair{i}, ${2 * i + 2}, ${2 * i + 1};\n" for i in range(4))
    + "mov.b32 $0, {pair0, pair1, pair2, pair3};\n}",
    b32,
    *[f32] * 8,
    pure=True,
)


_fp16_pair_product = instruction("mul.rn.f16x2 $0, $1, $2;", b32, b32, b32, pure=True)


@device_function
def _rounded(size: float, least_binade: int, mantissa_bits: int) -> int:
    """The code of a magnitude. Adding a power of two rounds it, and leaves the number of its units in the last bits."""
    binade = larger(bits_of(size) & _EXPONENT, least_binade)
    rounder = int32(binade + (23 - mantissa_bits << 23))
    return int32(bits_of(add(size, from_bits(rounder))) - rounder + (binade - least_binade >> 23 - mantissa_bits))


@device_function
def _e4m3_code(value: float) -> int:
    code = _rounded(minimum_number(absolute(value), _LARGEST_E4M3), _LEAST_NORMAL_E4M3, 3)
    return select(value == value, int32(code | bits_of(value) >> 24 & 0x80), 0x7F)


@device_function
def _pack_e4m3_one_by_one(first: float, second: float) -> int:
    return int32(_e4m3_code(first) | _e4m3_code(second) << 8)


@device_function
def _widen_e4m3_by_shifts(codes: int) -> int:
    """A code goes into the low end of fp16's exponent, and a product mends the bias. The last code becomes NaN."""
    halves = int32((codes & 0xFF) << 8 | (codes & 0xFF00) << 16)
    sizes = int32(halves >> 1 & 0x3F803F80)
    return _fp16_pair_product(halves & -0x7FFF8000 | sizes | (sizes + 0x00800080 & 0x40004000), 0x5C005C00)


pack_e4m3 = only_where(
    lambda target: target.converts_fp8,
    instruction("cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;", b16, f32, f32, pure=True),
    _pack_e4m3_one_by_one,
)
e4m3_to_fp16_pair = only_where(
    lambda target: target.converts_fp8,
    instruction("cvt.rn.f16x2.e4m3x2 $0, $1;", b32, b16, pure=True),
    _widen_e4m3_by_shifts,
)


@device_function
def unpack_e4m3(code: int) -> float:
    return unpack_fp16(e4m3_to_fp16_pair(code))[0]


@device_function
def _pack_e2m1_at_once(values: Floats) -> int:
    return _convert_to_e2m1(*values)


@device_function
def _insert_e2m1(word: int, value: float, shift: int) -> int:
    code = _rounded(minimum_number(absolute(value), _LARGEST_FP4), _ONE, 1)
    return int32(word | (code | bits_of(value) >> 28 & 8) << shift)


@device_function
def _pack_e2m1_one_by_one(values: Floats) -> int:
    return fold(_insert_e2m1, int32(0), values, _SHIFTS)


def e2m1_packer(arch: str) -> Operation:
    """`word = pack(eight floats)`, lowest first. Values saturate, and the NaN that arithmetic makes becomes 6."""
    return _pack_e2m1_at_once if target_named(arch).converts_fp4 else _pack_e2m1_one_by_one
