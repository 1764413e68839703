"""From a chunk's words to its 32 weights in float32, exactly, for each type.

A code that is masked where it lies, in half of a word, is a subnormal float16: the code times a power of two. So one
mask serves two codes, a conversion makes each a float32, and one FMA applies the scale and the offset. A code that
is an index is first looked up, as a byte, in a table that four registers hold.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from emulate.formats.ggml import BLOCK_TYPES, BlockType
from numoe.ops.fma.fragments import (
    Chunk,
    Factors,
    HalfFactors,
    byte_word_of_pair,
    factor_of_column,
    first_words,
    high_word_of_pair,
    nibble_scale_of_column,
    nibble_word_of_pair,
    nibble_words,
)
from numoe.ops.fma.layout import PAIRS, high_bits, high_place, integers_in_a_chunk, layout_of, nibble_words_stored
from ptx.instructions.arithmetic import fma, multiply, pick_bytes, unpack_bf16, unpack_fp16
from ptx.language import Operation, Words, b32, device_function, each, f32, flatten, float32, from_bits, instruction

_UNIT = 2.0**24  # Undoes the exponent of float16's subnormals.
_BOTH_HALVES = 0x10001

_masked = instruction("and.b32 $0, $1, $2;", b32, b32, b32, pure=True)
_with_masked = instruction("lop3.b32 $0, $1, $2, $3, 0xF8;", b32, b32, b32, b32, pure=True)  # a | b & c
_rotated = instruction("shf.r.wrap.b32 $0, $1, $1, $2;", b32, b32, b32, pure=True)
_picked = instruction("prmt.b32 $0, $1, 0, $2;", b32, b32, b32, pure=True)
_to_float = instruction("cvt.rn.f32.s32 $0, $1;", f32, b32, pure=True)
_EVEN_AND_ODD_BYTES = (0x4240, 0x4341)
_SIGNED_BYTES, _UPPER_SIGNED_BYTES = (0x8880, 0x9991), (0xAAA2, 0xBBB3)
_LEVEL_ZERO = 128  # Makes every level an unsigned byte.
_EACH_NIBBLE = 0x11111111
_BYTES_IN_PLACE = 0x32103210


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


def _segment_factors(kind: BlockType) -> Operation:
    unit = _UNIT * kind.unit

    @device_function
    def factors(header: int) -> Factors:
        d, m = unpack_fp16(header)
        return multiply(d, unit), multiply(m, -1.0)

    return factors


def _block_decoder(kind: BlockType) -> ChunkDecoder:
    codes = _pairs_of_codes(kind)
    scaling = _scaling(kind)
    last = (sum(layout_of(kind.name).planes) - 1) // 4
    # Odd pairs of nibbles lie four bits higher than even ones, and so take a sixteenth of the scale.
    scale_of_column = nibble_scale_of_column if kind.codes.bits < 8 and not kind.has_levels else factor_of_column

    @device_function
    def weights(words: Words, factors: Factors) -> Chunk:
        scales, offsets = scaling(words[last], factors)
        scales = scale_of_column(scales, each(multiply, scales, 1 / 16))
        return each(fma, flatten(each(unpack_fp16, codes(words))), scales, factor_of_column(offsets))

    return ChunkDecoder(_segment_factors(kind) if kind.scales else _no_factors, weights)


def _scaling(kind: BlockType) -> Operation:
    """`scaling(word, factors)` gives the scales and the offsets of a chunk's two halves. All its products are exact."""
    centre = -(_LEVEL_ZERO if kind.has_levels else kind.codes.zero) / _UNIT
    exponent_of_unit = round(math.log2(_UNIT * kind.unit))

    @device_function
    def by_integers_with_min(word: int, factors: Factors) -> tuple[HalfFactors, HalfFactors]:
        scale, offset = each(multiply, factors, each(_to_float, each(_picked, word, _SIGNED_BYTES)))
        return (scale, scale), (offset, offset)

    @device_function
    def by_two_with_min(word: int, factors: Factors) -> tuple[HalfFactors, HalfFactors]:
        first = each(multiply, factors, each(_to_float, each(_picked, word, _SIGNED_BYTES)))
        second = each(multiply, factors, each(_to_float, each(_picked, word, _UPPER_SIGNED_BYTES)))
        return (first[0], second[0]), (first[1], second[1])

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

    @device_function
    def by_exponent(word: int, factors: Factors) -> tuple[HalfFactors, HalfFactors]:
        scale = from_bits(word + exponent_of_unit << 23)
        offset = multiply(scale, centre)
        return (scale, scale), (offset, offset)

    if kind.mins:
        return by_integers_with_min if integers_in_a_chunk(kind) == 2 else by_two_with_min
    if kind.scales:
        return by_integers
    if kind.d_is_exponent:
        return by_exponent
    return by_half if kind.m is None else by_halves_with_min


