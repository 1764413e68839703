"""4-bit integers under 16-bit scales, decoded two at a time in bf16."""

from math import inf

from ptx.gemm.decoders.fields import BOTH_HALVES, TO_FLOAT, Decoder, constant_reader, field_reader
from ptx.gemm.decoders.packing import Packing
from ptx.instructions.arithmetic import (
    absolute,
    bf16_pair_fma,
    bf16_pair_product,
    half_twice,
    mask_and_set,
    pack_bf16,
    pick_bytes,
    subtract,
)
from ptx.language import Words, bits_of, device_function, each, float32, from_bits, int32, select, stretched

_ONE = 0x3F80 * BOTH_HALVES
_BASE = 0x4300 * BOTH_HALVES  # 128, to which a code in the lowest bits adds as an integer.
_NEGATIVE_BASE = 0xC300
_NIBBLES = 0xF * BOTH_HALVES
_SHIFTS = (0, 4, 8, 12) * 4
_for_each_pair = stretched(4)
_widen_fp16 = TO_FLOAT["fp16"]


@device_function
def _negative_zero_point(word: int, shift: int) -> int:
    return pick_bytes(word, _NEGATIVE_BASE, 0x5050 + (shift >> 3) * 0x101)


@device_function
def _integers(word: int, shift: int, negative_zero_point: int) -> int:
    return bf16_pair_fma(mask_and_set(word >> shift, _NIBBLES, _BASE), _ONE, negative_zero_point)


@device_function
def _bf16_scale(word: int, shift: int) -> int:
    return half_twice(word, shift)


@device_function
def _leading_bits(scale: float) -> float:
    return from_bits(bits_of(scale) & -0x10000)


@device_function
def _head_of_fp16(word: int, shift: int) -> int:
    return half_twice(bits_of(_widen_fp16(word, shift)), 16)


@device_function
def _tail_of_fp16(word: int, shift: int) -> int:
    scale = _widen_fp16(word, shift)
    tail = select(absolute(scale) < float32(inf), subtract(scale, _leading_bits(scale)), float32(0))
    return pack_bf16(tail, tail)


def decoder(packing: Packing) -> Decoder:
    scale, zero = packing.field("scale"), packing.field("zero")
    assert scale is not None
    if zero is None:
        read_zero_points = constant_reader((_NEGATIVE_BASE + packing.zero) * BOTH_HALVES, int32)
    else:
        read_zero_points = field_reader(packing, zero, _negative_zero_point)
    read_scales = field_reader(packing, scale, _bf16_scale)
    read_heads = field_reader(packing, scale, _head_of_fp16)
    read_tails = field_reader(packing, scale, _tail_of_fp16)

    @device_function
    def under_bf16(codes: Words, header: Words, table: int) -> Words:
        integers = each(_integers, _for_each_pair(codes), _SHIFTS, read_zero_points(header))
        return each(bf16_pair_product, integers, read_scales(header))

    @device_function
    def under_fp16(codes: Words, header: Words, table: int) -> Words:
        """A scale is split into 8 leading bits and 3 more. A product with those is exact: only the FMA rounds."""
        integers = each(_integers, _for_each_pair(codes), _SHIFTS, read_zero_points(header))
        return each(bf16_pair_fma, integers, read_heads(header), each(bf16_pair_product, integers, read_tails(header)))

    return under_bf16 if scale.type == "bf16" else under_fp16
