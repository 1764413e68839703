"""Reads a row of a record from shared memory, and hands it to its family's decoder."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from ptx.gemm.decoders import e2m1, in_float32, int4
from ptx.gemm.decoders.fields import Decoder
from ptx.gemm.decoders.packing import QUAD, STRIP_ROWS, Packing
from ptx.instructions.memory import guarded_loader
from ptx.instructions.threads import lane_index
from ptx.language import Words, b32, device_function, each, flatten, int32, repeated

_load_word_if = guarded_loader("shared", b32)


@device_function
def _as_they_are(codes: Words, header: Words, table: int) -> Words:
    return codes


_DECODERS: dict[str, Callable[[Packing], Decoder]] = {
    "int4": int4.decoder,
    "e2m1": e2m1.to_bf16,
    "e2m1_to_e4m3": e2m1.to_e4m3,
    "integer": in_float32.decoder,
    "e4m3": in_float32.decoder,
    "table": in_float32.decoder,
    "bf16": lambda packing: _as_they_are,
}


@device_function
def place_of_row(row: int) -> int:
    """In its strip. Rows that are 1, 2 or 4 apart, as neighbouring quads' are, lie in different banks."""
    return int32(row & STRIP_ROWS - 1 ^ (row >> 1 ^ row >> 2) & 1)


class PackedRow(NamedTuple):
    """A lane's part of one row of a record."""

    codes: Words
    header: Words


def decoder_of(packing: Packing) -> Decoder:
    return _DECODERS[packing.family](packing)


def row_loader(packing: Packing) -> Callable[[int, int, bool], PackedRow]:
    """`load(record, place, exists)`. A record that does not exist reads as zeros."""
    *starts, header_start = accumulate((4 * QUAD * STRIP_ROWS * words for words in packing.parts), initial=0)
    header_starts = tuple(header_start + 4 * STRIP_ROWS * word for word in range(packing.header_words))
    has_header = bool(header_starts)
    header_starts = header_starts or (0,)
    load_codes = _parts_loader(list(zip(starts, packing.parts, strict=True)))

    @device_function
    def load_header_word(start: int, address: int, exists: bool) -> int:
        return _load_word_if(0, address + start, exists) if has_header else int32(0)

    @device_function
    def load_row(record: int, place: int, exists: bool) -> PackedRow:
        codes = load_codes(record, int32(QUAD * place + (lane_index() & QUAD - 1)), exists)
        return PackedRow(codes, each(load_header_word, header_starts, int32(record + 4 * place), exists))

    return load_row


def row_decoder(packing: Packing) -> Callable[[int, int, bool, int], Words]:
    """`decode(record, place, exists, table)`"""
    load_row, decode = row_loader(packing), decoder_of(packing)

    @device_function
    def decode_row(record: int, place: int, exists: bool, table: int) -> Words:
        row = load_row(record, place, exists)
        return decode(row.codes, row.header, table)

    return decode_row


def _parts_loader(parts: list[tuple[int, int]]) -> Callable[[int, int, bool], Words]:
    """For the start and the words of each part."""
    (start, words), *others = parts
    load_words = guarded_loader("shared", b32, words)
    zeros = repeated(words) if words > 1 else int32

    @device_function
    def load_first(record: int, lane: int, exists: bool) -> Words:
        return flatten(load_words(zeros(int32(0)), record + start + 4 * words * lane, exists))

    if not others:
        return load_first
    load_others = _parts_loader(others)

    @device_function
    def load(record: int, lane: int, exists: bool) -> Words:
        return flatten(load_first(record, lane, exists), load_others(record, lane, exists))

    return load