def _pairs_of_codes(kind: BlockType) -> Operation:
    """`codes(words)` gives 16 words, each with a code in either half and nothing else."""
    pairs = range(PAIRS)
    bits = high_bits(kind)
    if kind.codes.bits == 8 or kind.has_levels:
        bytes_of_pair = _EVEN_AND_ODD_BYTES * (PAIRS // 2)
        byte_words = _looked_up(kind) if kind.has_levels else first_words(PAIRS // 2)

        @device_function
        def from_bytes(words: Words) -> Words:
            return each(_picked, byte_word_of_pair(byte_words(words)), bytes_of_pair)

        return from_bytes

    in_two_words = nibble_words_stored(kind) == 2
    low_masks = tuple((3 if in_two_words else 0xF) * _BOTH_HALVES << 4 * (pair % 2) for pair in pairs)
    low_words = _from_two_words if in_two_words else nibble_words

    @device_function
    def from_nibbles(words: Words) -> Words:
        low = low_words(words)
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


@device_function
def _from_two_words(words: Words) -> Words:
    """A chunk's words of nibbles, with other codes in the upper bits of each."""
    return words[0], words[1], _rotated(words[0], 2), _rotated(words[1], 2)


def _looked_up(kind: BlockType) -> Operation:
    """`bytes(words)` gives eight words of levels. `prmt` picks four of eight bytes, by the nibbles of half a word."""
    table = np.resize(kind.levels + _LEVEL_ZERO, 16).astype(np.uint8).view(np.int32)
    first, second, third, fourth = table.tolist()

    @device_function
    def among_eight(indices: int) -> tuple[int, int]:
        return pick_bytes(first, second, indices), pick_bytes(first, second, _rotated(indices, 16))

    @device_function
    def of_three_bits(words: Words) -> Words:
        last = _masked(_rotated(words[0], 3), _EACH_NIBBLE)
        last = _with_masked(last, _rotated(words[1], 2), 2 * _EACH_NIBBLE)
        last = _with_masked(last, _rotated(words[2], 1), 4 * _EACH_NIBBLE)
        whole = each(_masked, (words[0], words[1], words[2]), 7 * _EACH_NIBBLE)
        return flatten(each(among_eight, whole), among_eight(last))

    @device_function
    def among_sixteen(indices: int) -> tuple[int, int]:
        within = _masked(indices, 7 * _EACH_NIBBLE)
        upper = pick_bytes(third, fourth, within), pick_bytes(third, fourth, _rotated(within, 16))
        which = _with_masked(_BYTES_IN_PLACE, _rotated(indices, 1), 4 * _EACH_NIBBLE)
        return each(pick_bytes, among_eight(within), upper, (which, _rotated(which, 16)))

    @device_function
    def of_four_bits(words: Words) -> Words:
        return flatten(each(among_sixteen, nibble_words(words)))

    return of_three_bits if kind.codes.bits == 3 else of_four_bits
