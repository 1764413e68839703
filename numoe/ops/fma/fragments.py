"""A lane's chunk in registers: which of its words holds each pair of codes, and which factor goes with each weight."""

from typing import TypeAlias

from numoe.ops.fma.layout import CHUNK, PAIRS, high_place
from ptx.language import Floats, Operation, arrangement

Chunk: TypeAlias = Floats  # 32 neighbours in a row.
Factors: TypeAlias = tuple[float, float]  # From a segment's header.
HalfFactors: TypeAlias = tuple[float, float]  # One for each half of a chunk.

_HALF = CHUNK // 2
_NIBBLE_WORDS = 4


def first_words(count: int) -> Operation:
    return arrangement(range(count))


nibble_words = first_words(_NIBBLE_WORDS)

byte_word_of_pair = arrangement([pair // 2 for pair in range(PAIRS)])
"""From a chunk's words, if its codes are bytes."""

nibble_word_of_pair = arrangement([pair // 4 + _NIBBLE_WORDS * (pair // 2 % 2) for pair in range(PAIRS)])
"""From the words of nibbles, and the same words rotated by a byte."""

factor_of_column = arrangement([column // _HALF for column in range(CHUNK)])
"""From `HalfFactors`."""

nibble_scale_of_column = arrangement([column // _HALF + 2 * (column // 2 % 2) for column in range(CHUNK)])
"""From the `HalfFactors` for even pairs, and those for odd ones."""


def high_word_of_pair(bits: int) -> Operation:
    """From a chunk's words, if its codes have so many bits above their nibbles."""
    return arrangement([_NIBBLE_WORDS + high_place(pair, bits)[0] for pair in range(PAIRS)])
