"""What fills a stage on Blackwell: the common loaders, and block scales in their strips."""

from typing import Any

from ptx.blackwell.product import WORD_SCALES
from ptx.blackwell.tiling import BlackwellTiling
from ptx.gemm.arguments import Tokens, Weights
from ptx.gemm.layout import place_in_strip
from ptx.gemm.pipeline import Stage
from ptx.gemm.producers import Copier, float_scale_copier, token_at, token_loader, weight_loader
from ptx.gemm.scheduler import Tile
from ptx.gemm.tiling import SLICE_BYTES
from ptx.instructions import tma
from ptx.instructions.arithmetic import larger, smaller
from ptx.instructions.memory import copy_part_of_4_bytes
from ptx.instructions.threads import WARP
from ptx.language import Operation, device_function, each, int32, select


def loaders(tiling: BlackwellTiling) -> tuple[Operation, Operation]:
    """Of weights and of tokens."""
    if tiling.product.block_scaled:
        return weight_loader(tiling, False, _strip_copier(tiling)), token_loader(tiling, _word_copier(tiling))
    promoted = tiling.product.promoted
    return weight_loader(tiling, promoted), token_loader(tiling, float_scale_copier(tiling) if promoted else None)


def _strip_copier(tiling: BlackwellTiling) -> Copier:
    """The weights' scales lie in global memory as a stage wants them, so each strip takes one copy."""
    strips, strip_bytes, start = tuple(range(tiling.weight_strips)), tiling.strip_bytes, tiling.weight_scales_offset
    panels, in_a_panel, strip_rows = tiling.panels, tiling.weight_strips // tiling.panels, tiling.strip_rows
    load_bytes = tma.byte_loader(tiling.arch)

    @device_function
    def find_strip(strip: int, tile: Tile, weights: Weights) -> int:
        panel = tile.column_tile * panels + strip // in_a_panel
        scales = select(panel & weights.gated, weights.second.scales, weights.first.scales)
        number = int32((panel >> weights.gated) * in_a_panel + strip % in_a_panel)
        number = select(number * strip_rows < weights.columns, number, 0)  # Nobody stores the sums past the end.
        return scales.address + tile.expert * scales.expert_stride + number * scales.row_stride

    @device_function
    def find(tile: Tile, weights: Weights) -> Any:
        return each(find_strip, strips, tile, weights)

    @device_function
    def copy_strip(strip: int, source: int, skipped: int, stage: Stage) -> None:
        load_bytes(stage.side() + start + strip * strip_bytes, source + skipped, strip_bytes, stage.landed())

    @device_function
    def copy(sources: Any, stage: Stage, byte: int) -> None:
        each(copy_strip, strips, sources, int32(byte * (strip_bytes // SLICE_BYTES)), stage)

    return Copier(find, copy, len(strips) * strip_bytes)


def _word_copier(tiling: BlackwellTiling) -> Copier:
    """A token's scales are gathered with it, a word at a time. Those past the end of K or of the tile are zero."""
    tile_rows, row_bits, strip_rows = tiling.rows, tiling.rows.bit_length() - 1, tiling.strip_rows
    words, strip_bytes, start = tiling.product.row_words, tiling.strip_bytes, tiling.block_scales_offset
    word_offsets = tuple(range(0, words, tiling.token_warps * WARP // tile_rows))
    byte_bits = (SLICE_BYTES // (WORD_SCALES * words)).bit_length() - 1  # Of a token's codes, for each scale.

    @device_function
    def find(tile: Tile, tokens: Tokens, thread: int) -> int:
        return tokens.scales.address + token_at(thread & (tile_rows - 1), tile, tokens) * tokens.scales.row_stride

    @device_function
    def copy_word(offset: int, thread: int, target: int, source: int, scales_left: int) -> None:
        word = int32((thread >> row_bits) + offset)
        if word < words:
            size = smaller(larger(scales_left - WORD_SCALES * word, 0), WORD_SCALES)
            copy_part_of_4_bytes(target + 4 * strip_rows * word, source + WORD_SCALES * word, size)

    @device_function
    def copy(source: int, stage: Stage, byte: int, end: int, tile: Tile, tokens: Tokens, thread: int) -> None:
        row = int32(thread & (tile_rows - 1))
        place = row // strip_rows * strip_bytes + 4 * place_in_strip(row & (strip_rows - 1), strip_rows)
        scales_left = select(row < tile.rows, int32((end - byte) >> byte_bits), 0)
        each(
            copy_word,
            word_offsets,
            thread,
            int32(stage.side() + start + place),
            source + (byte >> byte_bits),
            scales_left,
        )

    return Copier(find, copy)
