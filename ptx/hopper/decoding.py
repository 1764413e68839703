"""MX and NV weights on Hopper, whose tensor cores cannot apply their scales.

The codes stay as they are stored. Each consumer decodes its rows into registers, as the bf16 A operand of `wgmma`.
"""

from typing import Any

from ptx.gemm.arguments import Weights
from ptx.gemm.layout import swizzled
from ptx.gemm.pipeline import Stage
from ptx.gemm.scheduler import Tile
from ptx.gemm.tiling import SLICE_BYTES
from ptx.hopper.tiling import HopperTiling
from ptx.instructions import wgmma
from ptx.instructions.arithmetic import (
    bf16_pair_fma,
    bf16_pair_product,
    dot_of_bytes,
    e4m3_to_fp16_pair,
    larger,
    pack_bf16,
    pick_bytes,
    smaller,
    unpack_fp16,
)
from ptx.instructions.memory import (
    load_byte_if,
    load_shared_4_ints,
    load_shared_int,
    store_shared_4_ints,
    store_shared_int,
)
from ptx.instructions.threads import WARP, lane_index, thread_index
from ptx.language import Operation, arrangement, device_function, each, float32, fold, int32, select, shared_memory

_BATCH = 128  # Of K, decoded and multiplied at once.
_STEP = 16
_STEPS = tuple(range(_BATCH // _STEP))
_PAIRS = 2 * len(_STEPS)  # That a thread holds of one row of a batch.
_BOTH_HALVES = 0x10001
_TABLE_ROW = 4 * WARP
_as_fragments = arrangement([[2 * s, _PAIRS + 2 * s, 2 * s + 1, _PAIRS + 2 * s + 1] for s in _STEPS])


def table_writer(tiling: HopperTiling) -> Operation:
    """`write()` fills the table of each byte's two FP4 values. Looking one up takes a third of the instructions."""
    start, end, threads = tiling.ring_bytes, tiling.shared_bytes, tiling.threads

    @device_function
    def write() -> None:
        for place in range(start + 16 * thread_index(), end, 16 * threads):
            # Each nibble goes into bf16's sign and lowest exponent bits; the product mends the bias.
            nibbles = int32((place - start) // _TABLE_ROW * 0x1001 & 0xF * _BOTH_HALVES)
            pair = bf16_pair_product(nibbles * 0x1040 & 0x81C0 * _BOTH_HALVES, (126 + 127 << 7) * _BOTH_HALVES)
            store_shared_4_ints(shared_memory() + place, (pair, pair, pair, pair))

    return write


@device_function
def _e4m3_pair(codes: int) -> int:
    low, high = unpack_fp16(e4m3_to_fp16_pair(codes))
    return pack_bf16(low, high)


@device_function
def _e2m1_pair(word: int, table: int) -> int:
    return load_shared_int(dot_of_bytes(word, _TABLE_ROW << 8 * (lane_index() & 3), table + 4 * lane_index()))


@device_function
def _e2m1_pairs(words: Any, table: int) -> Any:
    return each(_e2m1_pair, words, table)


@device_function
def _e4m3_pairs(words: Any, table: int) -> Any:
    mine = int32(0x10 + 0x22 * (lane_index() & 3))
    return _e4m3_pair(pick_bytes(words[0], words[1], mine)), _e4m3_pair(pick_bytes(words[2], words[3], mine))


@device_function
def _e8m0_twice(code: int) -> int:
    # Code 0 is a subnormal. Code 255 reads as infinity, which the FMA turns into NaN.
    power = int32(larger(code << 7, 0x40) * _BOTH_HALVES)
    return bf16_pair_fma(power, 0, power)


@device_function
def _e4m3_twice(code: int) -> int:
    return _e4m3_pair(code * 0x101)


def block_scale_loader(tiling: HopperTiling) -> tuple[Operation, Operation]:
    """`codes = fetch(tile, byte of the tokens' K, its end, weights, thread)` and `store(codes, stage, thread)`.

    Rows of scales are seldom aligned, so the token warps read them by the byte. A stage has them as bf16 pairs, in the
    order [four neighbours along K][row][4].
    """
    assert tiling.decoding is not None
    across, columns, start = tiling.block_scales, tiling.columns, tiling.block_scales_offset
    offsets = tuple(range(0, columns, tiling.token_warps * WARP // across))
    across_bits, block_bits = across.bit_length() - 1, tiling.decoding.block.bit_length() - 1
    widen = _e8m0_twice if tiling.decoding.scale == "e8m0" else _e4m3_twice

    @device_function
    def fetch_row(offset: int, row: int, address: int, stride: int, weights: Weights, live: bool) -> int:
        row = smaller(row + offset, weights.columns - 1) >> weights.scale_row_bits
        return load_byte_if(0, address + row * stride, live)

    @device_function
    def fetch(tile: Tile, byte: int, end: int, weights: Weights, thread: int) -> Any:
        scales = select(tile.column_tile & weights.gated, weights.second.scales, weights.first.scales)
        depth = int32((byte >> 1) + ((thread & across - 1) << block_bits))
        address = scales.address + tile.expert * scales.expert_stride
        address += (depth >> weights.scale_depth_bits) * scales.block_stride
        row = int32((tile.column_tile >> weights.gated) * columns + (thread >> across_bits))
        return each(fetch_row, offsets, row, address, scales.row_stride, weights, 2 * depth < end)

    @device_function
    def store_row(offset: int, code: int, address: int) -> None:
        store_shared_int(address + 16 * offset, widen(code))

    @device_function
    def store(codes: Any, stage: Stage, thread: int) -> None:
        place = 16 * (((thread & across - 1) >> 2) * columns + (thread >> across_bits)) + 4 * (thread & 3)
        each(store_row, offsets, codes, int32(stage.side() + start + place))

    return fetch, store


def decoded_sums(tiling: HopperTiling) -> Operation:
    """`stage, sums = sum_over_k(stage, bytes of the tokens' K, warp)`"""
    assert tiling.decoding is not None
    rows, columns, weight_bytes, start = tiling.rows, tiling.columns, tiling.weight_bytes, tiling.block_scales_offset
    batches, stage_depth = tuple(range(tiling.stage_depth // (2 * _BATCH))), tiling.stage_depth
    table = tiling.ring_bytes
    batch_bytes, block = SLICE_BYTES // len(batches), tiling.decoding.block
    chunks, quads = tuple(range(0, batch_bytes, 16)), tuple(range(_BATCH // block // 4))
    decode = _e2m1_pairs if tiling.decoding.element == "e2m1" else _e4m3_pairs
    in_order = arrangement(list(range(_PAIRS)))
    by_pair = arrangement([pair * _STEP // 2 // block for pair in range(_PAIRS)])
    multiply, wait = wgmma.step("bfloat16", rows, accumulate=True, a_in_registers=True), wgmma.wait(rows)
    zeros = arrangement([0] * (rows // 2))

    @device_function
    def chunk_pairs(chunk: int, batch: int, row: int, stage: Stage) -> Any:
        return decode(
            load_shared_4_ints(stage.operands() + swizzled(row, batch * batch_bytes + chunk)),
            int32(shared_memory() + table),
        )

    @device_function
    def four_scales(quad: int, batch: int, row: int, stage: Stage) -> Any:
        return load_shared_4_ints(stage.side() + start + 16 * ((batch * len(quads) + quad) * columns + row))

    @device_function
    def row_pairs(row: int, batch: int, stage: Stage) -> Any:
        codes, scales = each(chunk_pairs, chunks, batch, row, stage), each(four_scales, quads, batch, row, stage)
        return each(bf16_pair_product, in_order(codes), by_pair(scales))

    @device_function
    def add_step(sums: Any, step: int, fragment: Any, tokens: int) -> Any:
        return multiply(sums, fragment, wgmma.descriptor(tokens + (step >> 2) * rows * SLICE_BYTES, (step & 3) * 32))

    @device_function
    def add_batch(sums: Any, batch: int, row: int, stage: Stage, bytes_left: int) -> Any:
        if batch == 0 or batch * 2 * _BATCH < bytes_left:
            fragments = _as_fragments(each(row_pairs, (row, int32(row + 8)), batch, stage))
            tokens = int32(stage.operands() + weight_bytes + batch * 2 * rows * SLICE_BYTES)
            wgmma.fence()
            sums = fold(add_step, sums, _STEPS, fragments, tokens)
            wgmma.commit()
            sums = wait(sums)
        return sums

    @device_function
    def sum_over_k(stage: Stage, bytes_left: int, warp: int) -> tuple[Stage, Any]:
        sums, row = zeros(float32(0)), int32(16 * warp + (lane_index() >> 2))
        while bytes_left > 0:
            stage.wait_full()
            sums = fold(add_batch, sums, batches, row, stage, bytes_left)
            stage.release()
            stage, bytes_left = stage.next(), int32(bytes_left - stage_depth)
        return stage, sums

    return sum_over_k
