"""Operands for one tensor-core instruction, aimed at the corners of its arithmetic."""

from collections.abc import Callable

import numpy as np

from emulate.formats.elements import Element, element_named
from numoe.selftest.dice import Dice

Operands = tuple[np.ndarray, np.ndarray, np.ndarray]  # a [M, K], b [N, K] and c [M, N].

_FLOAT32 = element_named("fp32")
_ZEROS, _SPECIALS = (0.0, -0.0), (np.nan, np.inf, -np.inf)
_LOWEST, _HIGHEST = -127, 127


class Tile:
    """Draws operands whose exponents lie in a range."""

    def __init__(self, dice: Dice, a: Element, b: Element, shape: tuple[int, int, int]) -> None:
        self.dice, self.a_element, self.b_element = dice, a, b
        self.m, self.n, self.k = shape

    def a(self, lowest: int, highest: int) -> np.ndarray:
        return self.dice.floats((self.m, self.k), self.a_element, lowest, highest)

    def b(self, lowest: int, highest: int) -> np.ndarray:
        return self.dice.floats((self.n, self.k), self.b_element, lowest, highest)

    def c(self, lowest: int, highest: int) -> np.ndarray:
        return self.dice.floats((self.m, self.n), _FLOAT32, lowest, highest)

    def zeroed(self, operand: np.ndarray, one_in: int) -> np.ndarray:
        return self.dice.sprinkle(operand, _ZEROS, one_in)

    def thinned(self, a: np.ndarray) -> np.ndarray:
        """The first rows keep no element, and later ones ever more."""
        kept = self.dice.integers(a.shape, 0, self.m - 1) < np.arange(self.m)[:, None] ** 2 // self.m
        return np.where(kept, a, self.zeroed(a, 1))


def _ordinary(tile: Tile) -> Operands:
    return tile.a(-4, 2), tile.b(-4, 2), np.zeros((tile.m, tile.n), np.float32)


def _accumulators(tile: Tile) -> Operands:
    """From so small that alignment cuts them off to so large that it cuts off the products."""
    return tile.a(-4, 2), tile.b(-4, 2), tile.c(-24, 30)


def _any_finite(tile: Tile) -> Operands:
    return tile.thinned(tile.a(_LOWEST, _HIGHEST)), tile.b(_LOWEST, _HIGHEST), tile.zeroed(tile.c(-60, 60), 2)


def _subnormal_operands(tile: Tile) -> Operands:
    a_least, b_least = tile.a_element.min_exponent, tile.b_element.min_exponent
    b = tile.b(-6, 8)
    b[::2] = tile.b(b_least - 1, b_least + 1)[::2]
    return tile.thinned(tile.a(a_least - 1, a_least)), b, tile.zeroed(tile.c(a_least - 20, a_least + 4), 2)


def _underflow(tile: Tile) -> Operands:
    """Subnormal accumulators, and in bf16 products on both sides of the least exponent that terms are aligned to."""
    return tile.thinned(tile.a(-80, -64)), tile.b(-80, -64), tile.zeroed(tile.c(_LOWEST, _LOWEST + 1), 2)


def _overflow(tile: Tile) -> Operands:
    largest = np.finfo(np.float32).max
    c = tile.dice.sprinkle(tile.c(_HIGHEST - 1, _HIGHEST), (largest, -largest, 0), 2)
    return tile.thinned(tile.a(58, 64)), tile.b(58, 64), c


def _cancellation(tile: Tile) -> Operands:
    """Large products cancel in pairs, and leave what alignment spared of the small ones, or a zero."""
    a, b, pairs = tile.thinned(tile.a(-6, 0)), tile.b(-6, 0), tile.k // 4
    a[::2, :pairs], b[:, :pairs] = tile.a(0, 7)[::2, :pairs], tile.b(0, 7)[:, :pairs]
    a[:, -pairs:], b[:, -pairs:] = -a[:, :pairs], b[:, :pairs]
    return a, b, tile.zeroed(tile.c(-16, 0), 2)


def _nan_and_infinity(tile: Tile) -> Operands:
    a, b = tile.zeroed(tile.a(-4, 2), 4), tile.zeroed(tile.b(-4, 2), 4)
    b[-2:] = tile.dice.sprinkle(b[-2:], _SPECIALS, tile.k)
    return tile.dice.sprinkle(a, _SPECIALS, tile.k), b, tile.dice.sprinkle(tile.c(-4, 4), _SPECIALS, 4)


CORNERS: dict[str, Callable[[Tile], Operands]] = {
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
    tile = Tile(Dice(f"{a} {b}"), element_named(a), element_named(b), shape)
    a_tiles, b_tiles, c_tiles = zip(*(corner(tile) for _ in range(rounds) for corner in CORNERS.values()), strict=True)
    return np.stack(a_tiles), np.stack(b_tiles), np.stack(c_tiles)
