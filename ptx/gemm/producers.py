"""What fills a stage: one thread sends for the weights by TMA, and a few warps gather the tokens by `cp.async`.

Where a tile's tokens are one box of a tensor map, that thread sends for them too.
"""

from typing import Any, NamedTuple

from ptx.gemm.arguments import Tokens, Weights
from ptx.gemm.layout import swizzled
from ptx.gemm.pipeline import Stage
from ptx.gemm.scheduler import Tile
from ptx.gemm.tiling import SLICE_BYTES, TOKEN_SCALES, WEIGHT_SCALES, Tiling
from ptx.instructions import mbarrier, tma
from ptx.instructions.arithmetic import quotient, smaller
from ptx.instructions.memory import copy_4_bytes, copy_16_bytes, element_address, load_float, load_int_if
from ptx.instructions.threads import WARP, elect_one, sync_warp, wait_for_previous_kernel
from ptx.language import Operation, Whole, device_function, each, int32, nothing, select


class Copier(NamedTuple):
    """Brings scales along: `find` runs once for a tile, and `copy` gets its result for each stage."""

    find: Operation
    copy: Operation
    bulk_bytes: int = 0  # That the stage's barrier must expect.


_NO_COPIER = Copier(nothing, nothing)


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
def _is_one_box(tile: Tile, tokens: Tokens, tile_rows: int) -> bool:
    return (tokens.mapped != 0) & (tile.rows == tile_rows)


def weight_loader(tiling: Tiling, scaled: bool, strips: Copier | None = None) -> Operation:
    """`stage = load(stage, tile, bytes of the tokens' K from, to, tokens, weights, maps)`, for one warp.

    `scaled` weights have float scales. `strips` is `find(tile, weights)` and `copy(found, stage, byte)`.
    """
    swapped, panel_columns, panels = tiling.swapped, tiling.panel_columns, tiling.panels
    permuted, has_strips, (find_strips, copy_strips, strip_bytes) = tiling.permuted, bool(strips), strips or _NO_COPIER
    expected_bytes = (tiling.weight_bytes >> tiling.padded) + strip_bytes  # Padding does not count.
    stage_depth, spread_bits = tiling.stage_depth, tiling.spread.bit_length() - 1
    boxes = tuple(range(tiling.panels * tiling.slices))
    load_box, load_token_box = tma.box_loader(5 if permuted else 3, tiling.arch), tma.box_loader(2, tiling.arch)
    maps_tokens, tile_rows, weight_bytes = tiling.maps_tokens, tiling.rows, tiling.weight_bytes

    @device_function
    def locate(box: int, tile: Tile, weights: Weights, first_map: int, second_map: int) -> Any:
        panel = tile.column_tile * panels + (0 if swapped else box)
        second = panel & weights.gated
        column = int32((panel >> weights.gated) * panel_columns)
        scales = select(second, weights.second.scales, weights.first.scales)
        scale_row = scales.address + tile.expert * scales.expert_stride + (column >> 7) * scales.row_stride
        outside = column >= weights.columns
        return select(second, second_map, first_map), column, scale_row, int32(scales.block_stride), outside

    @device_function
    def send_for(box: int, place: Any, stage: Stage, expert: int, byte: int, end: int, policy: int) -> None:
        tensor_map, column, scale_row, block_stride, outside = place
        byte = int32((byte >> spread_bits) + (box * SLICE_BYTES if swapped else 0))
        target, barrier = stage.operands() + box * panel_columns * SLICE_BYTES, stage.landed()
        if permuted:
            load_box(target, tensor_map, (byte, 0, 0, 0, expert + (column >> 5)), barrier, policy)
        else:
            load_box(target, tensor_map, (byte, column, expert), barrier, policy)
        if scaled:
            source = scale_row + (byte >> 7) * block_stride
            copy_4_bytes(stage.side() + WEIGHT_SCALES + 4 * box, source, outside | (byte >= end))

    @device_function
    def load(
        stage: Stage, tile: Tile, byte: int, end: int, tokens: Tokens, weights: Weights, first_map: int, second_map: int
    ) -> Stage:
        boxed = maps_tokens and _is_one_box(tile, tokens, tile_rows)
        if boxed:
            wait_for_previous_kernel()
        places = each(locate, boxes, tile, weights, first_map, second_map)
        if has_strips:
            found = find_strips(tile, weights)
        expert = int32(tile.expert * weights.expert_pitch)
        policy = select(tile.alone, tma.read_once(), tma.read_again())
        while byte < end:
            stage.wait_empty()
            if elect_one():
                stage.announce(tile)
                mbarrier.arrive_expecting_bytes(stage.landed(), expected_bytes + boxed * tile_rows * SLICE_BYTES)
                each(send_for, boxes, places, stage, expert, byte, end, policy)
                if boxed:
                    target = int32(stage.operands() + weight_bytes)
                    load_token_box(target, tokens.map, (byte, tile.first_row), stage.landed(), tma.read_again())
                if has_strips:
                    copy_strips(found, stage, byte)
                mbarrier.arrive_after_copies(stage.landed())
            sync_warp()
            stage, byte = stage.next(), int32(byte + stage_depth)
        return stage

    return load


