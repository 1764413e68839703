"""Writes and reads the records of `ptx.gemm.decoders.packing` on the host."""

from functools import cache

import ml_dtypes
import numpy as np

from emulate.formats.elements import element_named
from emulate.integers import ceil_div
from ptx.gemm.decoders.packing import BIT_PLACES, QUAD, SLAB, STRIP_ROWS, HeaderField, Packing

Fields = dict[str, tuple[np.ndarray, int]]  # By name: the values [rows, blocks], and how much of K shares one.

_ROWS = np.arange(STRIP_ROWS)
_PLACE_OF_ROW = _ROWS ^ (_ROWS >> 1 ^ _ROWS >> 2) & 1  # As `decoders.reading.place_of_row`. It is its own inverse.
_BOTH_HALVES = 0x10001


def write_records(packing: Packing, codes: np.ndarray, fields: Fields) -> np.ndarray:
    """uint32 [strips, slabs, words], from unsigned codes [rows, K]. What lies past the end of K has no bit set."""
    rows, depth = codes.shape
    strips, slabs = rows // STRIP_ROWS, ceil_div(depth, SLAB)
    words = _planes(packing, np.pad(np.ascontiguousarray(codes), [(0, 0), (0, slabs * SLAB - depth)]))
    if packing.family in BIT_PLACES:
        words = _with_bits_moved(words, BIT_PLACES[packing.family])
    header = np.zeros((rows, slabs, 4 * packing.header_words), np.uint8)
    for field in packing.fields:
        header[..., packing.bytes_of(field)] = _field_bytes(field, *fields[field.name], depth).reshape(rows, slabs, -1)
    parts = [*np.split(words, np.cumsum(packing.parts)[:-1], axis=-1), *np.moveaxis(header.view(np.uint32), -1, 0)]
    by_strip = (part.reshape(strips, STRIP_ROWS, slabs, -1)[:, _PLACE_OF_ROW].swapaxes(1, 2) for part in parts)
    return np.concatenate([part.reshape(strips, slabs, -1) for part in by_strip], axis=-1)


def read_records(packing: Packing, records: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The codes [rows, whole slabs of K], and each field's float32 value for each of them."""
    strips, slabs, _ = records.shape
    rows = strips * STRIP_ROWS
    sizes = [QUAD * STRIP_ROWS * words for words in packing.parts] + [STRIP_ROWS] * packing.header_words
    by_strip = (
        part.reshape(strips, slabs, STRIP_ROWS, -1) for part in np.split(records, np.cumsum(sizes)[:-1], axis=-1)
    )
    parts = [part.swapaxes(1, 2)[:, _PLACE_OF_ROW].reshape(rows, slabs, -1) for part in by_strip]
    words = np.concatenate([part.reshape(rows, slabs, QUAD, -1) for part in parts[: len(packing.parts)]], axis=-1)
    if packing.family in BIT_PLACES:
        words = _with_bits_moved(words, tuple(np.argsort(BIT_PLACES[packing.family]).tolist()))
    fields: dict[str, np.ndarray] = {}
    for field in packing.fields:
        header = np.concatenate(parts[len(packing.parts) :], axis=-1).view(np.uint8)
        values = np.ascontiguousarray(header[..., packing.bytes_of(field)]).view(_dtype_of(field)).reshape(rows, -1)
        fields[field.name] = values.astype(np.float32).repeat(field.span, axis=1)
    return _codes(packing, words), fields


def _planes(packing: Packing, codes: np.ndarray) -> np.ndarray:
    """uint32 [rows, slabs, lanes, words]. The lanes of a quad take turns with a register's worth of codes."""
    in_a_register = _codes_in_a_register(packing)
    registers = codes.view(f"u{codes.itemsize * in_a_register}").reshape(
        len(codes), -1, SLAB // QUAD // in_a_register, QUAD
    )
    pairs = np.ascontiguousarray(registers.swapaxes(2, 3)).view(codes.dtype).astype(np.uint16).view(np.uint32)
    planes, place = [], 0
    for width in packing.planes:
        bits = pairs >> place & ((1 << width) - 1) * _BOTH_HALVES
        in_a_word = 16 // width
        plane = bits[..., ::in_a_word].copy()
        for index in range(1, in_a_word):
            plane |= bits[..., index::in_a_word] << index * width
        planes.append(plane)
        place += width
    return np.concatenate(planes, axis=-1)


def _codes(packing: Packing, words: np.ndarray) -> np.ndarray:
    """The inverse of `_planes`."""
    pairs, place = np.uint32(0), 0
    for width in packing.planes:
        bits = words[..., place : place + width, None] >> np.arange(0, 16, width, dtype=np.uint32)
        pairs = pairs | (bits & ((1 << width) - 1) * _BOTH_HALVES).reshape(*words.shape[:-1], -1) << place
        place += width
    by_lane = np.ascontiguousarray(pairs).view(np.uint16).reshape(*words.shape[:-1], -1, _codes_in_a_register(packing))
    return by_lane.swapaxes(2, 3).reshape(len(words), -1)


def _codes_in_a_register(packing: Packing) -> int:
    return 32 // element_named(packing.operand).bits


def _dtype_of(field: HeaderField) -> np.dtype:
    if field.type in ("bf16", "fp16", "e4m3"):
        return element_named(field.type).dtype
    return np.dtype(ml_dtypes.float8_e8m0fnu if field.type == "e8m0" else field.type)


@np.errstate(all="ignore")
def _field_bytes(field: HeaderField, values: np.ndarray, width: int, depth: int) -> np.ndarray:
    if field.type == "e8m0":  # What is too small for it belongs to weights that round to zero.
        values = np.maximum(values, np.float32(2.0**-127))
    bits = values.astype(_dtype_of(field)).view(f"u{field.itemsize}").take(np.arange(0, depth, field.span) // width, 1)
    return np.pad(bits, [(0, 0), (0, -bits.shape[1] % field.per_slab)]).view(np.uint8)


def _with_bits_moved(words: np.ndarray, places: tuple[int, ...]) -> np.ndarray:
    halves = np.ascontiguousarray(words).view(np.uint16)
    return _moves(places[:16]).take(halves[..., 0::2]) | _moves(places[16:]).take(halves[..., 1::2])


@cache
def _moves(places: tuple[int, ...]) -> np.ndarray:
    """Where the bits of each 16-bit number go."""
    numbers = np.arange(1 << 16, dtype=np.uint32)
    return np.bitwise_or.reduce([(numbers >> bit & 1) << place for bit, place in enumerate(places)])
