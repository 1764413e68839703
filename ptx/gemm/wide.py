"""What a warp does with its sums in a wide tile: 16 tokens by a pair of panels."""

from typing import NamedTuple, Protocol

from ptx.gemm.arguments import Operands, PerRow, Results, Tokens, Weights
from ptx.gemm.config import PANEL_SCALES, GemmConfig
from ptx.gemm.epilogues import WideEpilogue, run_offsets
from ptx.gemm.fragments import RUN, WideFragment, for_each_m_row, for_each_n_row, runs_by_token
from ptx.gemm.loaders.tokens import global_scale_of
from ptx.gemm.pipeline import Stage
from ptx.gemm.scheduler import Tile
from ptx.gemm.tables import read_per_row
from ptx.instructions.arithmetic import add, fma, multiply
from ptx.instructions.memory import load_shared_2_floats, load_shared_float
from ptx.instructions.threads import lane_index
from ptx.language import Floats, device_function, each, flatten, float32, in_groups_of, int32, select

PanelPair = tuple[WideFragment, WideFragment]

_LOWER_ROW = 8  # A thread's second token is so many after its first.
_WITHIN_RUN = tuple(range(RUN))
_by_run = in_groups_of(2 * RUN)
_for_each_token_of_run = for_each_m_row(2 * RUN)


class ReadScales(Protocol):
    def __call__(self, stage: Stage, row: int, pair: int) -> PanelPair:
        """The product of the two float scales, for each sum. `row` is the thread's first."""


class Finish(Protocol):
    def __call__(self, sums: PanelPair, row: int, pair: int, tile: Tile, operands: Operands, results: Results) -> None:
        """Applies global scales and biases, and calls the epilogue for each of the thread's two rows."""


class _TokenFactors(NamedTuple):
    values: tuple[float, float]


@device_function
def promote(sums: WideFragment, partial: Floats, scales: WideFragment) -> WideFragment:
    return WideFragment(each(fma, partial, scales.values, sums.values))


def scale_reader(config: GemmConfig) -> ReadScales:
    for_each_token = for_each_m_row(config.panel_columns // 2)

    @device_function
    def read(stage: Stage, row: int, pair: int) -> PanelPair:
        address = stage.metadata() + config.shared.token_scales + 4 * row
        token_scales = load_shared_float(address), load_shared_float(address + 4 * _LOWER_ROW)
        first, second = load_shared_2_floats(stage.metadata() + PANEL_SCALES + 8 * pair)
        return (
            WideFragment(for_each_token(each(multiply, token_scales, first))),
            WideFragment(for_each_token(each(multiply, token_scales, second))),
        )

    return read


@device_function
def _read_bias(offset: int, column: int, biases: PerRow, expert: int, columns: int) -> float:
    return read_per_row(column + offset, biases, expert, columns, -0.0)


def finisher(config: GemmConfig, epilogue: WideEpilogue) -> Finish:
    offsets = run_offsets(config)
    scales_tokens = config.spec.token_global_scales

    @device_function
    def adjust_run(
        sums: Floats, offset: int, column: int, factors: _TokenFactors, table: PerRow, expert: int, columns: int
    ) -> Floats:
        if column + offset >= columns:  # The branch also keeps the loads of all runs from needing registers at once.
            return sums
        biases = for_each_n_row(each(_read_bias, _WITHIN_RUN, column + offset, table, expert, columns))
        if scales_tokens:
            return each(fma, sums, _for_each_token_of_run(factors.values), biases)
        return each(add, sums, biases)

    @device_function
    def adjust(
        sums: WideFragment, panel: int, pair: int, row: int, tile: Tile, weights: Weights, tokens: Tokens
    ) -> WideFragment:
        panel += 2 * pair
        matrix = select(panel & weights.gated, weights.second, weights.first)
        column = int32((panel >> weights.gated) * config.panel_columns + RUN * (lane_index() & 3))
        if scales_tokens:
            token_scales = each(global_scale_of, (row, int32(row + _LOWER_ROW)), tile, tokens)
            matrix_scale = read_per_row(0, matrix.global_scales, tile.expert, 1, 1.0)
            factors = _TokenFactors(each(multiply, token_scales, matrix_scale))
        else:
            factors = _TokenFactors((float32(1), float32(1)))
        runs = _by_run(sums.values)
        runs = each(adjust_run, runs, offsets, column, factors, matrix.biases, tile.expert, weights.columns)
        return WideFragment(flatten(runs))

    @device_function
    def finish(sums: PanelPair, row: int, pair: int, tile: Tile, operands: Operands, results: Results) -> None:
        weights = operands.weights
        if scales_tokens or weights.first.biases.address | weights.second.biases.address:
            sums = each(adjust, sums, (0, 1), pair, row, tile, weights, operands.tokens)
        rows = int32(tile.first_row + row), int32(tile.first_row + row + _LOWER_ROW)
        live = row < tile.rows, row + _LOWER_ROW < tile.rows
        each(epilogue, runs_by_token(sums[0].values), runs_by_token(sums[1].values), rows, live, pair, weights, results)

    return finish
