"""The grouped GEMM of sm_100.

One warp turns stages of shared memory into accumulators in tensor memory. These form a second ring, which the consumers
drain into registers while the next products run. An accumulator holds one panel's sums over all of K or, where float
scales must be applied, over one stage.
"""

from collections.abc import Callable
from typing import Any

from ptx.blackwell.issuer import issuer
from ptx.blackwell.producers import loaders
from ptx.blackwell.tiling import ACCUMULATOR_SIDE_BYTES, Sm100Tiling
from ptx.gemm import narrow, wide
from ptx.gemm.arguments import Groups, Results, Tokens, Weights
from ptx.gemm.kernel import producers, register_trades, ring_opener, stretch_finder
from ptx.gemm.pipeline import Stage, open_ring
from ptx.gemm.scheduler import Tile
from ptx.gemm.tiling import BAND, LANDED_BARRIER, SLICE_BYTES
from ptx.instructions import tcgen05
from ptx.instructions.arithmetic import fma, larger
from ptx.instructions.memory import load_shared_int, store_shared_4_ints
from ptx.instructions.threads import WARP, lane_index, thread_index, warp_index
from ptx.language import Operation, arrangement, device_function, each, float32, int32, shared_memory
from ptx.tensor_map import TensorMap

_PIECE_COLUMNS = 32


def grouped_gemm(tiling: Sm100Tiling, epilogue: Operation, segment_bytes: int = 0) -> Callable[..., None]:
    consumers, threads, stages, side_bytes = tiling.consumer_warps, tiling.threads, tiling.stages, tiling.side_bytes
    issuing_warp, columns = consumers + tiling.token_warps + 2, tiling.tensor_memory_columns
    ring = (tiling.accumulators, tiling.product_shape[1], tiling.ring_bytes, ACCUMULATOR_SIDE_BYTES, LANDED_BARRIER)
    allocation, first_scales = tiling.allocation_offset, stages * tiling.operand_bytes + tiling.block_scales_offset
    short_strip_bytes = tiling.strip_bytes * (tiling.rows < tiling.strip_rows)
    begin = ring_opener(tiling, readers=1 + WARP * consumers * tiling.product.promoted)
    produce, issue = producers(tiling, *loaders(tiling), segment_bytes), issuer(tiling, segment_bytes)
    consume = (_narrow_consumer if tiling.swapped else _wide_consumer)(tiling, epilogue)
    stretch_of_k, (take_registers, give_registers) = stretch_finder(segment_bytes), register_trades(tiling)

    @device_function
    def clear_short_strips() -> None:
        """`tcgen05.cp` copies the scales of 128 tokens, however few the tile has."""
        zero = int32(0)
        for byte in range(16 * thread_index(), short_strip_bytes, 16 * threads):
            for place in range(stages):
                store_shared_4_ints(
                    shared_memory() + first_scales + place * side_bytes + byte, (zero, zero, zero, zero)
                )

    def kernel(
        first_map: TensorMap, second_map: TensorMap, weights: Weights, tokens: Tokens, groups: Groups, results: Results
    ) -> None:
        warp, accumulator = warp_index(), Stage(int32(0), int32(0), *each(int32, ring))
        if short_strip_bytes:
            clear_short_strips()
        # Before the next kernel may start: if that took the memory and then waited for this one, both would hang.
        if warp == issuing_warp:
            tcgen05.allocate(shared_memory() + allocation, columns)
            tcgen05.stop_allocating()
            open_ring(accumulator, 2, WARP * consumers)
        tcgen05.fence_before_barrier()
        stage = begin(warp, first_map, second_map, groups)
        tcgen05.fence_after_barrier()
        memory = load_shared_int(shared_memory() + allocation)

        if warp < consumers:
            take_registers()
            tile = accumulator.wait_for_tile()
            while tile.rows > 0:
                start, end = stretch_of_k(tile, tokens)
                stage, accumulator = consume(
                    stage, accumulator, memory, tile, int32(end - start), warp, weights, tokens, results
                )
                tile = accumulator.wait_for_tile()
            return
        give_registers()
        if warp == issuing_warp:
            issue(stage, accumulator, memory, tokens)
            tcgen05.free(memory, columns)
        else:
            produce(stage, warp, first_map, second_map, weights, tokens, groups)

    return kernel


