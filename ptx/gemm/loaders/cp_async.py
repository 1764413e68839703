"""Weights by `cp.async` alone, for a GPU that has no TMA. The weight warp's lanes share out each stage."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ptx.gemm.arguments import Operands, StridedOperands, StridedSquares
from ptx.gemm.config import PANEL_SCALES, SCALE_ROW_BITS, GemmConfig
from ptx.gemm.layout import swizzled, weight_row
from ptx.gemm.loaders import strips
from ptx.gemm.loaders.hooks import WeightLoader, prefetch_nothing
from ptx.gemm.loaders.squares import in_order, line_copier, lines_from
from ptx.gemm.loaders.tokens import LANES_TO_A_ROW
from ptx.gemm.pipeline import Stage
from ptx.gemm.scheduler import Tile
from ptx.instructions import mbarrier
from ptx.instructions.arithmetic import quotient, smaller
from ptx.instructions.memory import copy_4_bytes, copy_16_bytes, element_address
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
    lines = tuple(range(0, width, _ROWS_AT_ONCE))
    permuted = config.permuted
    float_scales = config.spec.weight_block_scales

    @device_function
    def locate_panel(index: int, tile: Tile, operands: StridedOperands) -> _Panel:
        weights = operands.weights
        panel = tile.column_tile * config.panels + index
        codes = select(panel & weights.gated, operands.second, operands.first)
        first = int32((panel >> weights.gated) * width)
        return _Panel(codes.address + tile.expert * codes.expert_stride, int32(codes.stride), first, weights.columns)

    @device_function
    def locate(tile: Tile, operands: StridedOperands) -> tuple[_Panel, ...]:
        return each(locate_panel, panels, tile, operands)

    @device_function
    def copy_row(line: int, target: int, place: int, source: int, stride: int, rows_left: int) -> None:
        """Lines count from the lane's first. The permutation moves bits, so it can be applied to the two apart."""
        row = weight_row(line) if permuted else line
        copy_16_bytes(target + (place ^ swizzled(line, 0)), element_address(source, row, stride), row >= rows_left)

    @device_function
    def copy_panel(index: int, panel: _Panel, stage: Stage, byte: int, end: int) -> None:
        line = int32(lane_index() >> 3)
        within = int32((lane_index() & 7) * 16)
        row = int32(panel.first + (weight_row(line) if permuted else line))
        source = element_address(panel.address + byte + within, row, panel.stride)
        rows_left = select(byte + within < end, int32(panel.limit - row), 0)
        target = int32(stage.operands() + index * width * SWIZZLE_BYTES)
        each(copy_row, lines, target, int32(swizzled(line, within)), source, panel.stride, rows_left)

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
    offsets = tuple(range(0, config.shape.depth, _ROWS_AT_ONCE))
    copy_lines = line_copier(config.shape.columns, offsets)

    @device_function
    def locate(tile: Tile, operands: StridedSquares) -> int:
        return int32(tile.column_tile * config.shape.columns)

    @device_function
    def copy(first: int, stage: Stage, byte: int, tile: Tile, operands: StridedSquares) -> None:
        is_second = byte >= operands.second_from
        codes = select(is_second, operands.second, operands.first)
        start = int32((byte - select(is_second, operands.second_from, 0)) >> 1)
        line = int32(lane_index() >> 3)
        source = codes.address + tile.expert * codes.expert_stride + start * codes.stride
        lines = lines_from(source, codes.stride, first, operands.weights.columns)
        copy_lines(stage.operands(), line, lines, each(in_order, offsets, line), int32(operands.depth - start - line))

    return _Copier(StridedSquares, locate, copy)


def _record_copier(config: GemmConfig) -> _Copier:
    """For packed weights."""
    assert config.spec.packing is not None
    record_bytes = config.spec.packing.record_bytes
    slab_k_bytes = config.stage_k_bytes // config.k_blocks
    offsets = tuple(range(0, config.k_blocks * record_bytes, 16 * WARP))
    numbers, locate = strips.strip_locator(config)

    @device_function
    def copy_piece(offset: int, target: int, source: int, bytes_left: int) -> None:
        if offset < bytes_left:
            copy_16_bytes(target + offset, source + offset, False)

    @device_function
    def copy_strip(strip: int, source: int, skipped: int, size: int, stage: Stage) -> None:
        first = int32(16 * lane_index())
        target = int32(stage.operands() + strip * config.k_blocks * record_bytes + first)
        each(copy_piece, offsets, target, source + skipped + first, int32(size - first))

    @device_function
    def copy(sources: Words, stage: Stage, byte: int, tile: Tile, operands: StridedOperands) -> None:
        slabs = smaller(quotient(tile.k_end - byte + slab_k_bytes - 1, slab_k_bytes), config.k_blocks)
        skipped = int32(quotient(byte, slab_k_bytes) * record_bytes)
        each(copy_strip, numbers, sources, skipped, int32(slabs * record_bytes), stage)

    return _Copier(StridedOperands, locate, copy)
