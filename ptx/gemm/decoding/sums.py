"""Which rows of weights a thread decodes, and what it does with their sums.

A warp may read any rows of a stage, so a thread takes neighbours: those that one store can write for a token. In a
tile of two panels, each of its fragments has a row of the first and the same row of the second.
"""

from collections.abc import Callable
from typing import NamedTuple

from ptx.gemm.arguments import Operands, Results, Weights
from ptx.gemm.config import GemmConfig
from ptx.gemm.epilogues import DecodedEpilogue
from ptx.gemm.fragments import by_token
from ptx.gemm.scheduler import Tile
from ptx.gemm.tables import read_per_row
from ptx.instructions.arithmetic import fma
from ptx.instructions.threads import lane_index
from ptx.language import Floats, Words, device_function, each, float32, in_groups_of, int32, select

_GROUP = 16  # Tokens that one branch skips.
_TOKENS_OF_LANE = (0, 1, 8, 9)  # In such a group.


class DecodedFragments(NamedTuple):
    """The values of a `SwappedFragment`, for each 64 rows of weights that the warpgroup has."""

    values: tuple[Floats, ...]


class Terms(NamedTuple):
    """For each of a thread's rows."""

    factors: Floats
    biases: Floats


def row_chooser(config: GemmConfig) -> Callable[[int], Words]:
    """`rows_of(warp)` gives the thread's upper and lower row of each fragment, counted in the tile."""
    in_a_panel = 2 * config.shape.fragments // config.panels
    slots = range(2 * config.shape.fragments)
    offsets = tuple(slot % config.panels * config.panel_columns + slot // config.panels for slot in slots)

    @device_function
    def shifted(offset: int, first: int) -> int:
        return int32(first + offset)

    @device_function
    def rows_of(warp: int) -> Words:
        return each(shifted, offsets, (8 * warp + (lane_index() >> 2)) * in_a_panel)

    return rows_of


def finisher(config: GemmConfig, epilogue: DecodedEpilogue) -> tuple[Callable[..., Terms], Callable[..., None]]:
    """`load_terms(rows, tile, weights)`, and `finish(sums, terms, rows, tile, operands, results)`."""
    group = min(config.shape.rows, _GROUP)
    firsts = tuple(range(0, config.shape.rows, group))
    token_offsets = _TOKENS_OF_LANE[: group // 4]
    sums_by_token = by_token(config.shape.fragments, len(token_offsets))
    in_pairs = in_groups_of(2)
    is_scaled = config.spec.weight_global_scales

    @device_function
    def place_of(row: int, tile: Tile, weights: Weights) -> tuple[int, int]:
        """The row's matrix, and its column of the result."""
        second = config.panels > 1 and row >= config.panel_columns
        panel = tile.column_tile * config.panels + second
        column = ((panel >> weights.gated) - second) * config.panel_columns + row
        return int32(panel & weights.gated), int32(column)

    @device_function
    def load_factor(row: int, tile: Tile, weights: Weights) -> float:
        if not is_scaled:
            return float32(1)
        matrix, column = place_of(row, tile, weights)
        table = select(matrix, weights.second.global_scales, weights.first.global_scales)
        return read_per_row(column, table, tile.expert, weights.columns, 1.0)

    @device_function
    def load_bias(row: int, tile: Tile, weights: Weights) -> float:
        matrix, column = place_of(row, tile, weights)
        table = select(matrix, weights.second.biases, weights.first.biases)
        return read_per_row(column, table, tile.expert, weights.columns, -0.0)

    @device_function
    def load_terms(rows: Words, tile: Tile, weights: Weights) -> Terms:
        factors = each(load_factor, rows, tile, weights)
        return Terms(factors, each(load_bias, rows, tile, weights) if config.early_terms else factors)

    @device_function
    def finish_token(sums: Floats, offset: int, terms: Terms, address: int, stride: int, rows_left: int) -> None:
        totals = in_pairs(each(fma, sums, terms.factors, terms.biases))
        epilogue(totals, address + offset * stride, offset < rows_left)

    @device_function
    def finish_group(
        sums: tuple[Floats, ...], first: int, terms: Terms, address: int, stride: int, rows_left: int, tile: Tile
    ) -> None:
        if first < tile.rows:
            each(finish_token, sums, token_offsets, terms, address + first * stride, stride, int32(rows_left - first))

    @device_function
    def finish(
        sums: DecodedFragments, terms: Terms, rows: Words, tile: Tile, operands: Operands, results: Results
    ) -> None:
        if not config.early_terms:
            terms = Terms(terms.factors, each(load_bias, rows, tile, operands.weights))
        matrix, column = place_of(rows[0], tile, operands.weights)
        token = int32(2 * (lane_index() & 3))
        address = results.address + (tile.first_row + token) * results.row_stride
        address += matrix * results.part_stride + 2 * column
        rows_left = select(column < operands.weights.columns, int32(tile.rows - token), 0)
        each(finish_group, sums_by_token(sums.values), firsts, terms, address, results.row_stride, rows_left, tile)

    return load_terms, finish
