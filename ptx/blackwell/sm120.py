"""The grouped GEMM of sm_120, whose warps each multiply their own part of a tile in registers."""

from collections.abc import Callable
from typing import Any

from ptx.blackwell.fragments import stage_multiplier
from ptx.blackwell.producers import loaders
from ptx.blackwell.tiling import Sm120Tiling
from ptx.gemm import narrow, wide
from ptx.gemm.arguments import Results, Tokens, Weights
from ptx.gemm.kernel import gemm_in_registers
from ptx.gemm.pipeline import Stage, pass_over
from ptx.gemm.scheduler import Tile
from ptx.gemm.tiling import BAND, SLICE_BYTES
from ptx.instructions import tma
from ptx.instructions.arithmetic import fma
from ptx.instructions.threads import lane_index
from ptx.language import Operation, arrangement, device_function, each, float32, int32


def grouped_gemm(tiling: Sm120Tiling, epilogue: Operation, segment_bytes: int = 0) -> Callable[..., None]:
    consume = (_narrow_consumer if tiling.swapped else _wide_consumer)(tiling, epilogue)
    return gemm_in_registers(tiling, *loaders(tiling), consume, segment_bytes)


def _summer(tiling: Sm120Tiling, b_rows: int, scales_of: Operation) -> Operation:
    """`stage, sums = sum_over_k(stage, bytes of K, first row of each band of A, first of the rows of B)`.

    `scales_of(band's first row, first row of B, stage)` gives the float scales of a band's sums.
    """
    promoted, multiply = tiling.product.promoted, stage_multiplier(tiling, b_rows)
    repeated = arrangement([[0] * (b_rows // 2)] * tiling.bands)

    @device_function
    def promote(sums: Any, partial: Any, a_row: int, b_row: int, stage: Stage) -> Any:
        return each(fma, partial, scales_of(a_row, b_row, stage), sums)

    @device_function
    def sum_over_k(stage: Stage, bytes_left: int, a_rows: Any, b_row: int) -> tuple[Stage, Any]:
        sums = zeros = repeated(float32(0))
        while bytes_left > 0:
            stage.wait_full()
            if promoted:
                sums = each(promote, sums, multiply(zeros, stage, a_rows, b_row), a_rows, b_row, stage)
            else:
                sums = multiply(sums, stage, a_rows, b_row)
            tma.fence_async_proxy()  # The release alone does not wait for `ldmatrix`.
            stage.release()
            stage, bytes_left = stage.next(), int32(bytes_left - SLICE_BYTES)
        return stage, sums

    return sum_over_k


def _narrow_consumer(tiling: Sm120Tiling, epilogue: Operation) -> Operation:
    read_scales, (prepare, finish) = narrow.scale_reader(tiling), narrow.finisher(tiling, epilogue)

    @device_function
    def scales_of(a_row: int, b_row: int, stage: Stage) -> Any:
        return read_scales(0, stage, SLICE_BYTES)

    sum_over_k = _summer(tiling, tiling.rows, scales_of)

    @device_function
    def consume(
        stage: Stage, tile: Tile, bytes_left: int, warp: int, weights: Weights, tokens: Tokens, results: Results
    ) -> Stage:
        terms = prepare(tile, warp, weights, tokens)
        stage, sums = sum_over_k(stage, bytes_left, (int32(BAND * warp),), int32(0))
        finish(sums[0], terms, tile, weights, results)
        return stage

    return consume


def _wide_consumer(tiling: Sm120Tiling, epilogue: Operation) -> Operation:
    read_scales, finish, count = wide.scale_reader(tiling), wide.finisher(tiling, epilogue), tiling.panel_columns // 2
    pairs, pair_columns, bands = tiling.panels // 2, 2 * tiling.panel_columns, tuple(range(tiling.bands))
    in_order = arrangement(list(range(2 * count)))
    by_panel = arrangement([list(range(first, first + count)) for first in (0, count)])

    @device_function
    def scales_of(a_row: int, b_row: int, stage: Stage) -> Any:
        return in_order(read_scales(stage, int32(a_row + (lane_index() >> 2)), b_row // pair_columns))

    sum_over_k = _summer(tiling, pair_columns, scales_of)

    @device_function
    def first_row_of(band: int, warp: int) -> int:
        return int32(BAND * (warp // pairs * len(bands) + band))

    @device_function
    def finish_band(
        sums: Any, first_row: int, pair: int, tile: Tile, weights: Weights, tokens: Tokens, results: Results
    ) -> None:
        finish(by_panel(sums), int32(first_row + (lane_index() >> 2)), pair, tile, weights, tokens, results)

    @device_function
    def consume(
        stage: Stage, tile: Tile, bytes_left: int, warp: int, weights: Weights, tokens: Tokens, results: Results
    ) -> Stage:
        rows, pair = each(first_row_of, bands, warp), int32(warp & (pairs - 1))
        if rows[0] >= tile.rows:
            return pass_over(stage, bytes_left)
        stage, sums = sum_over_k(stage, bytes_left, rows, int32(pair * pair_columns))
        each(finish_band, sums, rows, int32(tile.column_tile * pairs + pair), tile, weights, tokens, results)
        return stage

    return consume
