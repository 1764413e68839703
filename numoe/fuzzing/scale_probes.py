"""Experiments that measure which scale a kernel really applies to each element.

They use experts that pass every token through: the gate is a constant, and each row of up and down picks one column.
Dividing the answer by that for plain scales then reads off the scale that each position was given.
"""

from collections.abc import Iterator
from itertools import product
from math import prod

import ml_dtypes
import numpy as np

from emulate.integers import ceil_div
from numoe.fuzzing.blueprint import BLOCK, Blueprint
from numoe.fuzzing.case import block_grid, spread
from numoe.fuzzing.ingredients import expert_ids, signs
from numoe.fuzzing.session import Session
from numoe.fuzzing.symptoms import Symptom
from numoe.fuzzing.targets.experts import MATRICES, ExpertsCase

_GATE = 64.0
_FAR = 2.0**24  # More than E4M3 spans, so one scale cannot serve two blocks this far apart.
_TILES = [tile for tile in range(16, 1025, 16) if tile != BLOCK]
_LARGE = 2**21  # Elements of weights or of activations, from which on each probe takes a good part of a second.
_AXES = {"rows": -2, "columns": -1}


class _Unmeasurable(Exception):
    """The kernel gave no usable answer to a probe."""


class _Gauge:
    """Pass-through experts with a failing case's routing."""

    def __init__(self, session: Session, blueprint: Blueprint, *, gate_reads_all: bool = False) -> None:
        self._session = session
        self.experts, self.width, self.hidden = blueprint.weight_shape
        self.tokens = blueprint.tokens
        # Every 128 activations see every part of the token, so that their own scales stay equal.
        lanes = min(BLOCK, self.width)
        up_picks = np.arange(self.width) % lanes * self.hidden // lanes
        self.down_picks = np.arange(self.hidden) * self.width // self.hidden
        self.token_picks = up_picks[self.down_picks]  # The element of x that each element of y comes from.
        picks = {"gate": up_picks * gate_reads_all, "up": up_picks, "down": self.down_picks}
        ids = expert_ids(blueprint.but(extras=frozenset()))
        arrays = {"ids": ids, "weights": np.zeros(ids.shape, np.float32)}
        arrays["weights"][:, 0] = 1
        for name, columns in zip(MATRICES, (self.hidden, self.hidden, self.width), strict=True):
            codes = np.zeros((self.experts, len(picks[name]), columns), ml_dtypes.float8_e4m3fn)
            codes[:, np.arange(len(picks[name])), picks[name]] = _GATE
            arrays[name] = codes
            arrays[f"{name}_scales"] = np.full(
                block_grid(codes.shape, (BLOCK, BLOCK)), 1 if name == "gate" else 1 / _GATE, "f4"
            )
        self._case = ExpertsCase(session.format, arrays, {"activation": "silu"})
        self.plain = self.read()

    def read(self, x: np.ndarray | float = 1.0, **factors: np.ndarray | float) -> np.ndarray:
        """y, with the named matrices' scales multiplied."""
        arrays = {"x": np.broadcast_to(x, (self.tokens, self.hidden)).astype(self._case.precision.half)}
        for name, factor in factors.items():
            arrays[f"{name}_scales"] = (self._case.arrays[f"{name}_scales"] * factor).astype(np.float32)
        seen = self._session.perform(self._case.with_arrays(**arrays))
        if isinstance(seen, Symptom) or seen["y"].shape != arrays["x"].shape:
            raise _Unmeasurable
        return seen["y"].astype(np.float64) / _GATE

    def gain(
        self, name: str, axis: str, per_block: np.ndarray, x: np.ndarray | float = 1.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Multiplies blocks along an axis of x or a matrix. Returns y's gain, and each column's place on that axis."""
        if name == "x":
            return self.read(spread(per_block[None], (1, self.hidden), (1, BLOCK))) / self.plain, self.token_picks
        factor = per_block[:, None] if axis == "rows" else per_block
        return self.read(x, **{name: factor}) / self.plain, self.places(name, axis)

    def places(self, name: str, axis: str) -> np.ndarray:
        if name == "down":
            return np.arange(self.hidden) if axis == "rows" else self.down_picks
        return self.down_picks if axis == "rows" else self.token_picks

    def blocks(self, name: str, axis: str) -> int:
        return ceil_div(self.hidden, BLOCK) if name == "x" else self._case.arrays[f"{name}_scales"].shape[_AXES[axis]]


def _near(measured: np.ndarray, wanted: np.ndarray | float) -> np.ndarray:
    return np.abs(measured - wanted) <= np.abs(wanted) / 32


def _one_scale_per_tensor(gauge: _Gauge, name: str) -> bool:
    """A huge last block wipes out or inflates all the others, along either axis."""
    verdicts = []
    for axis in _AXES:
        if (blocks := gauge.blocks(name, axis)) > 1:
            # Zeros meet that block where they can, or its huge results would test the activations' scales instead.
            x = np.arange(gauge.hidden) // BLOCK < blocks - 1 if axis == "columns" and name != "down" else 1.0
            gain, places = gauge.gain(name, axis, np.where(np.arange(blocks) == blocks - 1, _FAR, 1), x)
            others = gain[:, places // BLOCK < blocks - 1]
            verdicts.append((np.abs(others) < 1 / 64).all() or (others > _FAR / 64).all())
    return len(verdicts) == 2 and all(verdicts)


def _one_scale_per_batch(gauge: _Gauge) -> bool:
    """Huge tokens wipe out the others."""
    huge = np.arange(gauge.tokens) % 2 == 1
    y = gauge.read(np.where(huge, _FAR, 1)[:, None])
    return bool(huge.any() and _near(gauge.plain, 1).all() and _near(y[huge], _FAR**2).all() and (y[~huge] == 0).any())


def _scales_rounded(gauge: _Gauge, name: str) -> bool:
    """Scales between 1 and 2 act as 1 or 2."""
    gains = [gauge.read(**{name: scale}) / gauge.plain for scale in (1.25, 1.625)]
    return all(_near(gain, 1).all() or _near(gain, 2).all() for gain in gains) and bool(
        _near(gauge.read(**{name: 4.0}) / gauge.plain, 4).all()
    )


def _scale_follows_tile(gauge: _Gauge, name: str, axis: str) -> bool:
    """The block whose scale is applied is the tile's number, or the block where the tile starts."""
    blocks = gauge.blocks(name, axis)
    gain, places = gauge.gain(name, axis, np.exp2(np.arange(blocks) % 8))
    if _near(gain, np.exp2(places // BLOCK % 8)).all():
        return False
    for tile in _TILES:
        for block in (places // tile, places // tile * tile // BLOCK):
            inside = block < blocks  # Past the last scale, a kernel may wrap, clamp or read on.
            telling = block[inside].any() and (block != places // BLOCK)[inside].any()
            if telling and _near(gain[:, inside], np.exp2(block[inside] % 8)).all(axis=1).any():
                return True
    return False


def _scales_cross_rows(gauge: _Gauge) -> bool:
    """A token keeps its own codes, but its magnitude changes when other tokens' do."""
    rng = np.random.default_rng(0)
    x = signs(rng, (gauge.tokens, gauge.hidden))
    x[:, 0] = 1  # The gate reads this.
    before = gauge.read(x)
    for _ in range(4):
        kept = rng.random(gauge.tokens) < 0.5
        after = gauge.read(x * np.where(kept, 1, 2)[:, None])
        moved = kept[:, None] & (_near(after, 2 * before) | _near(after, 4 * before)) & (before != 0)
        if moved.any() and (np.sign(after) == x[:, gauge.token_picks])[moved].all():
            return True
    return False


def _size(blueprint: Blueprint) -> int:
    return max(blueprint.elements, prod(blueprint.weight_shape))


def _verdicts(session: Session, blueprint: Blueprint) -> Iterator[tuple[str, bool]]:
    gauge = _Gauge(session, blueprint)
    if _size(blueprint) > _LARGE:  # Only the faults that a threshold is known to wake.
        yield "tile_scale_mismatch", _scale_follows_tile(gauge, "down", "columns")
        yield "fused_scale_layout", _scales_cross_rows(gauge)
        return
    gauges = {"gate": _Gauge(session, blueprint, gate_reads_all=True), "up": gauge, "down": gauge, "x": gauge}
    for name in MATRICES:
        yield "per_tensor_requant", _one_scale_per_tensor(gauges[name], name)
        yield "unsupported_scale_mode", _scales_rounded(gauges[name], name)
    for name, axis in (*product(("down", "up", "gate"), ("columns", "rows")), ("x", "columns")):
        yield "tile_scale_mismatch", _scale_follows_tile(gauges[name], name, axis)
    yield "fused_scale_layout", _scales_cross_rows(gauge)
    yield "per_tensor_requant", _one_scale_per_batch(gauge)


def name_scale_fault(session: Session, failing: Blueprint) -> str | None:
    """The pitfall that measurements of the scales establish, if any."""
    # A kernel may choose its tiles by the sizes, so the failing ones come first, with enough blocks to measure.
    roomy = failing.but(hidden=max(failing.hidden, 256), width=max(failing.width, 256))
    batched = roomy.but(tokens=max(failing.tokens, 67))
    for blueprint in dict.fromkeys(map(session.space.fit, (roomy, batched, failing.but(hidden=768, width=768)))):
        if _size(blueprint) > max(4 * _LARGE, 4 * _size(failing)):
            continue
        try:
            with np.errstate(all="ignore"):
                name = next((name for name, holds in _verdicts(session, blueprint) if holds), None)
        except _Unmeasurable:
            continue
        if name:
            return name
    return None
