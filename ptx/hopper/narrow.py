"""The consumers of a swapped tile: a warpgroup has 64 weight rows on the M side, and the tokens on the N side."""

from typing import Any

from ptx.gemm.arguments import Results, Tokens, Weights
from ptx.gemm.narrow import finisher, scale_reader
from ptx.gemm.pipeline import Stage
from ptx.gemm.scheduler import Tile
from ptx.gemm.tiling import SLICE_BYTES
from ptx.hopper.decoding import decoded_sums
from ptx.hopper.tiling import HopperTiling
from ptx.instructions import wgmma
from ptx.instructions.arithmetic import fma
from ptx.language import Operation, arrangement, device_function, each, float32, fold, int32


def narrow_consumer(tiling: HopperTiling, dtype: str, scaled: bool, epilogue: Operation) -> Operation:
    tile_rows, tile_columns, weight_bytes = tiling.rows, tiling.columns, tiling.weight_bytes
    slices, stage_depth = tuple(range(tiling.slices)), tiling.stage_depth
    product, wait = wgmma.product(dtype, tile_rows, accumulate=not scaled), wgmma.wait(tile_rows)
    repeated = arrangement([0] * (tile_rows // 2))
    repeated_by_slice = arrangement([[0] * (tile_rows // 2)] * len(slices))
    scales_of, (prepare, finish) = scale_reader(tiling), finisher(tiling, epilogue)

    @device_function
    def start_slice(sums: Any, index: int, stage: Stage) -> Any:
        weights = stage.operands() + index * tile_columns * SLICE_BYTES
        tokens = stage.operands() + weight_bytes + index * tile_rows * SLICE_BYTES
        return product(sums, int32(weights), int32(tokens))

    @device_function
    def promote(sums: Any, partial: Any, scales: Any) -> Any:
        return each(fma, partial, scales, sums)

    @device_function
    def stored_sums(stage: Stage, bytes_left: int, warp: int) -> tuple[Stage, Any]:
        sums, partials = repeated(float32(0)), repeated_by_slice(float32(0))
        while bytes_left > 0:
            stage.wait_full()
            if scaled:
                partials = each(start_slice, partials, slices, stage)
                scales = each(scales_of, slices, stage, bytes_left)
                partials = each(wait, partials)
                stage.release()
                sums = fold(promote, sums, partials, scales)
            else:
                sums = wait(fold(start_slice, sums, slices, stage))
                stage.release()
            stage, bytes_left = stage.next(), int32(bytes_left - stage_depth)
        return stage, sums

    sum_over_k = stored_sums if tiling.decoding is None else decoded_sums(tiling)

    @device_function
    def consume(
        stage: Stage, tile: Tile, bytes_left: int, warp: int, weights: Weights, tokens: Tokens, results: Results
    ) -> Stage:
        terms = prepare(tile, warp, weights, tokens)
        stage, sums = sum_over_k(stage, bytes_left, warp)
        finish(sums, terms, tile, weights, results)
        return stage

    return consume
