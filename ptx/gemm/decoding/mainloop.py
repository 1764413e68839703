"""The mainloop for weights that the tensor cores cannot take as they are stored.

Each warp decodes 16 rows of a slab into registers, as an A operand, and multiplies them by the tile's tokens. While it
waits for the product, other warps decode.
"""

from collections.abc import Callable

from ptx.gemm.arguments import Weights
from ptx.gemm.config import GemmConfig
from ptx.gemm.decoders.packing import STRIP_ROWS
from ptx.gemm.decoders.reading import place_of_row, row_decoder
from ptx.gemm.decoding.products import Slab, is_left_running, slab_product
from ptx.gemm.decoding.sums import DecodedFragments
from ptx.gemm.fragments import a_fragments, next_fragment_first
from ptx.gemm.pipeline import Stage
from ptx.gemm.scheduler import Tile
from ptx.instructions import tma, wgmma
from ptx.instructions.memory import load_int, store_shared_int
from ptx.instructions.threads import thread_index
from ptx.language import (
    Floats,
    Whole,
    Words,
    device_function,
    each,
    float32,
    fold,
    in_groups_of,
    int32,
    repeated,
    shared_memory,
)

_STRIP_BITS = STRIP_ROWS.bit_length() - 1


_Sums = tuple[Floats, ...]  # For each fragment.


def table_copier(config: GemmConfig) -> Callable[[Weights], None]:
    """The whole block brings the decoder's table, if there is one. Two matrices of one launch have the same."""
    shared = config.shared
    has_table = config.decodes_in_registers and shared.tail_bytes > 0

    @device_function
    def copy(weights: Weights) -> None:
        if has_table:
            for place in range(4 * thread_index(), shared.tail_bytes, 4 * config.warps.threads):
                store_shared_int(shared_memory() + shared.tail + place, load_int(weights.first.scales.address + place))

    return copy


def decoding_mainloop(config: GemmConfig) -> Callable[[Stage, Tile, Words], tuple[Stage, DecodedFragments]]:
    shape = config.shape
    packing = config.spec.packing
    assert packing is not None
    record_bytes = packing.record_bytes
    promoted = config.spec.promoted
    slabs = tuple(range(config.k_blocks))
    slab_k_bytes = config.stage_k_bytes // len(slabs)
    decode = row_decoder(packing)
    wait = wgmma.wait(shape.rows)
    overlaps = is_left_running(config)
    name_tokens = int32 if shape.by_warp else wgmma.handle_of
    is_refilled_by_tma = shape.by_warp and config.loader == "tma"
    by_fragment = in_groups_of(2)
    values = shape.rows // 2
    zeros = repeated(shape.fragments, values)
    first_to_last = next_fragment_first(shape.fragments, values)

    @device_function
    def decode_row(row: int, slab: Slab) -> Words:
        record = int32(slab.records + (row >> _STRIP_BITS) * config.strip_bytes)
        return decode(record, place_of_row(row), slab.exists, int32(shared_memory() + config.shared.tail))

    @device_function
    def decode_fragment(rows: Words, slab: Slab) -> tuple[Words, ...]:
        return a_fragments(each(decode_row, rows, slab))

    product = slab_product(config, decode_fragment)

    @device_function
    def add_fragment(sums: _Sums, rows: Words, slab: Slab) -> _Sums:
        return first_to_last(sums, product(sums[0], rows, slab))

    @device_function
    def add_slab(sums: _Sums, index: int, rows: Whole, stage: Stage, tokens: int, bytes_left: int, tile: Tile) -> _Sums:
        slab = Slab(
            int32(stage.operands() + index * record_bytes),
            tokens,
            index * slab_k_bytes * shape.rows,
            int32(stage.metadata() + config.shared.token_scales + 4 * index * shape.rows),
            index == 0 or index * slab_k_bytes < bytes_left,
            tile.rows,
        )
        if slab.exists or not promoted:  # A chain adds zeros instead, as a branch would end its overlap.
            sums = fold(add_fragment, sums, by_fragment(rows.items), slab)
        return sums

    @device_function
    def mainloop(stage: Stage, tile: Tile, rows: Words) -> tuple[Stage, DecodedFragments]:
        sums = zeros(float32(0))
        bytes_left = tile.k_bytes()
        while bytes_left > 0:
            tokens = name_tokens(int32(stage.operands() + config.shared.weight_bytes))
            stage.wait_full()
            sums = fold(add_slab, sums, slabs, Whole(rows), stage, tokens, bytes_left, tile)
            if overlaps:
                sums = each(wait, sums)
            if is_refilled_by_tma:  # The assembler may move `mma.sync`, and so the end of its loads, past the release.
                tma.fence_async_proxy()
            stage.release()
            stage = stage.next()
            bytes_left = int32(bytes_left - config.stage_k_bytes)
        return stage, DecodedFragments(sums)

    return mainloop
