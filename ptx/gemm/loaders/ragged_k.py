"""Both operands of a GEMM whose groups cut K. The token warps copy them, and gather one of the two along K."""

from ptx.gemm.arguments import RaggedOperands
from ptx.gemm.config import GemmConfig
from ptx.gemm.loaders.cp_async import announce
from ptx.gemm.loaders.hooks import LoadTokens, WeightLoader, prefetch_nothing
from ptx.gemm.loaders.squares import line_copier
from ptx.gemm.loaders.tokens import LANES_TO_A_ROW
from ptx.gemm.pipeline import Stage
from ptx.gemm.scheduler import Tile
from ptx.instructions import mbarrier
from ptx.instructions.memory import element_address, load_int_if
from ptx.language import device_function, each, int32, select


def weight_loader(config: GemmConfig) -> WeightLoader:
    """The weight warp only announces the tile."""

    @device_function
    def load(stage: Stage, tile: Tile, operands: RaggedOperands) -> Stage:
        for _ in range(tile.k_start, tile.k_end, config.stage_k_bytes):
            stage.wait_empty()
            announce(stage, tile)
            stage = stage.next()
        return stage

    return WeightLoader(RaggedOperands, 1, prefetch_nothing, load, announce)


def token_loader(config: GemmConfig) -> LoadTokens:
    shape = config.shape
    line_offsets = tuple(range(0, shape.depth, config.warps.token_threads // LANES_TO_A_ROW))
    copy_left = line_copier(shape.rows)
    copy_right = line_copier(shape.columns)

    @device_function
    def source_of(offset: int, first: int, end: int, sources: int) -> int:
        k = int32(first + offset)
        return load_int_if(k, sources + 4 * k, (sources != 0) & (k >= 0) & (k < end))

    @device_function
    def copy_line(offset: int, source: int, line: int, first: int, stage: Stage, tile: Tile, x: RaggedOperands) -> None:
        k = int32(first + offset)
        live = (k >= 0) & (2 * k < tile.k_end)
        left = element_address(x.tokens.address, select(x.gathers_weights, k, source), x.tokens.stride)
        right = element_address(x.address, select(x.gathers_weights, source, k), x.stride)
        line = int32(line + offset)
        rows = select(live, int32(tile.first_row + tile.rows), 0)
        copy_left(int32(stage.operands() + config.shared.weight_bytes), line, left, tile.first_row, rows)
        columns = select(live, x.weights.columns, 0)
        copy_right(stage.operands(), line, right, int32(tile.column_tile * shape.columns), columns)

    @device_function
    def load(stage: Stage, tile: Tile, operands: RaggedOperands, thread: int) -> Stage:
        line = int32(thread // LANES_TO_A_ROW)
        byte = tile.k_start
        while byte < tile.k_end:
            first = int32((byte >> 1) + line)
            # These loads are under way while the stage is awaited.
            sources = each(source_of, line_offsets, first, int32(tile.k_end >> 1), operands.tokens.sources)
            stage.wait_empty()
            each(copy_line, line_offsets, sources, line, first, stage, tile, operands)
            mbarrier.arrive_after_copies(stage.landed())
            stage = stage.next()
            byte = int32(byte + config.stage_k_bytes)
        return stage

    return load
