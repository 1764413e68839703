"""Epilogues that store a GEMM's sums as they are, rounded to 16 bits or not at all."""

from typing import Any

from ptx.gemm.arguments import Results, Weights
from ptx.gemm.tiling import Tiling
from ptx.gemm.wide import runs_of
from ptx.instructions.arithmetic import PACK
from ptx.instructions.memory import store_4_words_if, store_float_if, store_half_if
from ptx.instructions.threads import lane_index
from ptx.language import Operation, arrangement, device_function, each, int32, select

evens, odds = arrangement([0, 2, 4, 6]), arrangement([1, 3, 5, 7])


def store_wide(tiling: Tiling, dtype: str) -> Operation:
    pack, panel_columns, runs = PACK[dtype], tiling.panel_columns, runs_of(tiling)

    @device_function
    def store_run(run: Any, offset: int, address: int, columns_left: int, live: bool) -> None:
        store_4_words_if(address + 2 * offset, each(pack, evens(run), odds(run)), live & (offset < columns_left))

    @device_function
    def epilogue(sums: Any, row: int, live: bool, pair: int, weights: Weights, results: Results) -> None:
        column = int32((2 * panel_columns * pair >> weights.gated) + 8 * (lane_index() & 3))
        address = results.address + row * results.row_stride + 2 * column
        each(store_run, sums[0], runs, address, int32(weights.columns - column), live)
        address += select(weights.gated, results.part_stride, 2 * panel_columns)
        column += select(weights.gated, 0, panel_columns)
        each(store_run, sums[1], runs, address, int32(weights.columns - column), live)

    return epilogue


def store_narrow(dtype: str) -> Operation:
    pack = PACK[dtype]

    @device_function
    def epilogue(total: float, row: int, column: int, live: bool, matrix: int, group: int, results: Results) -> None:
        address = results.address + row * results.row_stride + matrix * results.part_stride + 2 * column
        store_half_if(address, pack(total, total), live)

    return epilogue


@device_function
def store_segment(total: float, row: int, column: int, live: bool, matrix: int, group: int, results: Results) -> None:
    store_float_if(results.address + row * results.row_stride + group * results.part_stride + 4 * column, total, live)
