"""The scales that the token warps bring: the tokens' own, or those of weights that are decoded."""

from typing import Any

from ptx.gemm.arguments import Tokens, Weights
from ptx.gemm.config import WORD_SCALES, GemmConfig
from ptx.gemm.decoders.table import decoder_for
from ptx.gemm.layout import place_in_atom
from ptx.gemm.loaders.hooks import ScaleLoader
from ptx.gemm.loaders.tokens import token_at
from ptx.gemm.pipeline import Stage
from ptx.gemm.scheduler import Tile
from ptx.instructions.arithmetic import larger, smaller
from ptx.instructions.memory import copy_4_bytes, copy_part_of_4_bytes, store_shared_int
from ptx.instructions.operand_types import SWIZZLE_BITS, SWIZZLE_BYTES
from ptx.language import Words, device_function, each, int32, select


def scale_loader(config: GemmConfig) -> ScaleLoader | None:
    if config.spec.promoted:
        return _float_scales(config)
    if config.spec.block_scaled:
        return _scale_words(config)
    return _decoded_weights_scales(config) if config.spec.decoded else None


def _log2(power: int) -> int:
    return power.bit_length() - 1


@device_function
def _as_found(found: Any, byte: int, tile: Tile, weights: Weights, thread: int) -> Any:
    return found


def _float_scales(config: GemmConfig) -> ScaleLoader:
    """A stage has them as [k-block][token]."""
    tile_rows = config.shape.rows
    row_bits = _log2(tile_rows)
    several_k_blocks = config.k_blocks > 1
    threads = config.warps.token_threads
    count = config.k_blocks * tile_rows
    offsets = tuple(range(0, count, threads))

    @device_function
    def find_one(offset: int, thread: int, tile: Tile, tokens: Tokens) -> int:
        scales = tokens.scales
        block = (thread + offset) >> row_bits if several_k_blocks else 0
        token = token_at((thread + offset) & (tile_rows - 1), tile, tokens)
        return scales.address + token * scales.row_stride + block * scales.block_stride

    @device_function
    def find(tile: Tile, tokens: Tokens, thread: int) -> Words:
        return each(find_one, offsets, thread, tile, tokens)

    @device_function
    def put_one(offset: int, source: int, skipped: int, thread: int, bytes_left: int, stage: Stage, tile: Tile) -> None:
        entry = int32(thread + offset)
        if count >= threads or entry < count:
            past_end = several_k_blocks and bytes_left <= (entry >> row_bits) * SWIZZLE_BYTES
            missing = past_end | (entry & (tile_rows - 1) >= tile.rows)
            copy_4_bytes(stage.metadata() + config.shared.token_scales + 4 * entry, source + skipped, missing)

    @device_function
    def put(fetched: Words, stage: Stage, byte: int, tile: Tile, tokens: Tokens, thread: int) -> None:
        skipped = (byte >> SWIZZLE_BITS) * tokens.scales.block_stride
        each(put_one, offsets, fetched, skipped, thread, int32(tile.k_end - byte), stage, tile)

    return ScaleLoader(find, _as_found, put)


def _scale_words(config: GemmConfig) -> ScaleLoader:
    """A token's byte scales are gathered with it, a word at a time. Those past the end of K or of the tile are zero."""
    tile_rows = config.shape.rows
    row_bits = _log2(tile_rows)
    atom_rows = config.atom_rows
    words = config.scale_words
    word_offsets = tuple(range(0, words, config.warps.token_threads // tile_rows))
    byte_bits = _log2(SWIZZLE_BYTES // (WORD_SCALES * words))  # Of a token's codes, for each scale.

    @device_function
    def find(tile: Tile, tokens: Tokens, thread: int) -> int:
        return tokens.scales.address + token_at(thread & (tile_rows - 1), tile, tokens) * tokens.scales.row_stride

    @device_function
    def put_word(offset: int, thread: int, target: int, source: int, scales_left: int) -> None:
        word = int32((thread >> row_bits) + offset)
        if word < words:
            size = smaller(larger(scales_left - WORD_SCALES * word, 0), WORD_SCALES)
            copy_part_of_4_bytes(target + 4 * atom_rows * word, source + WORD_SCALES * word, size)

    @device_function
    def put(fetched: int, stage: Stage, byte: int, tile: Tile, tokens: Tokens, thread: int) -> None:
        row = int32(thread & (tile_rows - 1))
        place = row // atom_rows * config.atom_bytes + 4 * place_in_atom(row & (atom_rows - 1), atom_rows)
        scales_left = select(row < tile.rows, int32((tile.k_end - byte) >> byte_bits), 0)
        target = int32(stage.metadata() + config.shared.token_scales + place)
        each(put_word, word_offsets, thread, target, fetched + (byte >> byte_bits), scales_left)

    return ScaleLoader(find, _as_found, put)


def _decoded_weights_scales(config: GemmConfig) -> ScaleLoader:
    """Their rows are seldom aligned, so they are read one by one.

    A stage has them as bf16 pairs, in the order [four neighbours along K][row][4].
    """
    columns = config.shape.columns
    across = config.shape.depth // config.spec.block
    across_bits = _log2(across)
    block_bits = _log2(config.spec.block)
    offsets = tuple(range(0, columns, config.warps.token_threads // across))
    decoder = decoder_for(config.spec)
    load_scale = decoder.load_scale
    widen_scale = decoder.widen_scale

    @device_function
    def find(tile: Tile, tokens: Tokens, thread: int) -> int:
        return 0

    @device_function
    def fetch_row(offset: int, row: int, address: int, stride: int, weights: Weights, live: bool) -> int:
        row = smaller(row + offset, weights.columns - 1) >> weights.scale_row_bits
        return load_scale(0, address + row * stride, live)

    @device_function
    def fetch(found: int, byte: int, tile: Tile, weights: Weights, thread: int) -> Words:
        scales = select(tile.column_tile & weights.gated, weights.second.scales, weights.first.scales)
        depth = int32((byte >> 1) + ((thread & across - 1) << block_bits))
        address = scales.address + tile.expert * scales.expert_stride
        address += (depth >> weights.scale_depth_bits) * scales.block_stride
        row = int32((tile.column_tile >> weights.gated) * columns + (thread >> across_bits))
        return each(fetch_row, offsets, row, address, scales.row_stride, weights, 2 * depth < tile.k_end)

    @device_function
    def put_row(offset: int, code: int, address: int) -> None:
        store_shared_int(address + 16 * offset, widen_scale(code))

    @device_function
    def put(fetched: Words, stage: Stage, byte: int, tile: Tile, tokens: Tokens, thread: int) -> None:
        place = 16 * (((thread & across - 1) >> 2) * columns + (thread >> across_bits)) + 4 * (thread & 3)
        each(put_row, offsets, fetched, int32(stage.metadata() + config.shared.weight_scales + place))

    return ScaleLoader(find, fetch, put, stores=True)
