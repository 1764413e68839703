"""A warp's sums in a tile that is not swapped, from a band of 16 tokens and a pair of panels.

Sum 4j + 2h + b of a thread's panel belongs to token 8h + lane // 4 of the band, and to the weights in row
8j + 2 * (lane % 4) + b of shared memory.
"""

from typing import Any

from ptx.gemm.arguments import PerRow, Results, Tokens, Weights
from ptx.gemm.pipeline import Stage
from ptx.gemm.producers import global_scale_of
from ptx.gemm.scheduler import Tile
from ptx.gemm.tables import read_per_row
from ptx.gemm.tiling import TOKEN_SCALES, WEIGHT_SCALES, Tiling
from ptx.instructions.arithmetic import add, fma, multiply
from ptx.instructions.memory import load_shared_2_floats, load_shared_float
from ptx.instructions.threads import lane_index
from ptx.language import Operation, Whole, arrangement, device_function, each, int32, select

_WITHIN_RUN = tuple(range(8))
_by_column_of_sum = arrangement([2 * (index >> 2) + (index & 1) for index in range(16)])


def runs_of(tiling: Tiling) -> tuple[int, ...]:
    """The first column of each of a quad's runs in a panel."""
    return tuple(range(0, tiling.panel_columns, 32))


def _by_token_of_sum(sums: int) -> Operation:
    return arrangement([index >> 1 & 1 for index in range(sums)])


def scale_reader(tiling: Tiling) -> Operation:
    """`first, second = read(stage, thread's first row, pair)`: the product of the two float scales, for each sum."""
    by_token_of_sum = _by_token_of_sum(tiling.panel_columns // 2)

    @device_function
    def read(stage: Stage, row: int, pair: int) -> tuple[Any, Any]:
        address = stage.side() + TOKEN_SCALES + 4 * row
        scales = load_shared_float(address), load_shared_float(address + 4 * 8)
        first, second = load_shared_2_floats(stage.side() + WEIGHT_SCALES + 8 * pair)
        return by_token_of_sum(each(multiply, scales, first)), by_token_of_sum(each(multiply, scales, second))

    return read


@device_function
def _read_bias(offset: int, column: int, biases: PerRow, expert: int, columns: int) -> float:
    return read_per_row(column + offset, biases, expert, columns, -0.0)


def _adjuster(tiling: Tiling) -> Operation:
    """`sums = adjust(a panel's sums, 0 or 1, pair, row, tile, weights, tokens)` applies global scales and biases."""
    panel_columns, runs, scales_tokens = tiling.panel_columns, runs_of(tiling), tiling.scales_tokens
    by_run = arrangement([list(range(first, first + 16)) for first in range(0, panel_columns // 2, 16)])
    in_order, by_token_of_sum = arrangement(list(range(panel_columns // 2))), _by_token_of_sum(16)

    @device_function
    def adjust_run(
        sums: Any, offset: int, column: int, factors: Whole, table: PerRow, expert: int, columns: int
    ) -> Any:
        if column + offset >= columns:  # The branch also keeps the loads of all runs from needing registers at once.
            return sums
        biases = _by_column_of_sum(each(_read_bias, _WITHIN_RUN, column + offset, table, expert, columns))
        if scales_tokens:
            return each(fma, sums, by_token_of_sum(factors.items), biases)
        return each(add, sums, biases)

    @device_function
    def adjust(sums: Any, panel: int, pair: int, row: int, tile: Tile, weights: Weights, tokens: Tokens) -> Any:
        panel += 2 * pair
        matrix = select(panel & weights.gated, weights.second, weights.first)
        column = int32((panel >> weights.gated) * panel_columns + 8 * (lane_index() & 3))
        if scales_tokens:
            token_factors = each(global_scale_of, (row, int32(row + 8)), tile, tokens)
            factors = Whole(each(multiply, token_factors, read_per_row(0, matrix.global_scales, tile.expert, 1, 1.0)))
        else:
            factors = Whole(0)
        adjusted = each(adjust_run, by_run(sums), runs, column, factors, matrix.biases, tile.expert, weights.columns)
        return in_order(adjusted)

    return adjust


def finisher(tiling: Tiling, epilogue: Operation) -> Operation:
    """`finish((first, second), thread's first row, pair, tile, weights, tokens, results)`; pairs count across tiles.

    It calls `epilogue(sums, row, live, pair, weights, results)` for each of a thread's two rows, from all lanes.
    `sums[panel][run][i]` belongs to column `32 * run + 8 * (lane % 4) + i` of the panel.
    """
    adjust, scales_tokens, count = _adjuster(tiling), tiling.scales_tokens, tiling.panel_columns // 2

    def run_at(first: int) -> list[int]:
        return [first + 4 * (column >> 1) + (column & 1) for column in _WITHIN_RUN]

    panels = [range(first, first + count, 16) for first in (0, count)]
    as_runs = arrangement([[[run_at(first + 2 * row) for first in panel] for panel in panels] for row in range(2)])

    @device_function
    def finish(sums: Any, row: int, pair: int, tile: Tile, weights: Weights, tokens: Tokens, results: Results) -> None:
        if scales_tokens or weights.first.biases.address | weights.second.biases.address:
            sums = each(adjust, sums, (0, 1), pair, row, tile, weights, tokens)
        rows, live = (
            (int32(tile.first_row + row), int32(tile.first_row + row + 8)),
            (row < tile.rows, row + 8 < tile.rows),
        )
        each(epilogue, as_runs(sums), rows, live, pair, weights, results)

    return finish
