"""Both operands of a GEMM whose groups cut K. The token warps copy them, and gather one of the two along K.

Under the TMA loader, the weight warp sends for an operand that lies in order. It leaves a group's last, short stage to
the token warps, as TMA would bring the next group's rows along.
"""

from collections.abc import Callable
from typing import Any

from ptx.gemm import pairs
from ptx.gemm.arguments import MappedRagged, RaggedOperands
from ptx.gemm.config import GemmConfig
from ptx.gemm.loaders.cp_async import announce
from ptx.gemm.loaders.hooks import LoadTokens, WeightLoader, prefetch_nothing
from ptx.gemm.loaders.squares import in_order, line_copier, lines_from
from ptx.gemm.loaders.tma import shared_box_loader
from ptx.gemm.loaders.tokens import LANES_TO_A_ROW
from ptx.gemm.pipeline import Stage
from ptx.gemm.scheduler import Tile
from ptx.instructions import mbarrier, tma
from ptx.instructions.memory import load_int_if
from ptx.instructions.operand_types import SWIZZLE_BYTES
from ptx.instructions.threads import elect_one, sync_warp
from ptx.instructions.wgmma import SQUARE_BYTES, SQUARE_SIDE
from ptx.language import Words, device_function, each, int32, int64, select


@device_function
def _sides_by_tma(byte: int, tile: Tile, operands: MappedRagged) -> tuple[bool, bool]:
    is_whole = byte + SWIZZLE_BYTES <= tile.k_end
    return is_whole & (operands.left_is_mapped != 0), is_whole & (operands.right_is_mapped != 0)


@device_function
def _neither_side(byte: int, tile: Tile, operands: RaggedOperands) -> tuple[bool, bool]:
    return False, False


def weight_loader(config: GemmConfig) -> WeightLoader:
    wait_until_empty = pairs.empty_waiter(config)
    is_mapped = config.loader == "tma"
    start_stage = _square_sender(config) if is_mapped else _only_announce

    @device_function
    def load(stage: Stage, tile: Tile, operands: Any) -> Stage:
        for byte in range(tile.k_start, tile.k_end, config.stage_k_bytes):
            wait_until_empty(stage)
            start_stage(stage, int32(byte), tile, operands)
            stage = stage.next()
        return stage

    return WeightLoader(MappedRagged if is_mapped else RaggedOperands, 1, prefetch_nothing, load, announce)


@device_function
def _only_announce(stage: Stage, byte: int, tile: Tile, operands: RaggedOperands) -> None:
    announce(stage, tile)


def _square_sender(config: GemmConfig) -> Callable[[Stage, int, Tile, MappedRagged], None]:
    shared = config.shared
    left_squares = tuple(range(config.shape.rows // SQUARE_SIDE))
    right_squares = tuple(range(config.shape.columns // SQUARE_SIDE))
    load_box = shared_box_loader(config, 2)

    @device_function
    def send_for(index: int, start: int, tensor_map: int, column: int, k: int, is_shared: bool, stage: Stage) -> None:
        place = int32(2 * column + index * SWIZZLE_BYTES), k
        target = stage.operands() + start + index * SQUARE_BYTES
        load_box(index, is_shared, target, tensor_map, place, stage.landed(), tma.read_again())

    @device_function
    def send(stage: Stage, byte: int, tile: Tile, operands: MappedRagged) -> None:
        left, right = _sides_by_tma(byte, tile, operands)
        k = int32(byte >> 1)
        if elect_one():
            stage.announce(tile)
            mbarrier.arrive_expecting_bytes(stage.landed(), left * shared.token_bytes + right * shared.weight_bytes)
            if right:
                column = int32(tile.column_tile * config.shape.columns)
                each(send_for, right_squares, 0, operands.right_map, column, k, tile.shares_weights, stage)
            if left:
                each(send_for, left_squares, shared.weight_bytes, operands.left_map, tile.first_row, k, False, stage)
        sync_warp()

    return send


def token_loader(config: GemmConfig) -> LoadTokens:
    shape = config.shape
    line_offsets = tuple(range(0, shape.depth, config.warps.token_threads // LANES_TO_A_ROW))
    copy_left, copy_right = (line_copier(width, line_offsets) for width in (shape.rows, shape.columns))
    sides_by_tma = _sides_by_tma if config.loader == "tma" else _neither_side

    @device_function
    def source_of(offset: int, first: int, address: int, lines_left: int) -> int:
        return load_int_if(int32(first + offset), address + 4 * offset, offset < lines_left)

    @device_function
    def sources_from(first: int, end: int, sources: int) -> Words:
        lines_left = select((sources != 0) & (first >= 0), int32(end - first), 0)
        return each(source_of, line_offsets, first, sources + 4 * int64(first), lines_left)

    @device_function
    def load(stage: Stage, tile: Tile, operands: Any, thread: int) -> Stage:
        tokens = operands.tokens
        line = int32(thread // LANES_TO_A_ROW)
        left = lines_from(tokens.address, tokens.stride, tile.first_row, tile.first_row + tile.rows)
        column = tile.column_tile * shape.columns
        right = lines_from(operands.address, operands.stride, column, operands.weights.columns)
        byte = tile.k_start
        end = int32(tile.k_end >> 1)
        sources = sources_from(int32((byte >> 1) + line), end, tokens.sources)
        while byte < tile.k_end:
            first = int32((byte >> 1) + line)
            lines_left = select(first >= 0, int32(end - first), 0)
            left_by_tma, right_by_tma = sides_by_tma(byte, tile, operands)
            left_tile = int32(stage.operands() + config.shared.weight_bytes)
            stage.wait_empty()
            if operands.gathers_weights:  # A branch is faster than a choice for each line.
                if not right_by_tma:
                    copy_right(stage.operands(), line, right, sources, lines_left)
                if not left_by_tma:
                    copy_left(left_tile, line, left, each(in_order, line_offsets, first), lines_left)
            else:
                if not left_by_tma:
                    copy_left(left_tile, line, left, sources, lines_left)
                if not right_by_tma:
                    copy_right(stage.operands(), line, right, each(in_order, line_offsets, first), lines_left)
            mbarrier.arrive_after_copies(stage.landed())
            # These loads are under way while the next stage is awaited.
            sources = sources_from(int32(first + shape.depth), end, tokens.sources)
            stage = stage.next()
            byte = int32(byte + config.stage_k_bytes)
        return stage

    return load
