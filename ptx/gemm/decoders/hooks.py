"""What a family of weights must supply to be decoded in registers. This file needs no CUDA extra."""

from collections.abc import Callable
from typing import NamedTuple, Protocol


class DecodeChunk(Protocol):
    def __call__(self, words: tuple[int, ...], table: int) -> tuple[int, ...]:
        """From 16 bytes of a row, as four words, to this thread's share of their values, unscaled and exact.

        The four lanes of a quad hold the same bytes. Of each 8 codes, lane q = lane % 4 returns codes 2q and 2q + 1 as
        a bf16 pair, the first in the low half. That makes 2 pairs for 8-bit codes, and 4 for 4-bit ones.
        `table` is the shared address of the family's table, if it has one.
        """


class LoadScale(Protocol):
    def __call__(self, otherwise: int, address: int, live: bool) -> int:
        """A scale's bits from global memory."""


class WeightDecoder(NamedTuple):
    """The mainloop multiplies each pair by its scale in bf16, which rounds once."""

    decode: DecodeChunk
    load_scale: LoadScale
    widen_scale: Callable[[int], int]  # From a scale's bits to a bf16 pair that holds its value twice.
    table_word: Callable[[int], int] | None = None  # What the table holds at a byte offset, and in the next 3 words.
