"""Seeded tokens, weights and routings for comparing kernels with their twins."""

from functools import lru_cache
from typing import Any

import numpy as np

from emulate.formats import Format, resolve_format, resolve_formats
from emulate.formats.ggml import BlockType, halves_at
from emulate.integers import ceil_div
from numoe.experts import Experts
from numoe.quantized import Quantized, quantize
from numoe.selftest.seeded_random import SeededRandom
from numoe.testing.synthetic import normal

SPECIALS = (np.nan, np.inf, -np.inf)
_RUN = 32  # The fewest columns that share a scale.


def _factors(rng: SeededRandom, shape: tuple[int, ...], lowest: int, highest: int) -> np.ndarray:
    """Of either sign, in the binades from lowest to highest."""
    sizes = np.ldexp(rng.integers(shape, 256, 511).astype(np.float32), rng.integers(shape, lowest, highest) - 8)
    return np.where(rng.integers(shape, 0, 1), sizes, -sizes)


def _by_runs(factors: np.ndarray, columns: int) -> np.ndarray:
    return factors.repeat(_RUN, axis=-1)[..., :columns]


@np.errstate(all="ignore")
def rows(seed: object, shape: tuple[int, ...], dtype: Any, wild: bool) -> np.ndarray:
    """Values near 1, with another scale in each block.

    Of wild rows, one in eight each has any size from subnormal to infinite, blocks many binades apart, zeros, or a few
    NaNs and infinities. The others stay ordinary, because a result that is NaN everywhere would show nothing.
    """
    rng, runs = SeededRandom(seed), (*shape[:-1], ceil_div(shape[-1], _RUN))
    values = normal(shape, 0, str(seed), dtype=np.float32) * _by_runs(_factors(rng, runs, -2, 0), shape[-1])
    if wild:
        kinds = [
            values * _factors(rng, (*shape[:-1], 1), -140, 127),
            values * _by_runs(_factors(rng, runs, -24, 6), shape[-1]),
            values * (np.arange(shape[-1]) > rng.integers((*shape[:-1], 1), 0, 2 * shape[-1])),
            rng.sprinkle(values, SPECIALS, shape[-1]),
        ]
        kind = rng.integers((*shape[:-1], 1), 0, 7)
        values = np.select([kind == number for number in range(len(kinds))], kinds, values)
    return values.astype(dtype)


def _matrices(seed: object, shape: tuple[int, int, int], wild: bool) -> np.ndarray:
    """float32 weights [E, N, K] that keep their inputs' size. If wild, the last of several has zeros and a NaN."""
    count, height, depth = shape
    blocks = _factors(SeededRandom(seed), (count, height // _RUN, depth // _RUN), -2, 0).repeat(_RUN, axis=1)
    values = normal(shape, 0, str(seed), exponent=-(depth.bit_length() // 2), dtype=np.float32)
    values *= _by_runs(blocks, depth)
    if wild and count > 1:
        values[-1, :128, :128], values[-1, -1, -1] = 0, np.nan
    return values


def _random_blocks(seed: object, kind: BlockType, shape: tuple[int, ...], size: float) -> np.ndarray:
    """Random bytes, so that every code and scale occurs, under factors of either sign; some are subnormal or zero."""
    rng = SeededRandom(seed)
    data = rng.integers(shape, 0, 255).astype(np.uint8)
    blocks = kind.blocks(data)
    if kind.d_is_exponent:
        exponents = rng.integers((len(blocks),), -3, 0) + np.frexp(size)[1] + 125
        blocks[:, kind.d] = rng.sprinkle(exponents, [0, 1], 16)
        return data
    for offset, fields in (kind.d, (kind.codes, kind.scales)), (kind.m, (kind.mins,)):
        if offset is not None:
            unit = size / np.prod([field.largest + 1 for field in fields if field]) / 1024 / kind.unit
            factors = rng.sprinkle(rng.integers((len(blocks), 1), -2047, 2047) * unit, [0, -0.0, 2.0**-24], 16)
            halves_at(blocks, offset)[...] = factors
    return data


def random_weights(seed: object, format: str | Format, shape: tuple[int, int, int], wild: bool = False) -> Quantized:
    """[E, N, K] that roughly keep their inputs' size."""
    format = resolve_format(format)
    if format.block_type is None:
        return quantize(_matrices(seed, shape, wild), format, backend="emulate")
    size = 2.0 ** -(shape[2].bit_length() // 2)
    return Quantized(_random_blocks(seed, format.block_type, format.data_shape(shape), size), None, format)


weights = lru_cache(maxsize=1)(random_weights)  # Each tactic takes the same in turn.


@lru_cache(maxsize=1)
def experts(
    seed: object, format: Any, shape: tuple[int, int, int], wild: bool, fused: bool, biased: bool, activation: str
) -> Experts:
    """`shape` is that of `gate`. Only `down` is wild: a NaN in the others would reach every column of the output."""
    count, width, hidden = shape
    parts = {"gate": (shape, False), "up": (shape, False), "down": ((count, hidden, width), wild)}
    if fused:
        gate, up, down = (_matrices((seed, name), *options) for name, options in parts.items())
        plain = Experts.from_fused(np.concatenate([gate, up], axis=1), down, format=format, backend="emulate")
    else:
        formats = dict(zip(parts, resolve_formats(format), strict=True))
        plain = Experts(*(random_weights((seed, name), formats[name], *options) for name, options in parts.items()))
    sizes = {"gate_bias": width, "up_bias": width, "down_bias": hidden} if biased else {}
    biases: dict[str, Any] = {
        name: rows((seed, name), (count, size), np.float32, wild=False) for name, size in sizes.items()
    }
    return Experts(plain.gate, plain.up, plain.down, activation=activation, **biases)


def indices(seed: object, shape: tuple[int, int], count: int, spread: str, dtype: Any = np.int32) -> np.ndarray:
    """Choices among `count`, which may repeat in a row.

    "even" chooses any, and "one" the middle, as the last may be all zeros and NaN. "ragged" favours the first, never
    takes the second, and has strangers.
    """
    rng = SeededRandom(seed)
    chosen = rng.integers(shape, 0, count - 1)
    if spread == "one":
        chosen[...] = (count - 1) // 2
    elif spread == "ragged":
        limits = np.iinfo(dtype)  # The least int64 looks like 0 to a kernel that reads only 32 bits.
        chosen = rng.sprinkle(np.where(chosen == 1, 0, chosen), [0], 6)
        chosen = rng.sprinkle(chosen, [-1, count, limits.min, limits.max], 6)
    return chosen.astype(dtype)


def slot_weights(seed: object, chosen: np.ndarray, count: int, dtype: Any = np.float32) -> np.ndarray:
    """Slots that choose a stranger get NaN, which must not show."""
    factors = _factors(SeededRandom(seed), chosen.shape, -4, 0)
    return np.where((chosen >= 0) & (chosen < count), factors, np.float32(np.nan)).astype(dtype)