def _drainer(tiling: Sm100Tiling) -> tuple[Operation, Operation, Operation]:
    """`band_of(warp)`, `sums = drain(accumulator, tensor memory, warp)` and `sums = promote(sums, scales, the same)`.

    Both free the accumulator. A warp reaches only its own quarter of the lanes, where an M of 64 has just one band.
    """
    (m, n), load = tiling.product_shape, tcgen05.load_fragment(tiling.product_shape[1])
    # Promoting in pieces leaves the assembler registers to spare.
    width = min(n, _PIECE_COLUMNS)
    offsets, load_piece = tuple(range(0, n, width)), tcgen05.load_fragment(width)
    in_pieces = arrangement([list(range(offset // 2, (offset + width) // 2)) for offset in offsets])
    in_order = arrangement(list(range(n // 2)))

    @device_function
    def band_of(warp: int) -> int:
        return int32(2 * (warp & 3) + (warp >> 2)) if m == 128 else warp

    @device_function
    def wait_for_band(accumulator: Stage, memory: int, warp: int) -> int:
        accumulator.wait_full()
        tcgen05.fence_after_barrier()
        return tcgen05.address(memory, WARP * (warp & 3) + BAND * (warp >> 2), accumulator.place * n)

    @device_function
    def drain(accumulator: Stage, memory: int, warp: int) -> Any:
        sums = load(wait_for_band(accumulator, memory, warp))
        tcgen05.fence_before_barrier()
        accumulator.release()
        return sums

    @device_function
    def promote_piece(sums: Any, scales: Any, offset: int, address: int) -> Any:
        return each(fma, load_piece(address + offset), scales, sums)

    @device_function
    def promote(sums: Any, scales: Any, accumulator: Stage, memory: int, warp: int) -> Any:
        address = wait_for_band(accumulator, memory, warp)
        sums = in_order(each(promote_piece, in_pieces(sums), in_pieces(scales), offsets, address))
        tcgen05.fence_before_barrier()
        accumulator.release()
        return sums

    return band_of, drain, promote


def _narrow_consumer(tiling: Sm100Tiling, epilogue: Operation) -> Operation:
    promoted, repeated = tiling.product.promoted, arrangement([0] * (tiling.rows // 2))
    (band_of, drain, promote), (prepare, finish) = _drainer(tiling), narrow.finisher(tiling, epilogue)
    scales_of = narrow.scale_reader(tiling)

    @device_function
    def consume(
        stage: Stage,
        accumulator: Stage,
        memory: int,
        tile: Tile,
        bytes_left: int,
        warp: int,
        weights: Weights,
        tokens: Tokens,
        results: Results,
    ) -> tuple[Stage, Stage]:
        terms = prepare(tile, band_of(warp), weights, tokens)
        if promoted:
            sums = repeated(float32(0))
            while bytes_left > 0:
                stage.wait_full()
                scales = scales_of(0, stage, bytes_left)
                stage.release()
                sums = promote(sums, scales, accumulator, memory, warp)
                stage, accumulator, bytes_left = stage.next(), accumulator.next(), int32(bytes_left - SLICE_BYTES)
        else:
            sums, accumulator = drain(accumulator, memory, warp), accumulator.next()
        finish(sums, terms, tile, weights, results)
        return stage, accumulator

    return consume


def _wide_consumer(tiling: Sm100Tiling, epilogue: Operation) -> Operation:
    promoted, repeated = tiling.product.promoted, arrangement([0] * (tiling.panel_columns // 2))
    (band_of, drain, promote), finish, scales_of = (
        _drainer(tiling),
        wide.finisher(tiling, epilogue),
        wide.scale_reader(tiling),
    )

    @device_function
    def consume(
        stage: Stage,
        accumulator: Stage,
        memory: int,
        tile: Tile,
        bytes_left: int,
        warp: int,
        weights: Weights,
        tokens: Tokens,
        results: Results,
    ) -> tuple[Stage, Stage]:
        row = int32(BAND * band_of(warp) + (lane_index() >> 2))
        if promoted:
            first = second = repeated(float32(0))
            while bytes_left > 0:
                stage.wait_full()
                first_scales, second_scales = scales_of(stage, row, 0)
                stage.release()
                first = promote(first, first_scales, accumulator, memory, warp)
                second = promote(second, second_scales, accumulator.next(), memory, warp)
                stage, accumulator = stage.next(), accumulator.next().next()
                # The compiler cannot count the turns through `larger`. If it could, it would unroll them, and spill.
                bytes_left = larger(bytes_left - SLICE_BYTES, 0)
        else:
            first, second = drain(accumulator, memory, warp), drain(accumulator.next(), memory, warp)
            accumulator = accumulator.next().next()
        if BAND * band_of(warp) < tile.rows:
            finish((first, second), row, tile.column_tile, tile, weights, tokens, results)
        return stage, accumulator

    return consume
