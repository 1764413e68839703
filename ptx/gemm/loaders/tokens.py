"""K-major tokens, which the token warps gather by `cp.async`, eight lanes to a row."""

from collections.abc import Callable
from typing import NamedTuple

from ptx.gemm.arguments import Mapped, Operands, Tokens
from ptx.gemm.config import GemmConfig
from ptx.gemm.layout import swizzled
from ptx.gemm.loaders.hooks import LoadTokens, ScaleLoader
from ptx.gemm.pipeline import Stage
from ptx.gemm.scheduler import Tile
from ptx.instructions import mbarrier
from ptx.instructions.arithmetic import quotient, smaller
from ptx.instructions.memory import copy_16_bytes, element_address, load_float, load_int_if
from ptx.instructions.operand_types import SWIZZLE_BYTES
from ptx.language import Words, device_function, each, int32, nothing, select

LANES_TO_A_ROW = SWIZZLE_BYTES // 16


class _Chunk(NamedTuple):
    tokens: Words  # One for each of a thread's rows.


@device_function
def token_at(row: int, tile: Tile, tokens: Tokens) -> int:
    """A row past the tile's end counts as its last."""
    row = smaller(row, tile.rows - 1)
    unlisted = quotient(tile.first_row, tokens.repeats) + row
    return load_int_if(unlisted, tokens.sources + 4 * (tile.first_row + row), tokens.sources != 0)


@device_function
def global_scale_of(row: int, tile: Tile, tokens: Tokens) -> float:
    return load_float(tokens.global_scales + token_at(row, tile, tokens) * tokens.global_stride)


@device_function
def _is_one_box(tile: Tile, operands: Mapped, tile_rows: int) -> bool:
    return (operands.tokens_are_mapped != 0) & (tile.rows == tile_rows)


@device_function
def _never(tile: Tile, operands: Operands, tile_rows: int) -> bool:
    return False


def box_test(config: GemmConfig) -> Callable[..., bool]:
    """Tells whether a tile's tokens are one box of a tensor map. The weight warp then sends for them."""
    return _is_one_box if config.maps_tokens and config.spec.ragged == "M" else _never


def token_loader(config: GemmConfig, scales: ScaleLoader | None) -> LoadTokens:
    tile_rows = config.shape.rows
    k_blocks = tuple(range(config.stage_k_bytes // SWIZZLE_BYTES))
    chunks = tuple(range(0, tile_rows, config.chunk_rows))
    row_offsets = tuple(range(0, config.chunk_rows, config.warps.token_threads // LANES_TO_A_ROW))
    comes_by_tma = box_test(config)
    scaled = scales is not None
    find_scales, put_scales = scales or ScaleLoader(nothing, nothing)

    @device_function
    def token_of(offset: int, row: int, tile: Tile, tokens: Tokens) -> int:
        return token_at(row + offset, tile, tokens)

    @device_function
    def find_chunk(first: int, row: int, tile: Tile, tokens: Tokens) -> _Chunk:
        return _Chunk(each(token_of, row_offsets, int32(first + row), tile, tokens))

    @device_function
    def copy_row(offset: int, token: int, target: int, source: int, stride: int, rows_left: int) -> None:
        copy_16_bytes(target + offset * SWIZZLE_BYTES, element_address(source, token, stride), offset >= rows_left)

    @device_function
    def copy_k_block(index: int, chunk: _Chunk, target: int, byte: int, end: int, rows_left: int, x: Tokens) -> None:
        target = int32(target + index * tile_rows * SWIZZLE_BYTES)
        byte = int32(byte + index * SWIZZLE_BYTES)
        rows_left = select(byte < end, rows_left, 0)
        each(copy_row, row_offsets, chunk.tokens, target, x.address + byte, x.stride, rows_left)

    @device_function
    def copy_chunk(first: int, chunk: _Chunk, thread: int, byte: int, stage: Stage, tile: Tile, tokens: Tokens) -> None:
        if first == 0 or first < tile.rows:
            row = int32(thread >> 3)
            within = int32((thread & 7) * 16)
            start = stage.operands() + config.shared.weight_bytes + first * SWIZZLE_BYTES
            target = int32(start + swizzled(row, within))
            rows_left = int32(tile.rows - first - row)
            each(copy_k_block, k_blocks, chunk, target, int32(byte + within), tile.k_end, rows_left, tokens)

    @device_function
    def load(stage: Stage, tile: Tile, operands: Operands, thread: int) -> Stage:
        tokens = operands.tokens
        found_chunks = each(find_chunk, chunks, int32(thread >> 3), tile, tokens)
        if scaled:
            found_scales = find_scales(tile, tokens, thread)
        byte = tile.k_start
        while byte < tile.k_end:
            stage.wait_empty()
            if not comes_by_tma(tile, operands, tile_rows):
                each(copy_chunk, chunks, found_chunks, thread, byte, stage, tile, tokens)
            if scaled:
                put_scales(found_scales, stage, byte, tile, tokens, thread)
            mbarrier.arrive_after_copies(stage.landed())
            stage = stage.next()
            byte = int32(byte + config.stage_k_bytes)
        return stage

    return load
