"""What a warp does with its sums in a wide tile: 16 tokens by a pair of panels."""

from functools import cache
from typing import Any, NamedTuple, Protocol

from ptx.gemm.arguments import Operands, Outputs, PerRow, Results, Weights
from ptx.gemm.config import FRAGMENT_ROWS, PANEL_SCALES, GemmConfig
from ptx.gemm.epilogues import run_offsets
from ptx.gemm.fragments import RUN, WideFragment, by_eights, for_each_m_row, for_each_n_row, runs_by_token
from ptx.gemm.loaders.tokens import global_scale_of
from ptx.gemm.pipeline import Stage
from ptx.gemm.scheduler import Tile
from ptx.instructions.arithmetic import add, fma, multiply
from ptx.instructions.memory import load_float_if, load_shared_2_floats, load_shared_float
from ptx.instructions.threads import WARP, float_from_lane, lane_index, thread_index, transposed_in_quad
from ptx.language import (
    Floats,
    Operation,
    Whole,
    bits_of,
    device_function,
    each,
    flatten,
    float32,
    from_bits,
    in_groups_of,
    int32,
    repeated,
    select,
)

PanelPair = tuple[WideFragment, WideFragment]

_LOWER_ROW = 8  # A thread's second token is so many after its first.
_WITHIN_RUN = tuple(range(RUN))
_by_run = in_groups_of(2 * RUN)
_for_each_token_of_run = for_each_m_row(2 * RUN)


class ReadScales(Protocol):
    def __call__(self, stage: Stage, row: int, pair: int) -> PanelPair:
        """The product of the two float scales, for each sum. `row` is the thread's first."""


class GlobalScales(NamedTuple):
    """A warp's lanes share out the terms of a pair of panels: lane 16p + 4r + q has panel p's for run r of place q."""

    tokens: tuple[float, float]
    weights: Floats


class LoadGlobalScales(Protocol):
    def __call__(self, row: int, pair: int, tile: Tile, operands: Operands) -> GlobalScales:
        """A mainloop that has the registers calls this first, and so hides the wait."""


class Finish(Protocol):
    def __call__(
        self,
        sums: PanelPair,
        scales: GlobalScales,
        row: int,
        pair: int,
        tile: Tile,
        operands: Operands,
        results: Outputs,
    ) -> None:
        """Applies global scales and biases, and calls the epilogue for each of the thread's two rows."""


@device_function
def promote(sums: WideFragment, partial: Floats, scales: WideFragment) -> WideFragment:
    return WideFragment(each(fma, partial, scales.values, sums.values))


@device_function
def _as_if_permuted(sums: WideFragment) -> WideFragment:
    """MN-major weights cannot be permuted on their way in, so a quad's threads trade their sums instead."""
    traded = each(transposed_in_quad, by_eights(each(bits_of, sums.values)))
    return WideFragment(each(from_bits, flatten(by_eights(traded))))


