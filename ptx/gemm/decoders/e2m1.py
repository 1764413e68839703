"""MXFP4 and NVFP4: to bf16 by shifts and masks, or MXFP4 to E4M3 by picking from eight bytes."""

from collections.abc import Callable

from emulate.formats.decoding import LEAST_MXFP4_EXPONENT
from ptx.gemm.decoders.fields import BOTH_HALVES, Decoder, field_reader
from ptx.gemm.decoders.packing import Packing
from ptx.instructions.arithmetic import (
    bf16_pair_fma,
    bf16_pair_product,
    half_twice,
    larger_halves,
    mask_and_set,
    multiply_add,
    pack_bf16,
    pick_bytes,
    unpack_fp16,
)
from ptx.instructions.narrow_floats import e4m3_to_fp16_pair
from ptx.language import Words, arrangement, device_function, each, flatten, int32

# A code goes into bf16's sign, its two lowest exponent bits and its first mantissa bit. A product mends the bias.
_PLACES = 0x81C0 * BOTH_HALVES
_BIAS = (126 + 127 << 7) * BOTH_HALVES
_EXPONENTS = 0x7F80 * BOTH_HALVES
_SIGNS_OF_BYTES = 0x80808080
_LEAST_SCALE_CODE = 127 + LEAST_MXFP4_EXPONENT
_LEAST_MAGNITUDES = 0x14100800, 0x24201C18  # Under that scale.
_STEPS = 0x08080800, 0x08080808
_MAGNITUDES_AT_CODE_0 = tuple(
    (least - _LEAST_SCALE_CODE * step) % 2**32 for least, step in zip(_LEAST_MAGNITUDES, _STEPS, strict=True)
)


@device_function
def _four_pairs(word: int) -> Words:
    last = mask_and_set(word >> 3, 0x180 * BOTH_HALVES, word << 1 & 0x8000 * BOTH_HALVES)
    last = mask_and_set(word >> 7, 0x40 * BOTH_HALVES, last)
    pairs = int32(word & _PLACES), int32(word << 3 & _PLACES), int32(word << 6 & _PLACES), last
    return each(bf16_pair_product, pairs, _BIAS)


@device_function
def _e8m0_twice(word: int, shift: int) -> int:
    """Two scales are widened at once. Code 0 is a subnormal. Code 255 reads as infinity, and the FMA makes it NaN."""
    powers = larger_halves((word >> 1 if shift & 8 else word << 7) & _EXPONENTS, 0x40 * BOTH_HALVES)
    return half_twice(bf16_pair_fma(powers, 0, powers), shift & 16)


@device_function
def _e4m3_twice(word: int, shift: int) -> int:
    low, high = unpack_fp16(e4m3_to_fp16_pair(word >> (shift & 16)))
    return half_twice(pack_bf16(low, high), shift & 8)


_SCALES_TWICE: dict[str, Callable[[int, int], int]] = {"e8m0": _e8m0_twice, "e4m3": _e4m3_twice, "bf16": half_twice}


def to_bf16(packing: Packing) -> Decoder:
    scale = packing.field("scale")
    assert scale is not None
    read_scales = field_reader(packing, scale, _SCALES_TWICE[scale.type])

    @device_function
    def decode(codes: Words, header: Words, table: int) -> Words:
        return each(bf16_pair_product, flatten(each(_four_pairs, codes)), read_scales(header))

    return decode


@device_function
def _magnitudes(word: int, shift: int) -> tuple[int, int]:
    """The eight, times a scale, as E4M3. Each step of the scale raises all exponents but zero's."""
    return each(multiply_add, pick_bytes(word, 0, 0x4440 + (shift >> 3)), _STEPS, _MAGNITUDES_AT_CODE_0)


@device_function
def _eight_bytes(word: int, for_first: tuple[int, int], for_second: tuple[int, int]) -> tuple[int, int]:
    selectors = word & 0x77777777
    first = mask_and_set(word, _SIGNS_OF_BYTES, pick_bytes(for_first[0], for_first[1], selectors))
    return first, mask_and_set(word << 4, _SIGNS_OF_BYTES, pick_bytes(for_second[0], for_second[1], selectors >> 16))


def to_e4m3(packing: Packing) -> Decoder:
    scale = packing.field("scale")
    assert scale is not None
    read_magnitudes = field_reader(packing, scale, _magnitudes, copies=8)
    for_each_word = arrangement([[[at, at + 1] for at in range(first, 16, 4)] for first in (0, 2)])

    @device_function
    def decode(codes: Words, header: Words, table: int) -> Words:
        for_first, for_second = for_each_word(read_magnitudes(header))
        return flatten(each(_eight_bytes, codes, for_first, for_second))

    return decode
