"""Operands for one tensor-core instruction, aimed at the corners of its arithmetic."""

from collections.abc import Callable

import numpy as np

from emulate.formats.elements import Element, element_named
from numoe.selftest.seeded_random import SeededRandom

Operands = tuple[np.ndarray, np.ndarray, np.ndarray]  # a [M, K], b [N, K] and c [M, N].

_FLOAT32 = element_named("fp32")
_ZEROS, _SPECIALS = (0.0, -0.0), (np.nan, np.inf, -np.inf)
_LOWEST, _HIGHEST = -127, 127


class OperandSampler:
    """Draws operands whose exponents lie in a range."""

    def __init__(self, rng: SeededRandom, a: Element, b: Element, shape: tuple[int, int, int]) -> None:
        self.rng, self.a_element, self.b_element = rng, a, b
        self.m, self.n, self.k = shape

    def a(self, lowest: int, highest: int) -> np.ndarray:
        return self.rng.floats((self.m, self.k), self.a_element, lowest, highest)

    def b(self, lowest: int, highest: int) -> np.ndarray:
        return self.rng.floats((self.n, self.k), self.b_element, lowest, highest)

    def c(self, lowest: int, highest: int) -> np.ndarray:
        return self.rng.floats((self.m, self.n), _FLOAT32, lowest, highest)

    def zeroed(self, operand: np.ndarray, one_in: int) -> np.ndarray:
        return self.rng.sprinkle(operand, _ZEROS, one_in)

    def thinned(self, a: np.ndarray) -> np.ndarray:
        """The first rows keep no element, and later ones ever more."""
        kept = self.rng.integers(a.shape, 0, self.m - 1) < np.arange(self.m)[:, None] ** 2 // self.m
        return np.where(kept, a, self.zeroed(a, 1))


def _ordinary(draw: OperandSampler) -> Operands:
    return draw.a(-4, 2), draw.b(-4, 2), np.zeros((draw.m, draw.n), np.float32)


def _accumulators(draw: OperandSampler) -> Operands:
    """From so small that alignment cuts them off to so large that it cuts off the products."""
    return draw.a(-4, 2), draw.b(-4, 2), draw.c(-24, 30)


def _any_finite(draw: OperandSampler) -> Operands:
    return draw.thinned(draw.a(_LOWEST, _HIGHEST)), draw.b(_LOWEST, _HIGHEST), draw.zeroed(draw.c(-60, 60), 2)


def _subnormal_operands(draw: OperandSampler) -> Operands:
    a_least, b_least = draw.a_element.min_exponent, draw.b_element.min_exponent
    b = draw.b(-6, 8)
    b[::2] = draw.b(b_least - 1, b_least + 1)[::2]
    return draw.thinned(draw.a(a_least - 1, a_least)), b, draw.zeroed(draw.c(a_least - 20, a_least + 4), 2)


def _underflow(draw: OperandSampler) -> Operands:
    """Subnormal accumulators, and in bf16 products on both sides of the least exponent that terms are aligned to."""
    return draw.thinned(draw.a(-80, -64)), draw.b(-80, -64), draw.zeroed(draw.c(_LOWEST, _LOWEST + 1), 2)


def _overflow(draw: OperandSampler) -> Operands:
    largest = np.finfo(np.float32).max
    c = draw.rng.sprinkle(draw.c(_HIGHEST - 1, _HIGHEST), (largest, -largest, 0), 2)
    return draw.thinned(draw.a(58, 64)), draw.b(58, 64), c


def _cancellation(draw: OperandSampler) -> Operands:
    """Large products cancel in pairs, and leave what alignment spared of the small ones, or a zero."""
    a, b, pairs = draw.thinned(draw.a(-6, 0)), draw.b(-6, 0), draw.k // 4
    a[::2, :pairs], b[:, :pairs] = draw.a(0, 7)[::2, :pairs], draw.b(0, 7)[:, :pairs]
    a[:, -pairs:], b[:, -pairs:] = -a[:, :pairs], b[:, :pairs]
    return a, b, draw.zeroed(draw.c(-16, 0), 2)


def _nan_and_infinity(draw: OperandSampler) -> Operands:
    a, b = draw.zeroed(draw.a(-4, 2), 4), draw.zeroed(draw.b(-4, 2), 4)
    b[-2:] = draw.rng.sprinkle(b[-2:], _SPECIALS, draw.k)
    return draw.rng.sprinkle(a, _SPECIALS, draw.k), b, draw.rng.sprinkle(draw.c(-4, 4), _SPECIALS, 4)


CORNERS: dict[str, Callable[[OperandSampler], Operands]] = {
    "ordinary": _ordinary,
    "accumulators": _accumulators,
    "any finite": _any_finite,
    "subnormal operands": _subnormal_operands,
    "underflow": _underflow,
    "overflow": _overflow,
    "cancellation": _cancellation,
    "NaN and infinity": _nan_and_infinity,
}


def corner_operands(a: str, b: str, shape: tuple[int, int, int], rounds: int) -> Operands:
    """Stacked tiles of the shape (M, N, K), which go through the corners `rounds` times."""
    draw = OperandSampler(SeededRandom(f"{a} {b}"), element_named(a), element_named(b), shape)
    a_tiles, b_tiles, c_tiles = zip(*(corner(draw) for _ in range(rounds) for corner in CORNERS.values()), strict=True)
    return np.stack(a_tiles), np.stack(b_tiles), np.stack(c_tiles)
