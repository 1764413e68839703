"""Operands for one block-scaled instruction, aimed at what its scales add to the corners of its arithmetic."""

from collections.abc import Callable

import numpy as np

from emulate.formats import Format
from emulate.formats.elements import element_named
from numoe.selftest.corners import CORNERS, Operands, OperandSampler
from numoe.selftest.seeded_random import SeededRandom

Scaled = tuple[np.ndarray, ...]  # a, b, c, a's scales and b's.
_E8M0_BIAS, _GROUP = 127, 16


class ScaledOperandSampler(OperandSampler):
    def __init__(self, a: str, b: str, shape: tuple[int, int, int], scale: str, span: int) -> None:
        super().__init__(SeededRandom(f"{a} {b} {scale}"), element_named(a), element_named(b), shape)
        self.format, self.blocks = Format(a, block=(1, span), scale=scale), shape[2] // span

    def scales(self, lowest: int, highest: int) -> tuple[np.ndarray, np.ndarray]:
        """Those of a and of b, with exponents in a range as far as their type has them."""
        shape = (self.m + self.n, self.blocks)
        codes: np.ndarray
        if self.format.scale_type is None:
            codes = self.rng.integers(shape, lowest + _E8M0_BIAS, highest + _E8M0_BIAS).astype(np.uint8)
        else:
            codes = self.rng.floats(shape, self.format.scale_type, lowest, highest).view(np.uint8) & 0x7F
        return codes[: self.m].view(self.format.scale_dtype), codes[self.m :].view(self.format.scale_dtype)


def _with_scales_near_one(corner: Callable[[OperandSampler], Operands]) -> Callable[[ScaledOperandSampler], Scaled]:
    return lambda draw: (*corner(draw), *draw.scales(-3, 3))


def _scales_far_apart(draw: ScaledOperandSampler) -> Scaled:
    """Whole blocks, or the accumulator, are cut away in part."""
    return draw.thinned(draw.a(-4, 2)), draw.b(-4, 2), draw.zeroed(draw.c(-40, 40), 2), *draw.scales(-20, 20)


def _the_floor(draw: ScaledOperandSampler) -> Scaled:
    """Terms on both sides of the least exponent that they are aligned to, and of float32's least."""
    return draw.thinned(draw.a(-4, 8)), draw.b(-4, 8), draw.zeroed(draw.c(-127, -125), 2), *draw.scales(-88, -62)


def _any_scales(draw: ScaledOperandSampler) -> Scaled:
    return draw.thinned(draw.a(-4, 8)), draw.b(-4, 8), draw.zeroed(draw.c(-127, 127), 2), *draw.scales(-127, 127)


def _special_scales(draw: ScaledOperandSampler) -> Scaled:
    """The least codes and NaN, also where the products are all zero."""
    nan = 0xFF if draw.format.scale_type is None else 0x7F
    scales = (draw.rng.sprinkle(s.view(np.uint8), (0, 0, 1, 7, nan), 4).view(s.dtype) for s in draw.scales(-3, 3))
    return draw.thinned(draw.a(-4, 2)), draw.b(-4, 2), draw.zeroed(draw.c(-20, 4), 2), *scales


def _idle_groups(draw: ScaledOperandSampler) -> Scaled:
    """The largest scales go with products that are all zero, or that cancel. Do they still set the alignment?"""
    a, b, half = draw.a(-4, 2), draw.b(-4, 2), _GROUP // 2
    a[:, half:_GROUP], b[:, half:_GROUP] = -a[:, :half], b[:, :half]
    a[::2, :_GROUP] = 0
    a[:, _GROUP : draw.k // draw.blocks] = 0
    scales = draw.scales(-12, -4)
    for small, large in zip(scales, draw.scales(6, 12), strict=True):
        small[:, 0] = large[:, 0]
    return a, b, draw.zeroed(draw.c(-30, -8), 2), *scales


SCALED_CORNERS: dict[str, Callable[[ScaledOperandSampler], Scaled]] = {
    **{name: _with_scales_near_one(corner) for name, corner in CORNERS.items()},
    "scales far apart": _scales_far_apart,
    "the floor": _the_floor,
    "any scales": _any_scales,
    "special scales": _special_scales,
    "idle groups": _idle_groups,
}


def scaled_operands(a: str, b: str, shape: tuple[int, int, int], scale: str, span: int, rounds: int) -> Scaled:
    """Stacked tiles of the shape (M, N, K), which go through the corners `rounds` times."""
    draw = ScaledOperandSampler(a, b, shape, scale, span)
    return tuple(
        map(np.stack, zip(*(corner(draw) for _ in range(rounds) for corner in SCALED_CORNERS.values()), strict=True))
    )
