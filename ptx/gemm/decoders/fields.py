"""Takes a lane's codes and a row's header fields out of their words."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from ptx.gemm.decoders.packing import LANE_PAIRS, HeaderField, Packing
from ptx.instructions.arithmetic import fma, larger, unpack_fp16
from ptx.instructions.narrow_floats import e4m3_to_fp16_pair
from ptx.language import (
    Floats,
    Words,
    arrangement,
    device_function,
    each,
    float32,
    from_bits,
    int32,
    repeated,
)

BOTH_HALVES = 0x10001
_Value = TypeVar("_Value")


class Decoder(Protocol):
    def __call__(self, codes: Words, header: Words, table: int, /) -> Words:
        """From a lane's words of one row and slab, to its registers of the A operand, in the order of K.

        `table` is the shared address of the family's table, if it has one.
        """


def pair_reader(packing: Packing) -> Callable[[Words], Words]:
    """`read(codes)` gives each pair of codes, in the halves of a word."""
    read_below = None
    start = place = 0
    for width in packing.planes:
        read_below = _with_plane(read_below, start, width, place)
        start += width
        place += width
    assert read_below is not None
    return read_below


def _with_plane(
    read_below: Callable[[Words], Words] | None, start: int, width: int, place: int
) -> Callable[[Words], Words]:
    in_a_word = 16 // width
    words_of_pairs = arrangement([start + pair // in_a_word for pair in range(LANE_PAIRS)])
    shifts = tuple(pair % in_a_word * width - place for pair in range(LANE_PAIRS))
    mask = ((1 << width) - 1 << place) * BOTH_HALVES
    zeros = repeated(LANE_PAIRS)

    @device_function
    def nothing_below(codes: Words) -> Words:
        return zeros(int32(0))

    @device_function
    def insert(pair: int, word: int, shift: int) -> int:
        return int32(pair | (word >> shift if shift >= 0 else word << -shift) & mask)

    below = read_below or nothing_below

    @device_function
    def read(codes: Words) -> Words:
        return each(insert, below(codes), words_of_pairs(codes), shifts)

    return read


def field_reader(
    packing: Packing, field: HeaderField, widen: Callable[[int, int], _Value], copies: int = LANE_PAIRS
) -> Callable[[Words], tuple[_Value, ...]]:
    """`read(header)` gives `widen(word, shift)` of the field's values, spread over so many equal parts of the slab."""
    places = [packing.bytes_of(field).start + index * field.itemsize for index in range(field.per_slab)]
    words_of_values = arrangement([place // 4 for place in places])
    shifts = tuple(8 * (place % 4) for place in places)
    parts = [part * field.per_slab // copies for part in range(copies)]
    spread = arrangement(lambda words: [_words_of_value(index, words // field.per_slab) for index in parts])

    @device_function
    def read(header: Words) -> tuple[_Value, ...]:
        return spread(each(widen, words_of_values(header), shifts))

    return read


def _words_of_value(index: int, size: int) -> int | range:
    return range(index * size, (index + 1) * size) if size > 1 else index


def constant_reader(value: _Value, convert: Callable[[_Value], _Value]) -> Callable[[Words], tuple[_Value, ...]]:
    """Stands in for a field that the header lacks."""
    for_each_pair = repeated(LANE_PAIRS)

    @device_function
    def read(header: Words) -> tuple[_Value, ...]:
        return for_each_pair(convert(value))

    return read


def float_reader(packing: Packing, name: str, otherwise: float) -> Callable[[Words], Floats]:
    field = packing.field(name)
    return constant_reader(otherwise, float32) if field is None else field_reader(packing, field, TO_FLOAT[field.type])


@device_function
def _float32(word: int, shift: int) -> float:
    return from_bits(word)


@device_function
def _bf16(word: int, shift: int) -> float:
    return from_bits(word >> shift << 16)


@device_function
def _fp16(word: int, shift: int) -> float:
    low, high = unpack_fp16(word)
    return high if shift else low


@device_function
def _e8m0(word: int, shift: int) -> float:
    # Code 0 is a subnormal. Code 255 reads as infinity, which the FMA turns into NaN.
    power = from_bits(larger((word >> shift & 0xFF) << 23, 1 << 22))
    return fma(power, 0.0, power)


@device_function
def _e4m3(word: int, shift: int) -> float:
    return _fp16(e4m3_to_fp16_pair(word >> (shift & 16)), shift & 8)


@device_function
def _int8(word: int, shift: int) -> float:
    return float32(int32(int32(word << 24 - shift) >> 24))


@device_function
def _uint8(word: int, shift: int) -> float:
    return float32(int32(word >> shift & 0xFF))


TO_FLOAT = {
    "float32": _float32,
    "bf16": _bf16,
    "fp16": _fp16,
    "e8m0": _e8m0,
    "e4m3": _e4m3,
    "int8": _int8,
    "uint8": _uint8,
}
