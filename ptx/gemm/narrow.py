"""A warp's sums in a swapped tile, from its band of 16 weight rows and all the tokens.

Sum 4j + 2h + b of a thread belongs to token 8j + 2 * (lane % 4) + b, and to row 8h + lane // 4 of the band.
"""

from typing import Any

from ptx.gemm.arguments import Results, Tokens, Weights
from ptx.gemm.layout import weight_row
from ptx.gemm.pipeline import Stage
from ptx.gemm.producers import global_scale_of
from ptx.gemm.scheduler import Tile
from ptx.gemm.tables import read_per_row
from ptx.gemm.tiling import BAND, SLICE_BYTES, TOKEN_SCALES, WEIGHT_SCALES, Tiling
from ptx.instructions.arithmetic import fma, multiply
from ptx.instructions.memory import load_shared_2_floats, load_shared_float
from ptx.instructions.threads import lane_index
from ptx.language import Operation, arrangement, device_function, each, int32, select


def _by_token_of_sum(tiling: Tiling) -> Operation:
    return arrangement([2 * (index >> 2) + (index & 1) for index in range(tiling.rows // 2)])


def scale_reader(tiling: Tiling) -> Operation:
    """`scales = read(slice, stage, bytes of K left)`: the product of the two float scales, for each sum."""
    tile_rows, row_groups, by_token_of_sum = tiling.rows, tuple(range(0, tiling.rows, 8)), _by_token_of_sum(tiling)

    @device_function
    def scale_pair(row_group: int, address: int, weight_scale: float) -> Any:
        return each(multiply, load_shared_2_floats(address + 4 * row_group), weight_scale)

    @device_function
    def read(index: int, stage: Stage, bytes_left: int) -> Any:
        # A slice past the end adds 0 * -0, which leaves every sum as it is, even -0.
        weight_scale = load_shared_float(stage.side() + WEIGHT_SCALES + 4 * index)
        weight_scale = select(index * SLICE_BYTES < bytes_left, weight_scale, -0.0)
        address = stage.side() + TOKEN_SCALES + 4 * (index * tile_rows + 2 * (lane_index() & 3))
        return by_token_of_sum(each(scale_pair, row_groups, int32(address), weight_scale))

    return read


def finisher(tiling: Tiling, epilogue: Operation) -> tuple[Operation, Operation]:
    """`terms = prepare(tile, band, weights, tokens)` starts loads for `finish(sums, terms, tile, weights, results)`.

    That calls `epilogue(sum, row, column, live, matrix, group, results)` for each sum.
    """
    tile_columns, permuted, scales_tokens = tiling.columns, tiling.permuted, tiling.scales_tokens
    sum_indices = tuple(range(tiling.rows // 2))
    token_offsets = tuple(first + second for first in range(0, tiling.rows, 8) for second in range(2))
    by_token_of_sum = _by_token_of_sum(tiling)
    by_column_of_sum = arrangement([index >> 1 & 1 for index in sum_indices])

    @device_function
    def token_factor(offset: int, tile: Tile, tokens: Tokens) -> float:
        return global_scale_of(offset + 2 * (lane_index() & 3), tile, tokens)

    @device_function
    def prepare(tile: Tile, band: int, weights: Weights, tokens: Tokens) -> Any:
        column = int32((tile.column_tile >> weights.gated) * tile_columns + BAND * band + (lane_index() >> 2))
        columns = each(weight_row, (column, int32(column + 8))) if permuted else (column, int32(column + 8))
        matrix = select(tile.column_tile & weights.gated, weights.second, weights.first)
        factors = by_column_of_sum(each(read_per_row, columns, matrix.global_scales, tile.expert, weights.columns, 1.0))
        biases = each(read_per_row, columns, matrix.biases, tile.expert, weights.columns, -0.0)
        if scales_tokens:
            factors = each(multiply, by_token_of_sum(each(token_factor, token_offsets, tile, tokens)), factors)
        return by_column_of_sum(columns), factors, by_column_of_sum(biases)

    @device_function
    def finish_one(total: float, index: int, column: int, tile: Tile, weights: Weights, results: Results) -> None:
        row = int32(8 * (index >> 2) + 2 * (lane_index() & 3) + (index & 1))
        live, matrix = (row < tile.rows) & (column < weights.columns), tile.column_tile & weights.gated
        epilogue(total, int32(tile.first_row + row), column, live, matrix, tile.group, results)

    @device_function
    def finish(sums: Any, terms: Any, tile: Tile, weights: Weights, results: Results) -> None:
        columns, factors, biases = terms
        each(finish_one, each(fma, sums, factors, biases), sum_indices, columns, tile, weights, results)

    @device_function
    def put_off(tile: Tile, band: int, weights: Weights, tokens: Tokens) -> Any:
        return band, tokens

    @device_function
    def prepare_and_finish(sums: Any, kept: Any, tile: Tile, weights: Weights, results: Results) -> None:
        finish(sums, prepare(tile, kept[0], weights, kept[1]), tile, weights, results)

    return (prepare, finish) if tiling.loads_ahead else (put_off, prepare_and_finish)
