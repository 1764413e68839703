"""What a warp does with its sums in a swap-AB tile: 16 rows of weights by all the tokens."""

from typing import Any, NamedTuple, Protocol

from ptx.gemm.arguments import Operands, Results, Tokens, Weights
from ptx.gemm.config import FRAGMENT_ROWS, PANEL_SCALES, GemmConfig
from ptx.gemm.epilogues import SumPlace, SwappedEpilogue
from ptx.gemm.fragments import SwappedFragment, for_each_m_row, for_each_n_row
from ptx.gemm.layout import weight_row
from ptx.gemm.loaders.tokens import global_scale_of
from ptx.gemm.pipeline import Stage
from ptx.gemm.scheduler import Tile
from ptx.gemm.tables import read_per_row
from ptx.instructions.arithmetic import fma, multiply
from ptx.instructions.memory import load_shared_2_floats, load_shared_float
from ptx.instructions.operand_types import SWIZZLE_BYTES
from ptx.instructions.threads import lane_index
from ptx.language import Floats, Words, device_function, each, float32, int32, repeated, select


class ReadSwappedScales(Protocol):
    def __call__(self, k_block: int, stage: Stage, bytes_left: int) -> SwappedFragment:
        """The product of the two float scales, for each sum."""


class LoadTerms(Protocol):
    def __call__(self, tile: Tile, fragment: int, operands: Operands) -> Any:
        """Runs before the mainloop, and may start the loads of global scales and biases. Fragments count along M."""


class FinishSwapped(Protocol):
    def __call__(self, sums: SwappedFragment, terms: Any, tile: Tile, operands: Operands, results: Results) -> None:
        """Applies the terms, and calls the epilogue for each sum."""


class _Terms(NamedTuple):
    """For each sum."""

    columns: Words
    factors: Floats
    biases: Floats


@device_function
def promote(sums: SwappedFragment, partial: Floats, scales: SwappedFragment) -> SwappedFragment:
    return SwappedFragment(each(fma, partial, scales.values, sums.values))


def scale_reader(config: GemmConfig) -> ReadSwappedScales:
    tile_rows = config.shape.rows
    row_groups = tuple(range(0, tile_rows, 8))
    for_each_sum = repeated(tile_rows // 2)

    @device_function
    def scale_pair(row_group: int, address: int, weight_scale: float) -> Floats:
        return each(multiply, load_shared_2_floats(address + 4 * row_group), weight_scale)

    @device_function
    def read(k_block: int, stage: Stage, bytes_left: int) -> SwappedFragment:
        # A k-block past the end adds 0 * -0, which leaves every sum as it is, even -0.
        weight_scale = load_shared_float(stage.metadata() + PANEL_SCALES + 4 * k_block)
        weight_scale = select(k_block * SWIZZLE_BYTES < bytes_left, weight_scale, -0.0)
        address = stage.metadata() + config.shared.token_scales + 4 * (k_block * tile_rows + 2 * (lane_index() & 3))
        return SwappedFragment(for_each_n_row(each(scale_pair, row_groups, int32(address), weight_scale)))

    @device_function
    def ones(k_block: int, stage: Stage, bytes_left: int) -> SwappedFragment:
        return SwappedFragment(for_each_sum(float32(1)))

    return read if config.spec.token_block_scales else ones


def finisher(config: GemmConfig, epilogue: SwappedEpilogue) -> tuple[LoadTerms, FinishSwapped]:
    permuted = config.permuted
    scales_tokens = config.spec.token_global_scales
    sum_indices = tuple(range(config.shape.rows // 2))
    token_offsets = tuple(first + second for first in range(0, config.shape.rows, 8) for second in range(2))
    for_each_column = for_each_m_row(len(sum_indices))

    @device_function
    def token_factor(offset: int, tile: Tile, tokens: Tokens) -> float:
        return global_scale_of(offset + 2 * (lane_index() & 3), tile, tokens)

    @device_function
    def load_terms(tile: Tile, fragment: int, operands: Operands) -> _Terms:
        weights = operands.weights
        first = (tile.column_tile >> weights.gated) * config.shape.columns + FRAGMENT_ROWS * fragment
        column = int32(first + (lane_index() >> 2))
        columns = each(weight_row, (column, int32(column + 8))) if permuted else (column, int32(column + 8))
        matrix = select(tile.column_tile & weights.gated, weights.second, weights.first)
        factors = for_each_column(each(read_per_row, columns, matrix.global_scales, tile.expert, weights.columns, 1.0))
        biases = each(read_per_row, columns, matrix.biases, tile.expert, weights.columns, -0.0)
        if scales_tokens:
            factors = each(multiply, for_each_n_row(each(token_factor, token_offsets, tile, operands.tokens)), factors)
        return _Terms(for_each_column(columns), factors, for_each_column(biases))

    @device_function
    def finish_one(total: float, index: int, column: int, tile: Tile, weights: Weights, results: Results) -> None:
        row = int32(8 * (index >> 2) + 2 * (lane_index() & 3) + (index & 1))
        live = (row < tile.rows) & (column < weights.columns)
        matrix = tile.column_tile & weights.gated
        epilogue(total, SumPlace(int32(tile.first_row + row), column, live, matrix, tile.group), results)

    @device_function
    def finish(sums: SwappedFragment, terms: _Terms, tile: Tile, operands: Operands, results: Results) -> None:
        totals = each(fma, sums.values, terms.factors, terms.biases)
        each(finish_one, totals, sum_indices, terms.columns, tile, operands.weights, results)

    @device_function
    def put_off(tile: Tile, fragment: int, operands: Operands) -> int:
        return fragment

    @device_function
    def load_and_finish(sums: SwappedFragment, terms: int, tile: Tile, operands: Operands, results: Results) -> None:
        finish(sums, load_terms(tile, terms, operands), tile, operands, results)

    return (load_terms, finish) if config.early_terms else (put_off, load_and_finish)
