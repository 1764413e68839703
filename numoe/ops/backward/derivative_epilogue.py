"""The first backward GEMM's epilogue. From the hidden values' gradient it gives all that the later kernels need."""

from typing import NamedTuple

from emulate.activations import ResolvedActivation
from emulate.activations.derivatives import derivatives_of
from emulate.layer.backward import PARTIAL_COLUMNS
from numoe.ops.elementary import add_across
from numoe.ops.formulas import activation_function
from numoe.ops.fragments import FloatRun
from numoe.ops.sigmoid_table import sigmoid_table
from ptx.device import Pointer
from ptx.gemm.arguments import Weights
from ptx.gemm.config import GemmConfig
from ptx.gemm.epilogues import Epilogue, HookedEpilogue
from ptx.gemm.fragments import QUAD_COLUMNS, RUN, Runs
from ptx.instructions.arithmetic import PACK, UNPACK, fma, multiply
from ptx.instructions.memory import load_4_words_if, load_float_if, store_4_words_if, store_float_if
from ptx.instructions.threads import lane_index
from ptx.language import (
    Floats,
    Whole,
    Words,
    arrangement,
    device_function,
    each,
    evens,
    flatten,
    float32,
    fold,
    int32,
    odds,
)

_ACROSS_QUAD = (2, 1)
_RUNS_OF_A_BLOCK = tuple(range(0, PARTIAL_COLUMNS, QUAD_COLUMNS))


class RowGradients(NamedTuple):
    """Dense tables with a row for each sorted row. P is I, rounded up to whole blocks of partial sums."""

    gate_and_up: Pointer  # [rows, 2I], as the forward pass kept them.
    factors: Pointer  # float32 [rows]: the routing weights.
    by_gate_and_up: Pointer  # [rows, 2P], with zeros after each I. This and the next two are written unless they are 0.
    weighted_hidden: Pointer  # [rows, I]
    partial_sums: Pointer  # float32 [rows, blocks], of the routing weight's gradient.


class _Row(NamedTuple):
    """A thread's part of a row. Offsets count columns from its first."""

    outputs: RowGradients
    number: int
    column: int
    live: bool
    width: int
    padded_width: int
    factor: float


class _Kept(NamedTuple):
    gate: Words
    up: Words


@device_function
def _add_product(total: float, first: float, second: float) -> float:
    return fma(first, second, total)


@device_function
def _address(table: Pointer, row_length: int, offset: int, row: _Row) -> int:
    return table + 2 * (row.number * row_length + row.column) + 2 * offset


@device_function
def _load_run(run: int, block: int, row: _Row) -> _Kept:
    address = _address(row.outputs.gate_and_up, 2 * row.width, block + run, row)
    zeros = int32(0), int32(0), int32(0), int32(0)
    live = row.live & (int32(row.column + block + run) < row.width)
    return _Kept(load_4_words_if(zeros, address, live), load_4_words_if(zeros, address + 2 * row.width, live))


def _sums_of_block(block: int) -> list[range]:
    """Run by run. A thread has a quarter of the columns."""
    return [range((block + run) // 4, (block + run) // 4 + RUN) for run in _RUNS_OF_A_BLOCK]


def derivative_epilogue(config: GemmConfig, activation: ResolvedActivation) -> Epilogue:
    pack = PACK[config.spec.result]
    unpack = UNPACK[config.spec.result]
    table = sigmoid_table(config) if activation == "silu" else None
    formulas = derivatives_of(activation)
    value_of, slope_by_gate, slope_by_up = (activation_function(each, table and table.look_up) for each in formulas)
    # Longer formulas, and fp16 before Hopper, leave registers for only one run's gate and up.
    loads_ahead = activation == "silu" and (config.spec.result != "float16" or config.target.specific)
    blocks_at_once = 2 if loads_ahead and config.mainloop == "wgmma" else 1
    pair_columns = 2 * config.panel_columns
    blocks = range(0, pair_columns, PARTIAL_COLUMNS)
    groups = tuple(tuple(blocks[first : first + blocks_at_once]) for first in range(0, len(blocks), blocks_at_once))
    by_group = arrangement([list(map(_sums_of_block, group)) for group in groups])

    @device_function
    def weighted(run: Floats, factor: float) -> Words:
        run = each(multiply, run, factor)
        return each(pack, evens(run), odds(run))

    @device_function
    def finish_run(total: float, by_hidden: FloatRun, kept: _Kept, run: int, block: int, row: _Row) -> float:
        outputs = row.outputs
        column = int32(row.column + block + run)
        by_gate: Words = int32(0), int32(0), int32(0), int32(0)
        by_up = by_gate
        if column < row.width:  # The branch also keeps the runs from needing registers all at once.
            gate = flatten(each(unpack, kept.gate))
            up = flatten(each(unpack, kept.up))
            hidden = each(value_of, gate, up)
            total = fold(_add_product, total, by_hidden, hidden)
            address = _address(outputs.weighted_hidden, row.width, block + run, row)
            store_4_words_if(address, weighted(hidden, row.factor), row.live & (outputs.weighted_hidden != 0))
            by_up = weighted(each(multiply, by_hidden, each(slope_by_up, gate, up)), row.factor)
            by_gate = weighted(each(multiply, by_hidden, each(slope_by_gate, gate, up)), row.factor)
        address = _address(outputs.by_gate_and_up, 2 * row.padded_width, block + run, row)
        live = row.live & (column < row.padded_width) & (outputs.by_gate_and_up != 0)
        store_4_words_if(address, by_gate, live)
        store_4_words_if(address + 2 * row.padded_width, by_up, live)
        return total

    @device_function
    def load_and_finish_run(total: float, by_hidden: FloatRun, run: int, block: int, row: _Row) -> float:
        return finish_run(total, by_hidden, _load_run(run, block, row), run, block, row)

    @device_function
    def load_block(block: int, row: _Row) -> Whole:
        return Whole(each(_load_run, _RUNS_OF_A_BLOCK, block, row))

    @device_function
    def finish_block(by_hidden: Runs, kept: Whole, block: int, row: _Row) -> None:
        if loads_ahead:
            total = fold(finish_run, float32(0), by_hidden, kept.items, _RUNS_OF_A_BLOCK, block, row)
        else:
            total = fold(load_and_finish_run, float32(0), by_hidden, _RUNS_OF_A_BLOCK, block, row)
        sums = row.outputs.partial_sums
        live = row.live & (int32(row.column + block) < row.width) & (sums != 0) & (lane_index() & 3 == 0)
        address = sums + 4 * (
            (row.number * row.padded_width + row.column) // PARTIAL_COLUMNS + block // PARTIAL_COLUMNS
        )
        store_float_if(address, fold(add_across, total, _ACROSS_QUAD), live)

    @device_function
    def finish_blocks(by_hidden: tuple[Runs, ...], some: Words, row: _Row) -> None:
        each(finish_block, by_hidden, each(load_block, some, row) if loads_ahead else Whole(some), some, row)

    @device_function
    def epilogue(
        first: Runs, second: Runs, row: int, live: bool, pair: int, weights: Weights, outputs: RowGradients
    ) -> None:
        padded_width = int32(weights.columns + PARTIAL_COLUMNS - 1 & -PARTIAL_COLUMNS)
        factor = load_float_if(0.0, outputs.factors + 4 * row, live)
        column = int32(pair * pair_columns + RUN * (lane_index() & 3))
        place = _Row(outputs, row, column, live, weights.columns, padded_width, factor)
        each(finish_blocks, by_group(first, second), groups, place)

    return HookedEpilogue(epilogue, start=table.fill) if table else epilogue
