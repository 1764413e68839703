"""The seven FP8 failure modes as kernels: `kernel(x, experts, ids, weights) -> y`, on NumPy arrays and fp8_block.

Each is the emulated pipeline with one stage changed. They are models of the mechanisms, not of any library's code.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np

from emulate.activations import Activation
from emulate.architectures import DEFAULT_ARCH
from emulate.formats import Format, resolve_format
from emulate.formats.quantizers import QuantizedArray, dequantize, quantize
from emulate.layer import steps
from emulate.recipe import resolve_recipe
from numoe.experts import Experts
from numoe.quantized import on_host

__all__ = [  # noqa: RUF022 (in the order of their numbers)
    "fused_scale_layout",
    "tile_scale_mismatch",
    "stale_padding",
    "per_tensor_requant",
    "unsupported_scale_mode",
    "ragged_groups",
    "graph_alignment",
]

_WEIGHTS = resolve_format("fp8_block")
_RECIPE = resolve_recipe(None, _WEIGHTS, DEFAULT_ARCH)


def _round_up(size: Any, multiple: int) -> Any:
    return -(-size // multiple) * multiple


def _scales(tensor: QuantizedArray) -> np.ndarray:
    assert tensor.scales is not None
    return tensor.scales


class _RightKernel:
    """The right kernel, with the emulator's bits for sm_90. A fault overrides one stage."""

    @np.errstate(all="ignore")
    def __call__(self, x: np.ndarray, experts: Experts, ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if experts.gate.format != _WEIGHTS:
            raise ValueError(f"the experts have the format {experts.gate.format}; this kernel takes {_WEIGHTS}")
        gate, up, down = (on_host(matrix) for matrix in (experts.gate, experts.up, experts.down))
        offsets, sources, positions = steps.sort(ids, len(gate.data))
        rows = steps.gather(x, sources, _RECIPE.activations)
        hidden = self._activate(self._gemm(rows, gate, offsets), self._gemm(rows, up, offsets), experts.activation)
        return self._scatter(self._gemm(hidden, down, offsets), offsets, positions, weights, x.dtype)

    def fresh(self) -> Self:
        """The same kernel, with no memory of earlier calls."""
        return type(self)()

    def _gemm(self, a: QuantizedArray, b: QuantizedArray, offsets: np.ndarray) -> np.ndarray:
        return steps.grouped_gemm(a, b, offsets, replace(_RECIPE, activations=a.format))

    def _activate(self, gate: np.ndarray, up: np.ndarray, activation: Activation) -> QuantizedArray:
        return steps.activate(gate, up, activation, _RECIPE.activations)

    def _scatter(
        self, rows: np.ndarray, offsets: np.ndarray, positions: np.ndarray, weights: np.ndarray, dtype: np.dtype
    ) -> np.ndarray:
        return steps.scatter(rows, positions, weights, dtype)


class _FusedScaleLayout(_RightKernel):
    """The activation writes scales as [panel, block, row]; the GEMM reads [block, row].

    The two agree for one panel of rows, and for I <= 128.
    """

    PANEL_ROWS = 128

    def _activate(self, gate: np.ndarray, up: np.ndarray, activation: Activation) -> QuantizedArray:
        hidden = super()._activate(gate, up, activation)
        rows, blocks = _scales(hidden).shape
        padded = np.pad(_scales(hidden), ((0, -rows % self.PANEL_ROWS), (0, 0)))
        written = padded.reshape(-1, self.PANEL_ROWS, blocks).transpose(0, 2, 1).ravel()
        return hidden._replace(scales=written.reshape(blocks, len(padded)).T[:rows])


class _TileScaleMismatch(_RightKernel):
    """The K tile is 64, and its number indexes the scales, clamped to the last. Right for H, I <= 128."""

    TILE_K = 64

    def _gemm(self, a: QuantizedArray, b: QuantizedArray, offsets: np.ndarray) -> np.ndarray:
        return super()._gemm(self._scaled_by_tile(a), self._scaled_by_tile(b), offsets)

    def _scaled_by_tile(self, tensor: QuantizedArray) -> QuantizedArray:
        assert tensor.format.block is not None
        tiles = np.arange(-(-tensor.data.shape[-1] // self.TILE_K))
        format = replace(tensor.format, block=(tensor.format.block[0], self.TILE_K))
        return QuantizedArray(tensor.data, _scales(tensor).take(tiles, axis=-1, mode="clip"), format)


class _StalePadding(_RightKernel):
    """The scatter reads whole tiles of a workspace that is zeroed only when it grows.

    A padding row takes the slot of its group's last row, which does no harm while the padding is zero.
    """

    TILE_ROWS = 16

    def __init__(self) -> None:
        self._workspace = np.zeros(0, np.float32)

    def _scatter(
        self, rows: np.ndarray, offsets: np.ndarray, positions: np.ndarray, weights: np.ndarray, dtype: np.dtype
    ) -> np.ndarray:
        counts = np.diff(offsets)
        ends = np.cumsum([0, *_round_up(counts, self.TILE_ROWS)])
        size = ends[-1] * rows.shape[1]
        if size > self._workspace.size:
            self._workspace = np.zeros(size, np.float32)
        workspace = self._workspace[:size].reshape(-1, rows.shape[1])
        for expert in np.flatnonzero(counts):
            group, tiles = rows[offsets[expert] : offsets[expert + 1]], workspace[ends[expert] : ends[expert + 1]]
            tiles[: len(group)] = group
            group[-1] = tiles[len(group) - 1 :].sum(axis=0)
        return super()._scatter(rows, offsets, positions, weights, dtype)


class _PerTensorRequant(_RightKernel):
    """The GEMM takes one scale for its rows and one for each expert, so both operands are quantised again."""

    def _gemm(self, a: QuantizedArray, b: QuantizedArray, offsets: np.ndarray) -> np.ndarray:
        return super()._gemm(self._with_one_scale(a), self._with_one_scale(b), offsets)

    def _with_one_scale(self, tensor: QuantizedArray) -> QuantizedArray:
        rows, columns = tensor.data.shape[-2:]
        whole = quantize(dequantize(tensor), Format(tensor.format.element, block=(max(rows, 1), columns)))
        return QuantizedArray(whole.data, np.broadcast_to(_scales(whole), _scales(tensor).shape), tensor.format)


class _UnsupportedScaleMode(_RightKernel):
    """The GEMM takes only powers of two as weight scales, so they are rounded up and the codes left as they are."""

    def _gemm(self, a: QuantizedArray, b: QuantizedArray, offsets: np.ndarray) -> np.ndarray:
        fraction, exponent = np.frexp(_scales(b))
        powers = np.where(np.abs(fraction) > 0.5, np.ldexp(np.sign(fraction), exponent), _scales(b))
        return super()._gemm(a, b._replace(scales=powers), offsets)


class _RaggedGroups(_RightKernel):
    """The GEMM fails unless every group has a positive multiple of 16 rows."""

    ROW_MULTIPLE = 16

    def _gemm(self, a: QuantizedArray, b: QuantizedArray, offsets: np.ndarray) -> np.ndarray:
        counts = np.diff(offsets)
        if not counts.all() or (counts % self.ROW_MULTIPLE).any():
            raise RuntimeError("the grouped GEMM failed to launch: invalid value")
        return super()._gemm(a, b, offsets)


class _GraphAlignment(_RightKernel):
    """Right until it is captured."""

    def capture(
        self, x: np.ndarray, experts: Experts, ids: np.ndarray, weights: np.ndarray
    ) -> Callable[[], np.ndarray]:
        """Returns `replay`, which reads these arrays as they are by then and returns y."""
        offsets, _, _ = steps.sort(ids, experts.gate.shape[0])
        captured = _CapturedLaunch(np.diff(offsets))
        return lambda: captured(x, experts, ids, weights)


class _CapturedLaunch(_RightKernel):
    """The GEMM keeps the captured call's whole tiles. The launch for each group's last rows missed the capture."""

    TILE_ROWS = 128

    def __init__(self, counts: np.ndarray) -> None:
        self._launched_rows = counts // self.TILE_ROWS * self.TILE_ROWS

    def _gemm(self, a: QuantizedArray, b: QuantizedArray, offsets: np.ndarray) -> np.ndarray:
        result = super()._gemm(a, b, offsets)
        for start, stop in zip(offsets[:-1] + self._launched_rows, offsets[1:], strict=True):
            result[start:stop] = 0
        return result


fused_scale_layout = _FusedScaleLayout()
tile_scale_mismatch = _TileScaleMismatch()
stale_padding = _StalePadding()
per_tensor_requant = _PerTensorRequant()
unsupported_scale_mode = _UnsupportedScaleMode()
ragged_groups = _RaggedGroups()
graph_alignment = _GraphAlignment()
