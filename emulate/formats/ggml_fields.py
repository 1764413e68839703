"""The small integers in a block of a GGUF type: plain ones, indices into levels, and indices into a codebook.

Levels and codebooks are those of the `gguf` package, which is slow to import and so is asked only once they are needed.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

_SIGNS = 8  # Neighbours whose signs are stored together.
_SEARCHED_AT_ONCE = 256


class Bits(NamedTuple):
    """Some bits of each integer of a field: the byte that holds them, and their place in it."""

    bytes: np.ndarray
    shifts: np.ndarray
    width: int


class Field(NamedTuple):
    """A block's small integers. Each is its `parts`, lowest first, less `zero`; or else in two's complement."""

    parts: tuple[Bits, ...]
    zero: int = 0
    twos_complement: bool = False

    @property
    def bits(self) -> int:
        return sum(part.width for part in self.parts)

    @property
    def length(self) -> int:
        return len(self.parts[0].bytes)

    @property
    def largest(self) -> int:
        return (1 << self.bits) - 1 - self.zero

    def unsigned(self, blocks: np.ndarray) -> np.ndarray:
        """The integers plus `zero`, as uint8 [length, blocks]: NumPy is fast only along a long last axis."""
        values, place = np.full((self.length, len(blocks)), self.zero * self.twos_complement, np.uint8), 0
        for bytes, shifts, width in self.parts:
            used, rows = np.unique(bytes, return_inverse=True)
            values ^= (np.ascontiguousarray(blocks.T[used])[rows] >> shifts[:, None] & (1 << width) - 1) * (1 << place)
            place += width
        return values

    def read(self, blocks: np.ndarray) -> np.ndarray:
        """float32 [blocks, length]."""
        return np.ascontiguousarray(self.unsigned(blocks).T) - np.float32(self.zero)

    def write(self, blocks: np.ndarray, wanted: np.ndarray) -> None:
        """The nearest integers, into bits that are still clear."""
        integers = np.rint(np.nan_to_num(wanted).clip(-self.zero, self.largest))
        values = (integers + self.zero).astype(np.uint8) ^ self.zero * self.twos_complement
        for bytes, shifts, width in self.parts:
            for shift in np.unique(shifts):
                blocks[:, bytes[shifts == shift]] |= (values[:, shifts == shift] & (1 << width) - 1) << shift
            values = values >> width

    def step(self, values: np.ndarray) -> np.ndarray:
        """What takes each row's largest magnitude to the furthest integer, which is negative if they have a sign."""
        return _peaks(values) / (-self.zero or self.largest)


@dataclass(frozen=True, eq=False)
class Levels:
    """Indices into a few integers: those given, or those of the type that `source` names."""

    indices: Field
    source: str | tuple[int, ...]
    zero = 0

    @property
    def bits(self) -> int:
        return self.indices.bits

    @property
    def length(self) -> int:
        return self.indices.length

    @property
    def largest(self) -> int:
        return int(self.levels.max())

    @cached_property
    def levels(self) -> np.ndarray:
        return np.array(_in_the_package(self.source).kvalues if isinstance(self.source, str) else self.source, "f4")

    def unsigned(self, blocks: np.ndarray) -> np.ndarray:
        return self.indices.unsigned(blocks)

    def read(self, blocks: np.ndarray) -> np.ndarray:
        return self.levels.take(self.unsigned(blocks).T)

    def write(self, blocks: np.ndarray, wanted: np.ndarray) -> None:
        levels, indices = np.unique(self.levels, return_index=True)
        self.indices.write(blocks, indices[np.searchsorted((levels[1:] + levels[:-1]) / 2, np.nan_to_num(wanted))])

    def step(self, values: np.ndarray) -> np.ndarray:
        return _peaks(values) / _peaks(self.levels)