def float_scale_copier(tiling: Tiling) -> Copier:
    """For `token_loader`. A stage has the tokens' scales as [slice][row]."""
    tile_rows, row_bits, several_slices = tiling.rows, tiling.rows.bit_length() - 1, tiling.slices > 1
    threads, scale_count = tiling.token_warps * WARP, tiling.slices * tile_rows
    offsets = tuple(range(0, scale_count, threads))

    @device_function
    def find_scale(offset: int, thread: int, tile: Tile, tokens: Tokens) -> int:
        scales, block = tokens.scales, (thread + offset) >> row_bits if several_slices else 0
        token = token_at((thread + offset) & (tile_rows - 1), tile, tokens)
        return scales.address + token * scales.row_stride + block * scales.block_stride

    @device_function
    def find(tile: Tile, tokens: Tokens, thread: int) -> Any:
        return each(find_scale, offsets, thread, tile, tokens)

    @device_function
    def copy_scale(
        offset: int, source: int, skipped: int, thread: int, bytes_left: int, stage: Stage, tile: Tile
    ) -> None:
        entry = int32(thread + offset)
        if scale_count >= threads or entry < scale_count:
            past_end = several_slices and bytes_left <= (entry >> row_bits) * SLICE_BYTES
            missing = past_end | (entry & (tile_rows - 1) >= tile.rows)
            copy_4_bytes(stage.side() + TOKEN_SCALES + 4 * entry, source + skipped, missing)

    @device_function
    def copy(sources: Any, stage: Stage, byte: int, end: int, tile: Tile, tokens: Tokens, thread: int) -> None:
        skipped = (byte >> 7) * tokens.scales.block_stride
        each(copy_scale, offsets, sources, skipped, thread, int32(end - byte), stage, tile)

    return Copier(find, copy)


def token_loader(
    tiling: Tiling, scales: Copier | None, weight_scales: tuple[Operation, Operation] | None = None
) -> Operation:
    """`stage = load(stage, tile, bytes of K from, to, tokens, weights, thread)`. What a tile lacks is zeros.

    `scales` is `find(tile, tokens, thread)` and `copy(found, stage, byte, end, tile, tokens, thread)`.
    `weight_scales` is `fetch(tile, byte, end, weights, thread)` and `store(fetched, stage, thread)`.
    """
    tile_rows, weight_bytes, stage_depth = tiling.rows, tiling.weight_bytes, tiling.stage_depth
    slices, shares = tuple(range(stage_depth // SLICE_BYTES)), tuple(range(0, tile_rows, tiling.share_rows))
    row_offsets = tuple(range(0, tiling.share_rows, tiling.token_warps * WARP * 16 // SLICE_BYTES))
    maps_tokens = tiling.maps_tokens
    scaled, (find_scales, copy_scales, _) = bool(scales), scales or _NO_COPIER
    decodes, (fetch_block_scales, store_block_scales) = bool(weight_scales), weight_scales or (nothing, nothing)

    @device_function
    def token_of(offset: int, row: int, tile: Tile, tokens: Tokens) -> int:
        return token_at((row + offset) & (tile_rows - 1), tile, tokens)

    @device_function
    def tokens_of_share(share: int, row: int, tile: Tile, tokens: Tokens) -> Any:
        return each(token_of, row_offsets, int32(share + row), tile, tokens)

    @device_function
    def copy_row(offset: int, token: int, target: int, source: int, stride: int, rows_left: int) -> None:
        copy_16_bytes(target + offset * SLICE_BYTES, element_address(source, token, stride), offset >= rows_left)

    @device_function
    def copy_slice(index: int, rows: Whole, target: int, byte: int, end: int, rows_left: int, tokens: Tokens) -> None:
        target, byte = int32(target + index * tile_rows * SLICE_BYTES), int32(byte + index * SLICE_BYTES)
        rows_left = select(byte < end, rows_left, 0)
        each(copy_row, row_offsets, rows.items, target, tokens.address + byte, tokens.stride, rows_left)

    @device_function
    def copy_share(
        share: int, rows: Any, thread: int, byte: int, end: int, stage: Stage, tile: Tile, tokens: Tokens
    ) -> None:
        if share == 0 or share < tile.rows:
            row, within = int32(thread >> 3), int32((thread & 7) * 16)
            target = int32(stage.operands() + weight_bytes + share * SLICE_BYTES + swizzled(row, within))
            rows_left = int32(tile.rows - share - row)
            each(copy_slice, slices, Whole(rows), target, int32(byte + within), end, rows_left, tokens)

    @device_function
    def load(stage: Stage, tile: Tile, byte: int, end: int, tokens: Tokens, weights: Weights, thread: int) -> Stage:
        rows = each(tokens_of_share, shares, int32(thread >> 3), tile, tokens)
        if scaled:
            found = find_scales(tile, tokens, thread)
        while byte < end:
            if decodes:
                block_scales = fetch_block_scales(tile, byte, end, weights, thread)
            stage.wait_empty()
            if not (maps_tokens and _is_one_box(tile, tokens, tile_rows)):
                each(copy_share, shares, rows, thread, byte, end, stage, tile, tokens)
            if scaled:
                copy_scales(found, stage, byte, end, tile, tokens, thread)
            if decodes:
                store_block_scales(block_scales, stage, thread)
                mbarrier.hold_for_copies(stage.landed())
                mbarrier.arrive(stage.landed())
            else:
                mbarrier.arrive_after_copies(stage.landed())
            stage, byte = stage.next(), int32(byte + stage_depth)
        return stage

    return load
