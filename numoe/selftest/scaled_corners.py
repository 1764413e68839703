"""Operands for one block-scaled instruction, aimed at what its scales add to the corners of its arithmetic."""

from collections.abc import Callable

import numpy as np

from emulate.formats import Format
from emulate.formats.elements import element_named
from numoe.selftest.corners import CORNERS, Operands, Tile
from numoe.selftest.dice import Dice

Scaled = tuple[np.ndarray, ...]  # a, b, c, a's scales and b's.
_E8M0_BIAS, _GROUP = 127, 16


class ScaledTile(Tile):
    def __init__(self, a: str, b: str, shape: tuple[int, int, int], scale: str, span: int) -> None:
        super().__init__(Dice(f"{a} {b} {scale}"), element_named(a), element_named(b), shape)
        self.format, self.blocks = Format(a, block=(1, span), scale=scale), shape[2] // span

    def scales(self, lowest: int, highest: int) -> tuple[np.ndarray, np.ndarray]:
        """Those of a and of b, with exponents in a range as far as their type has them."""
        shape = (self.m + self.n, self.blocks)
        codes: np.ndarray
        if self.format.scale_type is None:
            codes = self.dice.integers(shape, lowest + _E8M0_BIAS, highest + _E8M0_BIAS).astype(np.uint8)
        else:
            codes = self.dice.floats(shape, self.format.scale_type, lowest, highest).view(np.uint8) & 0x7F
        return codes[: self.m].view(self.format.scale_dtype), codes[self.m :].view(self.format.scale_dtype)


def _with_scales_near_one(corner: Callable[[Tile], Operands]) -> Callable[[ScaledTile], Scaled]:
    return lambda tile: (*corner(tile), *tile.scales(-3, 3))


def _scales_far_apart(tile: ScaledTile) -> Scaled:
    """Whole blocks, or the accumulator, are cut away in part."""
    return tile.thinned(tile.a(-4, 2)), tile.b(-4, 2), tile.zeroed(tile.c(-40, 40), 2), *tile.scales(-20, 20)


def _the_floor(tile: ScaledTile) -> Scaled:
    """Terms on both sides of the least exponent that they are aligned to, and of float32's least."""
    return tile.thinned(tile.a(-4, 8)), tile.b(-4, 8), tile.zeroed(tile.c(-127, -125), 2), *tile.scales(-88, -62)


def _any_scales(tile: ScaledTile) -> Scaled:
    return tile.thinned(tile.a(-4, 8)), tile.b(-4, 8), tile.zeroed(tile.c(-127, 127), 2), *tile.scales(-127, 127)


def _special_scales(tile: ScaledTile) -> Scaled:
    """The least codes and NaN, also where the products are all zero."""
    nan = 0xFF if tile.format.scale_type is None else 0x7F
    scales = (tile.dice.sprinkle(s.view(np.uint8), (0, 0, 1, 7, nan), 4).view(s.dtype) for s in tile.scales(-3, 3))
    return tile.thinned(tile.a(-4, 2)), tile.b(-4, 2), tile.zeroed(tile.c(-20, 4), 2), *scales


def _idle_groups(tile: ScaledTile) -> Scaled:
    """The largest scales go with products that are all zero, or that cancel. Do they still set the alignment?"""
    a, b, half = tile.a(-4, 2), tile.b(-4, 2), _GROUP // 2
    a[:, half:_GROUP], b[:, half:_GROUP] = -a[:, :half], b[:, :half]
    a[::2, :_GROUP] = 0
    a[:, _GROUP : tile.k // tile.blocks] = 0
    scales = tile.scales(-12, -4)
    for small, large in zip(scales, tile.scales(6, 12), strict=True):
        small[:, 0] = large[:, 0]
    return a, b, tile.zeroed(tile.c(-30, -8), 2), *scales


SCALED_CORNERS: dict[str, Callable[[ScaledTile], Scaled]] = {
    **{name: _with_scales_near_one(corner) for name, corner in CORNERS.items()},
    "scales far apart": _scales_far_apart,
    "the floor": _the_floor,
    "any scales": _any_scales,
    "special scales": _special_scales,
    "idle groups": _idle_groups,
}


def scaled_operands(a: str, b: str, shape: tuple[int, int, int], scale: str, span: int, rounds: int) -> Scaled:
    """Stacked tiles of the shape (M, N, K), which go through the corners `rounds` times."""
    tile = ScaledTile(a, b, shape, scale, span)
    return tuple(
        map(np.stack, zip(*(corner(tile) for _ in range(rounds) for corner in SCALED_CORNERS.values()), strict=True))
    )
