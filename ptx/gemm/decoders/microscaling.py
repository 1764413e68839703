"""MXFP8, MXFP4 and NVFP4, decoded from the bytes as they are stored."""

from ptx.gemm.decoders.hooks import WeightDecoder
from ptx.gemm.spec import GemmSpec
from ptx.instructions.arithmetic import (
    bf16_pair_fma,
    bf16_pair_product,
    dot_of_bytes,
    e4m3_to_fp16_pair,
    larger,
    pack_bf16,
    pick_bytes,
    unpack_fp16,
)
from ptx.instructions.memory import load_byte_if, load_shared_int
from ptx.instructions.threads import WARP, lane_index
from ptx.language import Words, device_function, each, int32

_BOTH_HALVES = 0x10001
_TABLE_ROW = 4 * WARP


def decoder(spec: GemmSpec) -> WeightDecoder:
    widen_scale = e8m0_twice if spec.scale == "e8m0" else _e4m3_twice
    if spec.weights == "e4m3":
        return WeightDecoder(_e4m3_pairs, load_byte_if, widen_scale)
    return WeightDecoder(_e2m1_pairs, load_byte_if, widen_scale, _e2m1_table_word)


@device_function
def _e2m1_table_word(offset: int) -> int:
    """The two values of the byte whose row that is. Looking them up takes a third of the instructions."""
    # Each nibble goes into bf16's sign and lowest exponent bits; the product mends the bias.
    nibbles = int32(offset // _TABLE_ROW * 0x1001 & 0xF * _BOTH_HALVES)
    return bf16_pair_product(nibbles * 0x1040 & 0x81C0 * _BOTH_HALVES, (126 + 127 << 7) * _BOTH_HALVES)


@device_function
def _e2m1_pair(word: int, table: int) -> int:
    return load_shared_int(dot_of_bytes(word, _TABLE_ROW << 8 * (lane_index() & 3), table + 4 * lane_index()))


@device_function
def _e2m1_pairs(words: Words, table: int) -> Words:
    return each(_e2m1_pair, words, table)


@device_function
def _e4m3_pair(codes: int) -> int:
    low, high = unpack_fp16(e4m3_to_fp16_pair(codes))
    return pack_bf16(low, high)


@device_function
def _e4m3_pairs(words: Words, table: int) -> Words:
    mine = int32(0x10 + 0x22 * (lane_index() & 3))
    return _e4m3_pair(pick_bytes(words[0], words[1], mine)), _e4m3_pair(pick_bytes(words[2], words[3], mine))


@device_function
def e8m0_twice(code: int) -> int:
    # Code 0 is a subnormal. Code 255 reads as infinity, which the FMA turns into NaN.
    power = int32(larger(code << 7, 0x40) * _BOTH_HALVES)
    return bf16_pair_fma(power, 0, power)


@device_function
def _e4m3_twice(code: int) -> int:
    return _e4m3_pair(code * 0x101)