@dataclass(frozen=True, eq=False)
class Codebook:
    """An index gives the magnitudes of four or eight neighbours, and their signs are stored apart.

    `index_bits` and `sign_bits` have a row for each index and for each eight values, with the places of its bits in the
    block. Of seven signs, the eighth makes the number of negative values even.
    """

    source: str
    bits: int  # Of a value as an index into `levels`: its magnitude, and above that its sign.
    index_bits: np.ndarray
    sign_bits: np.ndarray
    zero = 0

    @property
    def length(self) -> int:
        return _SIGNS * len(self.sign_bits)

    @property
    def largest(self) -> int:
        return int(self.levels.max())

    @cached_property
    def levels(self) -> np.ndarray:
        magnitudes = np.resize(np.unique(self._entries), 1 << self.bits - 1)
        return np.concatenate([magnitudes, -magnitudes])

    @cached_property
    def _entries(self) -> np.ndarray:
        kind = _in_the_package(self.source)
        kind.init_grid()
        return kind.grid.reshape(kind.grid_shape)

    @cached_property
    def _ranks(self) -> np.ndarray:
        return np.searchsorted(np.unique(self._entries), self._entries).astype(np.uint8)

    def unsigned(self, blocks: np.ndarray) -> np.ndarray:
        """As `Field.unsigned`, of the indices into `levels`."""
        ranks = self._ranks.take(_integers_at(blocks, self.index_bits), axis=0).reshape(len(blocks), self.length)
        signs = _integers_at(blocks, self.sign_bits).astype(np.uint8)
        if self.sign_bits.shape[1] < _SIGNS:
            signs |= _parities().take(signs) << _SIGNS - 1
        return (ranks | np.unpackbits(signs, axis=1, bitorder="little") << self.bits - 1).T

    def read(self, blocks: np.ndarray) -> np.ndarray:
        return self.levels.take(self.unsigned(blocks).T)

    def write(self, blocks: np.ndarray, wanted: np.ndarray) -> None:
        """The nearest entries. Where the signs cannot be stored, the smallest value gets the wrong one."""
        values = np.nan_to_num(wanted).clip(-2 * self.largest, 2 * self.largest).reshape(-1, _SIGNS)
        negative = values < 0
        if self.sign_bits.shape[1] < _SIGNS:
            negative[np.arange(len(values)), np.abs(values).argmin(axis=1)] ^= negative.sum(axis=1) % 2 == 1
        indices = self._nearest(np.where(negative, -values, values).reshape(-1, self._entries.shape[1]))
        bits = np.zeros((len(blocks), 8 * blocks.shape[1]), np.uint8)
        places = np.arange(self.index_bits.shape[1])
        bits[:, self.index_bits] = indices.reshape(len(blocks), len(self.index_bits), 1) >> places & 1
        signs = negative.reshape(len(blocks), len(self.sign_bits), _SIGNS)
        bits[:, self.sign_bits] = signs[..., : self.sign_bits.shape[1]]
        blocks |= np.packbits(bits, axis=1, bitorder="little")

    def step(self, values: np.ndarray) -> np.ndarray:
        """Few entries have the largest magnitude, so this matches the mean one instead."""
        sizes = np.abs(values).astype(np.float64).cumsum(axis=-1)[..., -1:] / values.shape[-1]
        return (sizes / self._entries.mean(dtype=np.float64)).astype(np.float32)

    def _nearest(self, points: np.ndarray) -> np.ndarray:
        """The points are rounded to sixteenths, so that every sum is exact, in whichever order BLAS takes it."""
        entries = self._entries
        points = np.hstack([np.rint(16 * points) / 16, np.ones((len(points), 1))], dtype=np.float32)
        weights = np.vstack([entries.T, -(entries**2).sum(axis=1) / 2])
        nearest = np.empty(len(points), np.uint16)
        for start in range(0, len(points), _SEARCHED_AT_ONCE):
            some = slice(start, start + _SEARCHED_AT_ONCE)
            nearest[some] = (points[some] @ weights).argmax(axis=1)
        return nearest


Integers = Field | Levels | Codebook


def _in_the_package(name: str) -> Any:
    from gguf import quants

    return getattr(quants, name)


def _peaks(values: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, np.abs(values).argmax(axis=-1, keepdims=True), axis=-1)


def _integers_at(blocks: np.ndarray, places: np.ndarray) -> np.ndarray:
    """uint16 [blocks, integers], from the places [integers, bits] of their bits."""
    by_byte, integers = np.ascontiguousarray(blocks.T), np.zeros((len(places), len(blocks)), np.uint16)
    for bit, column in enumerate(places.T):
        integers |= (by_byte[column // 8] >> (column % 8).astype(np.uint16)[:, None] & 1) << bit
    return np.ascontiguousarray(integers.T)


@cache
def _parities() -> np.ndarray:
    return np.array([byte.bit_count() % 2 for byte in range(256)], np.uint8)