def scale_reader(config: GemmConfig) -> ReadScales:
    for_each_token = for_each_m_row(config.panel_columns // 2)
    weight_scales = config.spec.weight_block_scales

    @device_function
    def read(stage: Stage, row: int, pair: int) -> PanelPair:
        address = stage.metadata() + config.shared.token_scales + 4 * row
        token_scales = load_shared_float(address), load_shared_float(address + 4 * _LOWER_ROW)
        if not weight_scales:
            return WideFragment(for_each_token(token_scales)), WideFragment(for_each_token(token_scales))
        first, second = load_shared_2_floats(stage.metadata() + PANEL_SCALES + 8 * pair)
        return (
            WideFragment(for_each_token(each(multiply, token_scales, first))),
            WideFragment(for_each_token(each(multiply, token_scales, second))),
        )

    @device_function
    def ones(stage: Stage, row: int, pair: int) -> PanelPair:
        scales = WideFragment(for_each_token((float32(1), float32(1))))
        return scales, scales

    return read if config.spec.token_block_scales else ones


@device_function
def _read_term(offset: int, address: int, stride: int, exists: bool, otherwise: float) -> float:
    return load_float_if(otherwise, address + offset * stride, exists)


@cache
def _adjuster(config: GemmConfig) -> tuple[LoadGlobalScales, Operation]:
    """`adjust(sums, scales, pair, tile, weights)` applies the global scales and biases."""
    offsets = run_offsets(config)
    scales_tokens = config.spec.token_global_scales
    is_scaled = scales_tokens or config.spec.weight_global_scales
    takes_terms = config.spec.weight_major == "K"  # The backward pass has no scales or biases.
    run_of = repeated(RUN)

    @device_function
    def share_out(
        tables: tuple[PerRow, PerRow], lane: int, pair: int, tile: Tile, weights: Weights, otherwise: float
    ) -> Floats:
        panel = int32(2 * pair + (lane >> 4))
        table = select(panel & weights.gated, tables[1], tables[0])
        column = int32((panel >> weights.gated) * config.panel_columns + RUN * (lane & 15))
        stride = int32(table.row_stride)
        address = table.address + tile.expert * table.expert_stride + column * stride
        exists = (table.address != 0) & (column < weights.columns)
        return each(_read_term, _WITHIN_RUN, address, stride, exists, otherwise)

    @device_function
    def load_scales(row: int, pair: int, tile: Tile, operands: Operands) -> GlobalScales:
        if not is_scaled:
            return GlobalScales((float32(1), float32(1)), run_of(float32(1)))
        weights = operands.weights
        tables = weights.first.global_scales, weights.second.global_scales
        of_weights = share_out(tables, lane_index(), pair, tile, weights, 1.0)
        if not scales_tokens:
            return GlobalScales((float32(1), float32(1)), of_weights)
        return GlobalScales(each(global_scale_of, (row, int32(row + _LOWER_ROW)), tile, operands.tokens), of_weights)

    @device_function
    def for_each_sum(terms: Floats, offset: int, panel: int) -> Floats:
        return for_each_n_row(each(float_from_lane, terms, 16 * panel + offset // RUN + (lane_index() & 3)))

    @device_function
    def adjust_run(
        sums: Floats, offset: int, panel: int, scales: GlobalScales, biases: Whole, is_biased: bool
    ) -> Floats:
        if not is_scaled:
            return each(add, sums, for_each_sum(biases.items, offset, panel))
        factors = for_each_sum(scales.weights, offset, panel)
        if scales_tokens:
            factors = each(multiply, _for_each_token_of_run(scales.tokens), factors)
        if is_biased:
            return each(fma, sums, factors, for_each_sum(biases.items, offset, panel))
        return each(multiply, sums, factors)

    @device_function
    def adjust_panel(
        sums: WideFragment, panel: int, scales: GlobalScales, biases: Whole, is_biased: bool
    ) -> WideFragment:
        return WideFragment(flatten(each(adjust_run, _by_run(sums.values), offsets, panel, scales, biases, is_biased)))

    @device_function
    def adjust(sums: PanelPair, scales: GlobalScales, pair: int, tile: Tile, weights: Weights) -> PanelPair:
        if not takes_terms:
            return sums
        if weights.first.biases.address | weights.second.biases.address:
            lane = thread_index() & WARP - 1  # Or the compiler keeps the scales' columns all through the mainloop.
            biases = share_out((weights.first.biases, weights.second.biases), lane, pair, tile, weights, -0.0)
            return each(adjust_panel, sums, (0, 1), scales, Whole(biases), True)
        return each(adjust_panel, sums, (0, 1), scales, Whole(scales.weights), False) if is_scaled else sums

    return load_scales, adjust


def finisher(config: GemmConfig, epilogue: Any, takes_fragments: bool = False) -> tuple[LoadGlobalScales, Finish]:
    load_scales, adjust = _adjuster(config)
    permuted = config.permuted
    by_group = config.spec.ragged == "K"

    @device_function
    def finish(
        sums: PanelPair, scales: GlobalScales, row: int, pair: int, tile: Tile, operands: Operands, results: Outputs
    ) -> None:
        weights = operands.weights
        if not permuted:
            sums = each(_as_if_permuted, sums)
        if by_group:
            results = Results(results.address + tile.group * results.part_stride, *results[1:])
        sums = adjust(sums, scales, pair, tile, weights)
        rows = int32(tile.first_row + row), int32(tile.first_row + row + _LOWER_ROW)
        live = row < tile.rows, row + _LOWER_ROW < tile.rows
        each(epilogue, runs_by_token(sums[0].values), runs_by_token(sums[1].values), rows, live, pair, weights, results)

    @device_function
    def finish_fragments(
        sums: PanelPair, scales: GlobalScales, row: int, pair: int, tile: Tile, operands: Operands, results: Outputs
    ) -> None:
        weights = operands.weights
        epilogue(adjust(sums, scales, pair, tile, weights), int32(row // FRAGMENT_ROWS), tile, weights, results)

    return load_scales, finish_fragments if takes_fragments else finish
