"""Conversions to FP4 and from FP8."""

from ptx.instructions.arithmetic import absolute, add, e4m3_to_fp16_pair, larger, minimum_number, unpack_fp16
from ptx.language import (
    Floats,
    Operation,
    b32,
    bits_of,
    device_function,
    f32,
    fold,
    from_bits,
    instruction,
    int32,
)
from ptx.targets import target_named

_ONE, _EXPONENT, _LARGEST_FP4 = 0x3F800000, 0x7F800000, 6.0
_SHIFTS = tuple(range(0, 32, 4))

_convert_to_e2m1 = instruction(
    "{\n.reg .b8 pair<4>;\n"
    + "".join(f"cvt.rn.satfinite.e2m1x2.f32 pair{i}, ${2 * i + 2}, ${2 * i + 1};\n" for i in range(4))
    + "mov.b32 $0, {pair0, pair1, pair2, pair3};\n}",
    b32,
    *[f32] * 8,
    pure=True,
)


@device_function
def unpack_e4m3(code: int) -> float:
    return unpack_fp16(e4m3_to_fp16_pair(code))[0]


@device_function
def _pack_e2m1_at_once(values: Floats) -> int:
    return _convert_to_e2m1(*values)


@device_function
def _insert_e2m1(word: int, value: float, shift: int) -> int:
    # Adding 2^22 times the binade rounds to half of it, and leaves the number of such halves in the last bits.
    size = minimum_number(absolute(value), _LARGEST_FP4)
    binade = larger(bits_of(size) & _EXPONENT, _ONE)
    rounder = int32(binade + (22 << 23))
    code = bits_of(add(size, from_bits(rounder))) - rounder + ((binade - _ONE) >> 22)
    return int32(word | (code | bits_of(value) >> 28 & 8) << shift)


@device_function
def _pack_e2m1_one_by_one(values: Floats) -> int:
    return fold(_insert_e2m1, int32(0), values, _SHIFTS)


def e2m1_packer(arch: str) -> Operation:
    """`word = pack(eight floats)`, lowest first. Values saturate, and the NaN that arithmetic makes becomes 6."""
    return _pack_e2m1_at_once if target_named(arch).converts_fp4 else _pack_e2m1_one_by_one
