"""Weights by `cp.async` alone, for a GPU that has no TMA. The weight warp's lanes share out each stage."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ptx.gemm.arguments import Operands, StridedOperands, StridedSquares
from ptx.gemm.config import PANEL_SCALES, SCALE_ROW_BITS, GemmConfig
from ptx.gemm.layout import swizzled, weight_row
from ptx.gemm.loaders import strips
from ptx.gemm.loaders.hooks import WeightLoader, prefetch_nothing
from ptx.gemm.loaders.squares import line_copier
from ptx.gemm.loaders.tokens import LANES_TO_A_ROW
from ptx.gemm.pipeline import Stage
from ptx.gemm.scheduler import Tile
from ptx.instructions import mbarrier
from ptx.instructions.arithmetic import smaller
from ptx.instructions.memory import copy_4_bytes, copy_16_bytes
from ptx.instructions.operand_types import SWIZZLE_BITS, SWIZZLE_BYTES
from ptx.instructions.threads import WARP, lane_index
from ptx.language import Words, device_function, each, int32, select

_ARRIVALS = 1 + WARP  # The announcement, and each lane's copies.
_ROWS_AT_ONCE = WARP // LANES_TO_A_ROW


class _Copier(NamedTuple):
    operands: type
    locate: Callable[[Tile, Any], Any]  # Runs once for a tile.
    copy: Callable[[Any, Stage, int, Tile, Any], None]  # Takes that result, and where the stage starts in K.


class _Panel(NamedTuple):
    address: int  # Of the expert's matrix.
    stride: int
    first: int
    limit: int


@device_function
def announce(stage: Stage, tile: Tile) -> None:
    if lane_index() == 0:
        stage.announce(tile)
        mbarrier.arrive(stage.landed())


@device_function
def _announce_end(stage: Stage, tile: Tile) -> None:
    announce(stage, tile)
    mbarrier.arrive(stage.landed())


def weight_loader(config: GemmConfig) -> WeightLoader:
    spec = config.spec
    copier = _record_copier if spec.decoded else _row_copier if spec.weight_major == "K" else _square_copier
    operands_type, locate, copy = copier(config)

    @device_function
    def load(stage: Stage, tile: Tile, operands: Operands) -> Stage:
        located = locate(tile, operands)
        byte = tile.k_start
        while byte < tile.k_end:
            stage.wait_empty()
            announce(stage, tile)
            copy(located, stage, byte, tile, operands)
            mbarrier.arrive_after_copies(stage.landed())
            stage = stage.next()
            byte = int32(byte + config.stage_k_bytes)
        return stage

    return WeightLoader(operands_type, _ARRIVALS, prefetch_nothing, load, _announce_end)


def _row_copier(config: GemmConfig) -> _Copier:
    """For K-major weights, in stages of one k-block, with their float scales if they have any."""
    assert config.k_blocks == 1
    panels = tuple(range(config.panels))
    width = config.panel_columns
    permuted = config.permuted
    float_scales = config.spec.weight_block_scales

    @device_function
    def locate_panel(index: int, tile: Tile, operands: StridedOperands) -> _Panel:
        weights = operands.weights
        panel = tile.column_tile * config.panels + index
        codes = select(panel & weights.gated, operands.second, operands.first)
        first = int32((panel >> weights.gated) * width)
        return _Panel(codes.address + tile.expert * codes.expert_stride, codes.stride, first, weights.columns)

    @device_function
    def locate(tile: Tile, operands: StridedOperands) -> tuple[_Panel, ...]:
        return each(locate_panel, panels, tile, operands)

    @device_function
    def copy_panel(index: int, panel: _Panel, stage: Stage, byte: int, end: int) -> None:
        target = int32(stage.operands() + index * width * SWIZZLE_BYTES)
        within = int32(lane_index() % LANES_TO_A_ROW * 16)
        for line in range(lane_index() // LANES_TO_A_ROW, width, _ROWS_AT_ONCE):
            row = panel.first + (weight_row(line) if permuted else line)
            missing = (row >= panel.limit) | (byte + within >= end)
            copy_16_bytes(target + swizzled(line, within), panel.address + row * panel.stride + byte + within, missing)

    @device_function
    def copy(located: tuple[_Panel, ...], stage: Stage, byte: int, tile: Tile, operands: StridedOperands) -> None:
        each(copy_panel, panels, located, stage, byte, tile.k_end)
        if float_scales and lane_index() < config.panels:
            panel = tile.column_tile * config.panels + lane_index()
            weights = operands.weights
            scales = select(panel & weights.gated, weights.second.scales, weights.first.scales)
            column = int32((panel >> weights.gated) * width)
            source = scales.address + tile.expert * scales.expert_stride
            source += (column >> SCALE_ROW_BITS) * scales.row_stride + (byte >> SWIZZLE_BITS) * scales.block_stride
            copy_4_bytes(stage.metadata() + PANEL_SCALES + 4 * lane_index(), source, column >= weights.columns)

    return _Copier(StridedOperands, locate, copy)


def _square_copier(config: GemmConfig) -> _Copier:
    """For MN-major weights."""
    copy_line = line_copier(config.shape.columns)

    @device_function
    def locate(tile: Tile, operands: StridedSquares) -> int:
        return int32(tile.column_tile * config.shape.columns)

    @device_function
    def copy(first: int, stage: Stage, byte: int, tile: Tile, operands: StridedSquares) -> None:
        is_second = byte >= operands.second_from
        codes = select(is_second, operands.second, operands.first)
        start = int32((byte - select(is_second, operands.second_from, 0)) >> 1)
        for line in range(lane_index() // LANES_TO_A_ROW, config.shape.depth, _ROWS_AT_ONCE):
            source = codes.address + tile.expert * codes.expert_stride + (start + line) * codes.stride
            limit = select(start + line < operands.depth, operands.weights.columns, 0)
            copy_line(stage.operands(), int32(line), source, first, limit)

    return _Copier(StridedSquares, locate, copy)


def _record_copier(config: GemmConfig) -> _Copier:
    """For packed weights."""
    assert config.spec.packing is not None
    record_bytes = config.spec.packing.record_bytes
    slab_k_bytes = config.stage_k_bytes // config.k_blocks
    numbers, locate = strips.strip_locator(config)

    @device_function
    def copy_strip(strip: int, source: int, skipped: int, size: int, stage: Stage) -> None:
        target = int32(stage.operands() + strip * config.k_blocks * record_bytes)
        for place in range(16 * lane_index(), size, 16 * WARP):
            copy_16_bytes(target + place, source + skipped + place, False)

    @device_function
    def copy(sources: Words, stage: Stage, byte: int, tile: Tile, operands: StridedOperands) -> None:
        slabs = smaller((tile.k_end - byte + slab_k_bytes - 1) // slab_k_bytes, config.k_blocks)
        each(copy_strip, numbers, sources, byte // slab_k_bytes * record_bytes, int32(slabs * record_bytes), stage)

    return _Copier(StridedOperands, locate, copy)
