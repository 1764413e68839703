"""The tensor types of GGUF files, as data: where a block of bytes keeps its codes and its scales."""

from dataclasses import dataclass

import numpy as np

from emulate.formats.ggml_fields import Bits, Codebook, Field, Integers, Levels

SEGMENT = 256  # Products with these types are summed from zero over this much of K, and then added in order.
FLOAT_TYPES = {"gguf_bf16": "bf16", "gguf_f16": "fp16", "gguf_f32": "fp32"}
_LARGEST_HALF = 65504.0
_E8M0_BIAS, _LARGEST_FINITE_POWER = 127, 125  # Under that, E2M1's 6 is still a float32.


def _striped(start: int, size: int, width: int, stripe: int) -> Bits:
    """In each `stripe` of the `size` bytes, the lowest bits of every byte come first, then the next bits, and so on."""
    first, shifts, within = np.meshgrid(range(0, size, stripe), range(0, 8, width), range(stripe), indexing="ij")
    return Bits((start + first + within).ravel(), shifts.ravel().astype(np.uint8), width)


def _by_fours(first: int, first_shift: int, second: int, second_shift: int, width: int) -> Bits:
    """Eight integers: four in the bytes from `first` on, and four from `second` on."""
    places = np.add.outer([first, second], range(4)).ravel()
    return Bits(places, np.repeat(np.array([first_shift, second_shift], np.uint8), 4), width)


def _runs(start: int, count: int, width: int, stride: int) -> np.ndarray:
    """The places of `count` runs of `width` bits, from the byte `start` on, one every `stride` bits."""
    return 8 * start + np.add.outer(stride * np.arange(count), range(width))


def _signs_by_word(start: int, stride: int) -> np.ndarray:
    """Eight words, one every `stride` bytes, each with four times seven signs."""
    return _runs(start, 8, 28, 8 * stride).reshape(-1, 7)


def _nibbles(start: int, count: int, shift: int, stride: int = 1) -> Field:
    return Field((Bits(start + stride * np.arange(count), np.full(count, shift, np.uint8), 4),))


def _odd(indices: Field) -> Levels:
    return Levels(indices, tuple(range(1, 32, 2)))


