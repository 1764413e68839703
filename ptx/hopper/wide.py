"""The consumers of a tile for many rows: each warpgroup multiplies 64 tokens by two panels of 128 weight rows."""

from typing import Any

from ptx.gemm.arguments import Results, Tokens, Weights
from ptx.gemm.pipeline import Stage, pass_over
from ptx.gemm.scheduler import Tile
from ptx.gemm.tiling import BAND, SLICE_BYTES, Tiling
from ptx.gemm.wide import finisher, scale_reader
from ptx.instructions import wgmma
from ptx.instructions.arithmetic import fma
from ptx.instructions.threads import lane_index
from ptx.language import Operation, arrangement, device_function, each, float32, int32

PANEL = 128
_repeated = arrangement([0] * (PANEL // 2))


def wide_consumer(tiling: Tiling, dtype: str, scaled: bool, epilogue: Operation) -> Operation:
    scales_of, finish = scale_reader(tiling), finisher(tiling, epilogue)
    weight_bytes = tiling.weight_bytes
    panel_product, panel_wait = wgmma.product(dtype, PANEL, accumulate=False), wgmma.wait(PANEL)
    chained_product, wait_for_older = wgmma.product(dtype, PANEL, accumulate=True), wgmma.wait(PANEL, 2)

    @device_function
    def token_tile(stage: Stage, warp: int) -> int:
        return int32(stage.operands() + weight_bytes + (warp >> 2) * wgmma.ROWS * SLICE_BYTES)

    @device_function
    def promoted_sums(stage: Stage, bytes_left: int, warp: int, row: int) -> tuple[Stage, Any]:
        first = second = partial = _repeated(float32(0))
        while bytes_left > 0:
            tokens = token_tile(stage, warp)
            first_scales, second_scales = scales_of(stage, row, 0)
            partial = panel_wait(panel_product(partial, tokens, stage.operands()))
            first = each(fma, partial, first_scales, first)
            partial = panel_product(partial, tokens, int32(stage.operands() + PANEL * SLICE_BYTES))
            ready = stage.next().is_full()  # Asking takes a while, which the product hides.
            partial = panel_wait(partial)
            stage.release()
            second = each(fma, partial, second_scales, second)
            stage, bytes_left = stage.next(), int32(bytes_left - SLICE_BYTES)
            if not ready and bytes_left > 0:
                stage.wait_full()
        return stage, (first, second)

    @device_function
    def chained_sums(stage: Stage, bytes_left: int, warp: int, row: int) -> tuple[Stage, Any]:
        first = second = _repeated(float32(0))
        previous, byte = stage, int32(0)
        while True:  # A path round the loop would set the sums before the last wait, which serialises the products.
            stage.wait_full()
            first = chained_product(first, token_tile(stage, warp), stage.operands())
            second = chained_product(second, token_tile(stage, warp), int32(stage.operands() + PANEL * SLICE_BYTES))
            second = wait_for_older(second)
            if byte > 0:
                previous.release()
            previous, stage, byte = stage, stage.next(), int32(byte + SLICE_BYTES)
            if byte >= bytes_left:
                break
        first, second = panel_wait(first), panel_wait(second)
        previous.release()
        return stage, (first, second)

    sum_over_k = promoted_sums if scaled else chained_sums

    @device_function
    def consume(
        stage: Stage, tile: Tile, bytes_left: int, warp: int, weights: Weights, tokens: Tokens, results: Results
    ) -> Stage:
        if (warp >> 2) * wgmma.ROWS >= tile.rows:
            return pass_over(stage, bytes_left)
        row = int32(BAND * warp + (lane_index() >> 2))
        stage, sums = sum_over_k(stage, bytes_left, warp, row)
        if BAND * warp < tile.rows:
            finish(sums, row, tile.column_tile, tile, weights, tokens, results)
        return stage

    return consume
