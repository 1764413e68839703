"""From a chunk's words to its 32 weights in float32, exactly, for each type.

A code that is masked where it lies, in half of a word, is a subnormal float16: the code times a power of two. So one
mask serves two codes, a conversion makes each a float32, and one FMA applies the scale and the offset.
"""

from functools import cache
from typing import NamedTuple

from emulate.formats.ggml import BLOCK_TYPES, BlockType
from numoe.ops.fma.fragments import (
    Chunk,
    Factors,
    HalfFactors,
    byte_word_of_pair,
    factor_of_column,
    high_word_of_pair,
    nibble_scale_of_column,
    nibble_word_of_pair,
    nibble_words,
)
from numoe.ops.fma.layout import PAIRS, high_bits, high_place, layout_of
from ptx.instructions.arithmetic import fma, multiply, unpack_bf16, unpack_fp16
from ptx.language import Operation, Words, b32, device_function, each, f32, flatten, float32, from_bits, instruction

_UNIT = 2.0**24  # Undoes the exponent of float16's subnormals.
_BOTH_HALVES = 0x10001

_masked = instruction("and.b32 $0, $1, $2;", b32, b32, b32, pure=True)
_with_masked = instruction("lop3.b32 $0, $1, $2, $3, 0xF8;", b32, b32, b32, b32, pure=True)  # a | b & c
_rotated = instruction("shf.r.wrap.b32 $0, $1, $1, $2;", b32, b32, b32, pure=True)
_picked = instruction("prmt.b32 $0, $1, 0, $2;", b32, b32, b32, pure=True)
_to_float = instruction("cvt.rn.f32.s32 $0, $1;", f32, b32, pure=True)
_EVEN_AND_ODD_BYTES = (0x4240, 0x4341)
_SIGNED_BYTES = (0x8880, 0x9991)


class ChunkDecoder(NamedTuple):
    factors: Operation  # From a segment's header to two floats.
    weights: Operation  # From a chunk's words and those floats to 32 weights.


@cache
def chunk_decoder(name: str) -> ChunkDecoder:
    if name in BLOCK_TYPES:
        return _block_decoder(BLOCK_TYPES[name])
    widen = {"gguf_bf16": unpack_bf16, "gguf_f16": unpack_fp16, "gguf_f32": from_bits}[name]

    @device_function
    def weights(words: Words, factors: Factors) -> Chunk:
        return flatten(each(widen, words))

    return ChunkDecoder(_no_factors, weights)


@device_function
def _no_factors(header: int) -> Factors:
    return float32(0), float32(0)


@device_function
def _segment_factors(header: int) -> Factors:
    d, m = unpack_fp16(header)
    return multiply(d, _UNIT), multiply(m, -1.0)


def _block_decoder(kind: BlockType) -> ChunkDecoder:
    codes = _pairs_of_codes(kind)
    scaling = _scaling(kind)
    last = (sum(layout_of(kind.name).planes) - 1) // 4
    # Odd pairs of nibbles lie four bits higher than even ones, and so take a sixteenth of the scale.
    scale_of_column = nibble_scale_of_column if kind.codes.bits < 8 else factor_of_column

    @device_function
    def weights(words: Words, factors: Factors) -> Chunk:
        scales, offsets = scaling(words[last], factors)
        scales = scale_of_column(scales, each(multiply, scales, 1 / 16))
        return each(fma, flatten(each(unpack_fp16, codes(words))), scales, factor_of_column(offsets))

    return ChunkDecoder(_segment_factors if kind.scales else _no_factors, weights)


def _scaling(kind: BlockType) -> Operation:
    """`scaling(word, factors)` gives the scales and the offsets of a chunk's two halves. All its products are exact."""
    centre = -kind.codes.zero / _UNIT

    @device_function
    def by_integers_with_min(word: int, factors: Factors) -> tuple[HalfFactors, HalfFactors]:
        scale, offset = each(multiply, factors, each(_to_float, each(_picked, word, _SIGNED_BYTES)))
        return (scale, scale), (offset, offset)

    @device_function
    def by_integers(word: int, factors: Factors) -> tuple[HalfFactors, HalfFactors]:
        scales = each(multiply, factors[0], each(_to_float, each(_picked, word, _SIGNED_BYTES)))
        return scales, each(multiply, scales, centre)

    @device_function
    def by_halves_with_min(word: int, factors: Factors) -> tuple[HalfFactors, HalfFactors]:
        d, m = unpack_fp16(word)
        scale = multiply(d, _UNIT)
        return (scale, scale), (m, m)

    @device_function
    def by_half(word: int, factors: Factors) -> tuple[HalfFactors, HalfFactors]:
        scale = multiply(unpack_fp16(word)[0], _UNIT)
        offset = multiply(scale, centre)
        return (scale, scale), (offset, offset)

    if kind.scales:
        return by_integers_with_min if kind.mins else by_integers
    return by_half if kind.m is None else by_halves_with_min


def _pairs_of_codes(kind: BlockType) -> Operation:
    """`codes(words)` gives 16 words, each with a code in either half and nothing else."""
    pairs = range(PAIRS)
    bits = high_bits(kind)
    if kind.codes.bits == 8:
        bytes_of_pair = _EVEN_AND_ODD_BYTES * (PAIRS // 2)

        @device_function
        def from_bytes(words: Words) -> Words:
            return each(_picked, byte_word_of_pair(words), bytes_of_pair)

        return from_bytes

    low_masks = tuple(0xF * _BOTH_HALVES << 4 * (pair % 2) for pair in pairs)

    @device_function
    def from_nibbles(words: Words) -> Words:
        low = nibble_words(words)
        return each(_masked, nibble_word_of_pair(low, each(_rotated, low, 8)), low_masks)

    if not bits:
        return from_nibbles
    high_words = high_word_of_pair(bits)
    turns = tuple((high_place(pair - pair % 2, bits)[1] - 4) % 32 for pair in pairs)
    high_masks = tuple(((1 << bits) - 1) * _BOTH_HALVES << 4 + 4 * (pair % 2) for pair in pairs)

    @device_function
    def from_two_planes(words: Words) -> Words:
        return each(_with_masked, from_nibbles(words), each(_rotated, high_words(words), turns), high_masks)

    return from_two_planes
