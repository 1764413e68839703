"""The tensor types of GGUF files, as data: where a block of bytes keeps its codes and its scales."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

SEGMENT = 256  # Products with these types are summed from zero over this much of K, and then added in order.
FLOAT_TYPES = {"gguf_bf16": "bf16", "gguf_f16": "fp16", "gguf_f32": "fp32"}
_LARGEST_HALF = 65504.0


class Bits(NamedTuple):
    """Some bits of each integer of a field: the byte that holds them, and their place in it."""

    bytes: np.ndarray
    shifts: np.ndarray
    width: int


def _striped(start: int, size: int, width: int, stripe: int) -> Bits:
    """In each `stripe` of the `size` bytes, the lowest bits of every byte come first, then the next bits, and so on."""
    first, shifts, within = np.meshgrid(range(0, size, stripe), range(0, 8, width), range(stripe), indexing="ij")
    return Bits((start + first + within).ravel(), shifts.ravel().astype(np.uint8), width)


def _by_fours(first: int, first_shift: int, second: int, second_shift: int, width: int) -> Bits:
    """Eight integers: four in the bytes from `first` on, and four from `second` on."""
    places = np.add.outer([first, second], range(4)).ravel()
    return Bits(places, np.repeat(np.array([first_shift, second_shift], np.uint8), 4), width)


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

    def write(self, blocks: np.ndarray, integers: np.ndarray) -> None:
        """Into bits that are still clear."""
        values = (integers + self.zero).astype(np.uint8) ^ self.zero * self.twos_complement
        for bytes, shifts, width in self.parts:
            for shift in np.unique(shifts):
                blocks[:, bytes[shifts == shift]] |= (values[:, shifts == shift] & (1 << width) - 1) << shift
            values = values >> width


@dataclass(frozen=True, eq=False)
class BlockType:
    """A value is `(d * scale) * code`, less `m * min` if there are `mins`, or else plus `m` if there is one.

    `d` and `m` say where a block's two float16 factors lie. `scales` and `mins` divide it into equal groups.
    """

    name: str
    size: int  # Of a block, in bytes.
    codes: Field
    d: int
    m: int | None = None
    scales: Field | None = None
    mins: Field | None = None

    @property
    def values(self) -> int:
        """How many a block holds."""
        return self.codes.length

    @property
    def groups(self) -> int:
        return self.scales.length if self.scales else 1

    def count_blocks(self, length: int, per_block: int, unit: str) -> int:
        if length % per_block:
            raise ValueError(f"a row has {length} {unit}; {self.name} needs a multiple of {per_block}, its block")
        return length // per_block

    def blocks(self, data: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(data).reshape(-1, self.size)

    @np.errstate(all="ignore")
    def decode(self, data: np.ndarray) -> np.ndarray:
        """float32 [..., columns] from rows of whole blocks. Only the addition can round."""
        blocks = self.blocks(data)
        values = self.codes.read(blocks).reshape(len(blocks), self.groups, self.values // self.groups)
        values *= _factors(blocks, self.d, self.scales)
        if self.m is not None:
            (np.subtract if self.mins else np.add)(values, _factors(blocks, self.m, self.mins), out=values)
        return values.reshape(*data.shape[:-1], data.shape[-1] // self.size * self.values)

    @np.errstate(all="ignore")
    def encode(self, values: np.ndarray) -> np.ndarray:
        """Scales that span each group's range, and the nearest codes. It saturates; a NaN makes its block NaN."""
        groups = values.reshape(-1, self.groups, self.values // self.groups)
        blocks = np.zeros((len(groups), self.size), np.uint8)
        if self.mins and self.m is not None:
            groups = groups + _write_factors(blocks, self.m, self.mins, np.maximum(-groups.min(axis=2), 0))
        elif self.m is not None:
            groups = groups - _write_factors(blocks, self.m, None, groups.min(axis=2))
        steps = _write_factors(blocks, self.d, self.scales, _step(groups, self.codes)[..., 0])
        self.codes.write(blocks, _nearest(groups / steps, self.codes).reshape(len(blocks), self.values))
        return blocks.reshape(*values.shape[:-1], values.shape[-1] // self.values * self.size)


def halves_at(blocks: np.ndarray, offset: int) -> np.ndarray:
    """A view of one float16 of each block, [blocks, 1]."""
    return blocks[:, offset : offset + 2].view(np.float16)


def _factors(blocks: np.ndarray, offset: int, field: Field | None) -> np.ndarray:
    factors = halves_at(blocks, offset).astype(np.float32)
    return (factors * field.read(blocks) if field else factors)[..., None]


def _write_factors(blocks: np.ndarray, offset: int, field: Field | None, wanted: np.ndarray) -> np.ndarray:
    """Stores factors near the wanted ones, and returns them."""
    unit = _step(wanted, field) if field else wanted
    halves_at(blocks, offset)[...] = unit.clip(-_LARGEST_HALF, _LARGEST_HALF)
    if field:
        field.write(blocks, _nearest(wanted / halves_at(blocks, offset), field))
    return _factors(blocks, offset, field)


def _step(values: np.ndarray, field: Field) -> np.ndarray:
    """What takes each row's largest magnitude to the field's furthest integer, which is negative if it has a sign."""
    peaks = np.take_along_axis(values, np.abs(values).argmax(axis=-1, keepdims=True), axis=-1)
    return peaks / (-field.zero or field.largest)


def _nearest(values: np.ndarray, field: Field) -> Any:
    return np.rint(np.nan_to_num(values).clip(-field.zero, field.largest))


def _int8(start: int, size: int) -> Field:
    return Field((_striped(start, size, 8, size),), zero=128, twos_complement=True)


_K_SCALES = Field((_by_fours(4, 0, 12, 0, width=4), _by_fours(4, 4, 4, 6, width=2)))
_K_MINS = Field((_by_fours(8, 0, 12, 4, width=4), _by_fours(8, 4, 8, 6, width=2)))
_Q3_K_SCALES = Field((_striped(96, 8, 4, 8), _striped(104, 4, 2, 4)), zero=32)
_Q6_K_CODES = Field((_striped(0, 128, 4, 64), _striped(128, 64, 2, 32)), zero=32)

BLOCK_TYPES = {
    kind.name: kind
    for kind in (
        BlockType("q3_k", 110, Field((_striped(32, 64, 2, 32), _striped(0, 32, 1, 32)), 4), 108, None, _Q3_K_SCALES),
        BlockType("q4_k", 144, Field((_striped(16, 128, 4, 32),)), 0, 2, _K_SCALES, _K_MINS),
        BlockType("q5_k", 176, Field((_striped(48, 128, 4, 32), _striped(16, 32, 1, 32))), 0, 2, _K_SCALES, _K_MINS),
        BlockType("q6_k", 210, _Q6_K_CODES, 208, None, _int8(192, 16)),
        BlockType("q4_0", 18, Field((_striped(2, 16, 4, 16),), zero=8), d=0),
        BlockType("q5_0", 22, Field((_striped(6, 16, 4, 16), _striped(2, 4, 1, 1)), zero=16), d=0),
        BlockType("q5_1", 24, Field((_striped(8, 16, 4, 16), _striped(4, 4, 1, 1))), d=0, m=2),
        BlockType("q8_0", 34, _int8(2, 32), d=0),
    )
}
TYPE_NAMES = (*BLOCK_TYPES, *FLOAT_TYPES)
