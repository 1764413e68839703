"""The tokens' scales, which the token warps bring along."""

from ptx.gemm.arguments import Tokens
from ptx.gemm.config import WORD_SCALES, GemmConfig
from ptx.gemm.layout import place_in_atom
from ptx.gemm.loaders.hooks import ScaleLoader
from ptx.gemm.loaders.tokens import token_at
from ptx.gemm.pipeline import Stage
from ptx.gemm.scheduler import Tile
from ptx.instructions.arithmetic import larger, quotient, smaller
from ptx.instructions.memory import copy_4_bytes, copy_part_of_4_bytes
from ptx.instructions.operand_types import SWIZZLE_BITS, SWIZZLE_BYTES
from ptx.language import Words, device_function, each, int32, select


def scale_loader(config: GemmConfig) -> ScaleLoader | None:
    if config.spec.token_block_scales:
        return _float_scales(config)
    return _scale_words(config) if config.spec.block_scaled else None


def _log2(power: int) -> int:
    return power.bit_length() - 1


def _float_scales(config: GemmConfig) -> ScaleLoader:
    """A stage has them as [k-block][token]."""
    tile_rows = config.shape.rows
    several_k_blocks = config.k_blocks > 1
    threads = config.warps.token_threads
    count = config.k_blocks * tile_rows
    offsets = tuple(range(0, count, threads))

    @device_function
    def find_one(offset: int, thread: int, tile: Tile, tokens: Tokens) -> int:
        scales = tokens.scales
        block = quotient(thread + offset, tile_rows) if several_k_blocks else 0
        token = token_at(thread + offset - block * tile_rows, tile, tokens)
        return scales.address + token * scales.row_stride + block * scales.block_stride

    @device_function
    def find(tile: Tile, tokens: Tokens, thread: int) -> Words:
        return each(find_one, offsets, thread, tile, tokens)

    @device_function
    def put_one(offset: int, source: int, skipped: int, thread: int, bytes_left: int, stage: Stage, tile: Tile) -> None:
        entry = int32(thread + offset)
        if count % threads == 0 or entry < count:
            block = quotient(entry, tile_rows) if several_k_blocks else 0
            past_end = several_k_blocks and bytes_left <= block * SWIZZLE_BYTES
            missing = past_end | (entry - block * tile_rows >= tile.rows)
            copy_4_bytes(stage.metadata() + config.shared.token_scales + 4 * entry, source + skipped, missing)

    @device_function
    def put(found: Words, stage: Stage, byte: int, tile: Tile, tokens: Tokens, thread: int) -> None:
        skipped = (byte >> SWIZZLE_BITS) * tokens.scales.block_stride
        each(put_one, offsets, found, skipped, thread, int32(tile.k_end - byte), stage, tile)

    return ScaleLoader(find, put)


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
    def put(found: int, stage: Stage, byte: int, tile: Tile, tokens: Tokens, thread: int) -> None:
        row = int32(thread & (tile_rows - 1))
        place = row // atom_rows * config.atom_bytes + 4 * place_in_atom(row & (atom_rows - 1), atom_rows)
        scales_left = select(row < tile.rows, int32((tile.k_end - byte) >> byte_bits), 0)
        target = int32(stage.metadata() + config.shared.token_scales + place)
        each(put_word, word_offsets, thread, target, found + (byte >> byte_bits), scales_left)

    return ScaleLoader(find, put)
