"""The warp that starts sm_100's products. One of its lanes speaks for it."""

from ptx.blackwell.product import STEP_BYTES, STEPS, WORD_SCALES
from ptx.blackwell.tiling import STRIP_COLUMNS, Sm100Tiling
from ptx.gemm.arguments import Tokens
from ptx.gemm.kernel import stretch_finder
from ptx.gemm.pipeline import Stage
from ptx.gemm.scheduler import Tile
from ptx.gemm.tiling import SLICE_BYTES
from ptx.instructions import mbarrier, tcgen05
from ptx.instructions.threads import elect_one, sync_warp
from ptx.language import Operation, device_function, each, fold, int32, select


def _stage_multiplier(tiling: Sm100Tiling) -> Operation:
    """`next accumulator = multiply(accumulator, panel, stage, tensor memory, tile, first, last)`, for one stage.

    The `first` stage of an accumulator waits until that is free, and the `last` hands it to the consumers.
    """
    product, swapped, (m, n) = tiling.product, tiling.swapped, tiling.product_shape
    weight_bytes, panel_bytes, last_panel = tiling.weight_bytes, tiling.panel_columns * SLICE_BYTES, tiling.panels - 1
    block_scaled, step_scales, row_words = product.block_scaled, product.step_scales, product.row_words
    start_step, scale_words = tcgen05.step(product, m, n, swapped), tuple(range(tiling.scale_columns // STRIP_COLUMNS))
    scales_column, scales_offset, word_bytes = (
        tiling.accumulators * n,
        tiling.block_scales_offset,
        4 * tiling.strip_rows,
    )

    @device_function
    def copy_scales(word: int, stage: Stage, memory: int) -> None:
        # Copies and products run in order, so the last stage's products have read these columns by then.
        source = int32(stage.side() + scales_offset + word * word_bytes)
        tcgen05.copy_scales(int32(memory + scales_column + word * STRIP_COLUMNS), source)

    @device_function
    def multiply_step(step: int, panel: int, stage: Stage, sums: int, scales: int, first: bool) -> None:
        weights = tcgen05.descriptor(int32(stage.operands() + panel * panel_bytes), step * STEP_BYTES)
        tokens = tcgen05.descriptor(int32(stage.operands() + weight_bytes), step * STEP_BYTES)
        word, byte = divmod(step * step_scales, WORD_SCALES)
        token_scales = scales + STRIP_COLUMNS * word
        weight_scales = token_scales + STRIP_COLUMNS * row_words * (1 + panel)
        accumulate = step > 0 or not first
        if swapped:
            start_step(sums, weights, tokens, weight_scales, token_scales, byte, accumulate)
        else:
            start_step(sums, tokens, weights, token_scales, weight_scales, byte, accumulate)

    @device_function
    def multiply(
        accumulator: Stage, panel: int, stage: Stage, memory: int, tile: Tile, first: bool, last: bool
    ) -> Stage:
        if first:
            accumulator.wait_empty()
        tcgen05.fence_after_barrier()
        sync_warp()
        if elect_one():
            if block_scaled:  # noqa: SIM102 (Numba drops a branch on a constant, but not half of one.)
                if panel == 0:
                    each(copy_scales, scale_words, stage, memory)
            each(multiply_step, STEPS, panel, stage, memory + accumulator.place * n, memory + scales_column, first)
            if panel == last_panel:
                tcgen05.arrive_when_done(stage.emptied())
            if last:
                accumulator.announce(tile)
                mbarrier.arrive(accumulator.landed())
                tcgen05.arrive_when_done(accumulator.landed())
        sync_warp()
        return accumulator.next()

    return multiply


def issuer(tiling: Sm100Tiling, segment_bytes: int) -> Operation:
    """`issue(stage, accumulator, tensor memory, tokens)` returns once the consumers have read the last tile's sums."""
    promoted, panels, accumulators = tiling.product.promoted, tuple(range(tiling.panels)), tiling.accumulators
    multiply, stretch_of_k = _stage_multiplier(tiling), stretch_finder(segment_bytes)

    @device_function
    def issue(stage: Stage, accumulator: Stage, memory: int, tokens: Tokens) -> None:
        tile = stage.wait_for_tile()
        while tile.rows > 0:
            start, end = stretch_of_k(tile, tokens)
            byte = start
            while byte < end:
                stage.wait_full()
                first, last = promoted | (byte == start), promoted | (byte + SLICE_BYTES >= end)
                following = fold(multiply, accumulator, panels, stage, memory, tile, first, last)
                stage, accumulator, byte = stage.next(), select(last, following, accumulator), int32(byte + SLICE_BYTES)
            tile = stage.wait_for_tile()

        accumulator.wait_empty()
        if elect_one():
            accumulator.announce(tile)
            mbarrier.arrive(accumulator.landed())
            mbarrier.arrive(accumulator.landed())
        for _ in range(accumulators - 1):
            accumulator = accumulator.next()
            accumulator.wait_empty()
        tcgen05.fence_after_barrier()
        sync_warp()

    return issue
