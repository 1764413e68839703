"""Operands by `cp.async` alone: weights on a GPU that has no TMA, and MN-major operands, whose K may be gathered."""

from collections.abc import Callable
from typing import NamedTuple

from ptx.gemm.arguments import Operands, StridedOperands
from ptx.gemm.config import GemmConfig
from ptx.gemm.layout import swizzled, weight_row
from ptx.gemm.loaders.hooks import LoadTokens, WeightLoader
from ptx.gemm.loaders.tokens import LANES_TO_A_ROW
from ptx.gemm.pipeline import Stage
from ptx.gemm.scheduler import Tile
from ptx.instructions import mbarrier
from ptx.instructions.memory import copy_16_bytes, load_int_if
from ptx.instructions.operand_types import SWIZZLE_BYTES
from ptx.instructions.threads import WARP, lane_index, wait_for_previous_kernel
from ptx.instructions.wgmma import SQUARE_BYTES, SQUARE_SIDE
from ptx.language import device_function, each, int32, int64, select

_ARRIVALS = 1 + WARP  # The announcement, and each lane's copies.


class _Panel(NamedTuple):
    """Some of an operand's M or N."""

    address: int  # Of the operand.
    stride: int
    sources: int  # If not 0, the table that says where each place in K is.
    first: int
    limit: int


@device_function
def _announce(stage: Stage, tile: Tile) -> None:
    if lane_index() == 0:
        stage.announce(tile)
        mbarrier.arrive(stage.landed())


@device_function
def _announce_end(stage: Stage, tile: Tile) -> None:
    _announce(stage, tile)
    mbarrier.arrive(stage.landed())


@device_function
def _prefetch_nothing(operands: StridedOperands) -> None:
    pass


def weight_loader(config: GemmConfig) -> WeightLoader:
    panels = tuple(range(config.panels))
    panel_bytes = config.shared.weight_bytes // config.panels
    is_activation = config.spec.ragged == "K"
    copier = _k_major_copier if config.spec.weight_major == "K" else _mn_major_copier
    copy = copier(config, config.panel_columns, WARP)

    @device_function
    def locate(index: int, tile: Tile, operands: StridedOperands) -> _Panel:
        weights = operands.weights
        panel = tile.column_tile * config.panels + index
        codes = select(panel & weights.gated, operands.second, operands.first)
        first = int32((panel >> weights.gated) * config.panel_columns)
        return _Panel(codes.address + tile.expert * codes.expert_stride, codes.stride, int64(0), first, weights.columns)

    @device_function
    def copy_panel(index: int, panel: _Panel, stage: Stage, byte: int, end: int) -> None:
        copy(int32(stage.operands() + index * panel_bytes), panel, byte, end, lane_index())

    @device_function
    def load(stage: Stage, tile: Tile, operands: StridedOperands) -> Stage:
        if is_activation:
            wait_for_previous_kernel()
        located = each(locate, panels, tile, operands)
        byte = tile.k_start
        while byte < tile.k_end:
            stage.wait_empty()
            _announce(stage, tile)
            each(copy_panel, panels, located, stage, byte, tile.k_end)
            mbarrier.arrive_after_copies(stage.landed())
            stage = stage.next()
            byte = int32(byte + config.stage_k_bytes)
        return stage

    return WeightLoader(StridedOperands, _ARRIVALS, _prefetch_nothing, load, _announce_end)


def mn_major_token_loader(config: GemmConfig) -> LoadTokens:
    copy = _mn_major_copier(config, config.shape.rows, config.warps.token_threads)

    @device_function
    def load(stage: Stage, tile: Tile, operands: Operands, thread: int) -> Stage:
        tokens = operands.tokens
        rows = _Panel(tokens.address, tokens.stride, tokens.sources, tile.first_row, int32(tile.first_row + tile.rows))
        byte = tile.k_start
        while byte < tile.k_end:
            stage.wait_empty()
            copy(int32(stage.operands() + config.shared.weight_bytes), rows, byte, tile.k_end, thread)
            mbarrier.arrive_after_copies(stage.landed())
            stage = stage.next()
            byte = int32(byte + config.stage_k_bytes)
        return stage

    return load


_Copy = Callable[[int, _Panel, int, int, int], None]


def _k_major_copier(config: GemmConfig, width: int, threads: int) -> _Copy:
    permuted = config.permuted

    @device_function
    def copy(target: int, panel: _Panel, byte: int, end: int, thread: int) -> None:
        within = int32(thread % LANES_TO_A_ROW * 16)
        for line in range(thread // LANES_TO_A_ROW, config.k_blocks * width, threads // LANES_TO_A_ROW):
            row = panel.first + (weight_row(line % width) if permuted else line % width)
            start = byte + line // width * SWIZZLE_BYTES + within
            missing = (row >= panel.limit) | (start >= end)
            copy_16_bytes(target + swizzled(line, within), panel.address + row * panel.stride + start, missing)

    return copy


def _mn_major_copier(config: GemmConfig, width: int, threads: int) -> _Copy:
    """For 16-bit types. Each k-block of the stage is a series of squares, as `wgmma` takes them."""
    if width % SQUARE_SIDE:
        raise ValueError(f"an MN-major side of a tile is {width}; it must be a multiple of {SQUARE_SIDE}")

    @device_function
    def copy(target: int, panel: _Panel, byte: int, end: int, thread: int) -> None:
        within = int32(thread % LANES_TO_A_ROW * 16)
        for line in range(thread // LANES_TO_A_ROW, config.shape.depth, threads // LANES_TO_A_ROW):
            k = byte // 2 + line
            live = (k >= 0) & (2 * k < end)
            source = load_int_if(k, panel.sources + 4 * k, live & (panel.sources != 0))
            start = target + line // SQUARE_SIDE * width * SWIZZLE_BYTES + swizzled(line % SQUARE_SIDE, within)
            for square in range(width // SQUARE_SIDE):
                first = panel.first + square * SQUARE_SIDE + within // 2
                address = panel.address + source * panel.stride + 2 * first
                copy_16_bytes(start + square * SQUARE_BYTES, address, not live or first >= panel.limit)

    return copy