@dataclass(frozen=True, eq=False)
class BlockType:
    """A value is `(d * scale) * code`, less `m * min` if there are `mins`, or else plus `m` if there is one.

    `d` and `m` say where a block's two float16 factors lie, and `d` counts in `unit`s. `scales` and `mins` divide the
    block into equal groups.
    """

    name: str
    size: int  # Of a block, in bytes.
    codes: Integers
    d: int
    m: int | None = None
    scales: Field | Levels | None = None
    mins: Field | None = None
    unit: float = 1
    d_is_exponent: bool = False  # One byte instead, as E8M0 but with no NaN.

    @property
    def values(self) -> int:
        """How many a block holds."""
        return self.codes.length

    @property
    def groups(self) -> int:
        return self.scales.length if self.scales else 1

    @property
    def has_levels(self) -> bool:
        """Whether `codes.unsigned` gives indices into `levels`."""
        return not isinstance(self.codes, Field)

    @property
    def levels(self) -> np.ndarray:
        assert not isinstance(self.codes, Field)
        return self.codes.levels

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
        values *= self._steps(blocks)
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
        if self.d_is_exponent:
            self._write_exponents(blocks, np.abs(groups).max(axis=(1, 2)))
        else:
            _write_factors(blocks, self.d, self.scales, self.codes.step(groups)[..., 0] / np.float32(self.unit))
        self.codes.write(blocks, (groups / self._steps(blocks)).reshape(len(blocks), self.values))
        return blocks.reshape(*values.shape[:-1], values.shape[-1] // self.values * self.size)

    def _steps(self, blocks: np.ndarray) -> np.ndarray:
        """`d * scale`, as [blocks, groups, 1]."""
        if self.d_is_exponent:
            return np.ldexp(np.float32(self.unit), blocks[:, self.d, None, None].astype(np.int32) - _E8M0_BIAS)
        return _factors(blocks, self.d, self.scales) * np.float32(self.unit)

    def _write_exponents(self, blocks: np.ndarray, peaks: np.ndarray) -> None:
        """OCP's rule: a block's peak comes to lie from 4 to 8."""
        if np.isnan(peaks).any():
            raise ValueError(f"the values hold a NaN, for which {self.name} has no code")
        exponents = np.frexp(peaks.clip(2.0**-125, 2.0 ** (_LARGEST_FINITE_POWER + 2)))[1] - 3
        blocks[:, self.d] = exponents + _E8M0_BIAS


def halves_at(blocks: np.ndarray, offset: int) -> np.ndarray:
    """A view of one float16 of each block, [blocks, 1]."""
    return blocks[:, offset : offset + 2].view(np.float16)


def _factors(blocks: np.ndarray, offset: int, field: Integers | None) -> np.ndarray:
    factors = halves_at(blocks, offset).astype(np.float32)
    return (factors * field.read(blocks) if field else factors)[..., None]


def _write_factors(blocks: np.ndarray, offset: int, field: Integers | None, wanted: np.ndarray) -> np.ndarray:
    """Stores factors near the wanted ones, and returns them."""
    unit = field.step(wanted) if field else wanted
    halves_at(blocks, offset)[...] = unit.clip(-_LARGEST_HALF, _LARGEST_HALF)
    if field:
        field.write(blocks, wanted / halves_at(blocks, offset))
    return _factors(blocks, offset, field)


def _int8(start: int, size: int) -> Field:
    return Field((_striped(start, size, 8, size),), zero=128, twos_complement=True)


_K_SCALES = Field((_by_fours(4, 0, 12, 0, width=4), _by_fours(4, 4, 4, 6, width=2)))
_K_MINS = Field((_by_fours(8, 0, 12, 4, width=4), _by_fours(8, 4, 8, 6, width=2)))
_Q3_K_SCALES = Field((_striped(96, 8, 4, 8), _striped(104, 4, 2, 4)), zero=32)
_Q6_K_CODES = Field((_striped(0, 128, 4, 64), _striped(128, 64, 2, 32)), zero=32)
_IQ4_XS_SCALES = Field((_striped(4, 4, 4, 1), _striped(2, 2, 2, 1)), zero=32)
_IQ3_S = Codebook("IQ3_S", 4, np.hstack([_runs(2, 64, 8, 8), _runs(66, 64, 1, 1)]), _runs(74, 32, 8, 8))
_IQ3_XXS = Codebook("IQ3_XXS", 4, _runs(2, 64, 8, 8), _signs_by_word(66, 4))
_IQ2_S = Codebook("IQ2_S", 3, np.hstack([_runs(2, 32, 8, 8), _runs(66, 32, 2, 2)]), _runs(34, 32, 8, 8))
_IQ2_XS = Codebook("IQ2_XS", 3, _runs(2, 32, 9, 16), _runs(2, 32, 7, 16) + 9)
_IQ2_XXS = Codebook("IQ2_XXS", 3, _runs(2, 8, 32, 64).reshape(-1, 8), _signs_by_word(6, 8))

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
        BlockType("q4_1", 20, Field((_striped(4, 16, 4, 16),)), d=0, m=2),
        BlockType("q2_k", 84, Field((_striped(16, 64, 2, 32),)), 80, 82, _nibbles(0, 16, 0), _nibbles(0, 16, 4)),
        BlockType("iq4_nl", 18, Levels(Field((_striped(2, 16, 4, 16),)), "IQ4_NL"), d=0),
        BlockType("iq4_xs", 136, Levels(Field((_striped(8, 128, 4, 16),)), "IQ4_NL"), d=0, scales=_IQ4_XS_SCALES),
        BlockType("gguf_mxfp4", 17, Levels(Field((_striped(1, 16, 4, 16),)), "MXFP4"), 0, unit=0.5, d_is_exponent=True),
        BlockType("iq3_s", 110, _IQ3_S, d=0, scales=_odd(Field((_striped(106, 4, 4, 1),)))),
        BlockType("iq3_xxs", 98, _IQ3_XXS, d=0, scales=_odd(_nibbles(69, 8, 4, stride=4)), unit=1 / 4),
        BlockType("iq2_s", 82, _IQ2_S, d=0, scales=_odd(Field((_striped(74, 8, 4, 1),))), unit=1 / 8),
        BlockType("iq2_xs", 74, _IQ2_XS, d=0, scales=_odd(Field((_striped(66, 8, 4, 1),))), unit=1 / 8),
        BlockType("iq2_xxs", 66, _IQ2_XXS, d=0, scales=_odd(_nibbles(9, 8, 4, stride=8)), unit=1 / 8),
    )
}
TYPE_NAMES = (*BLOCK_TYPES, *FLOAT_TYPES)
