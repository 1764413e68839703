"""The scatter, which pulls: a warp reads a token's slot outputs, weights them in slot order and writes the sum once."""

from typing import NamedTuple, TypeAlias

from emulate.integers import ceil_div
from numoe.arrays.tensor import FLOAT32, Tensor
from numoe.ops.arguments import DenseRows, StridedMatrix, check_rows, dense_rows, strided_matrix
from numoe.ops.compiled import KernelDefinition, compiled, compiled_as_is
from numoe.ops.fragments import RUN, FloatGrid, FloatRun
from numoe.ops.grids import THREADS as FLOAT_THREADS
from numoe.ops.grids import count_blocks_by_value, place_of_value
from numoe.ops.program import Program, pointer
from numoe.ops.slots import NO_SHARED_OUTPUT, SharedOutput, TokenSlots, read_slots, token_slots, with_shared
from numoe.ops.values import read_float, read_run, read_value, write_run, write_value
from ptx.device import Pointer
from ptx.gemm.arguments import Indices
from ptx.gemm.tables import read_index
from ptx.instructions.arithmetic import UNPACK, fma, lowest_bit, quotient
from ptx.instructions.memory import load_float_if, stream_4_words_if
from ptx.instructions.threads import (
    WARP,
    ballot,
    block_index,
    float_from_lane,
    from_lane,
    lane_index,
    let_next_kernel_start,
    wait_for_previous_kernel,
    warp_index,
)
from ptx.language import Words, device_function, each, flatten, float32, fold, int32, repeated, select
from ptx.targets import Target

_THREADS = 128
_WARPS = _THREADS // WARP
_WARP_COLUMNS = RUN * WARP  # With one run for each lane.
_WARPS_TO_FILL_AN_SM = 32
# Slots at once, and runs: a lane has their product of loads in flight. Sparse routing wants many runs.
_FEW_TOKENS = 8, 1
_MANY_TOKENS = 2, 4
_FLOAT_SLOTS_AT_ONCE = 8
_FLOAT_SLOTS = tuple(range(_FLOAT_SLOTS_AT_ONCE))

_PackedRuns: TypeAlias = tuple[Words, ...]


class SharedSlot(NamedTuple):
    """The shared expert's outputs, if they have an address, and each token's weight for them, which is 1 if absent."""

    rows: DenseRows
    weights: Pointer


def scatter(
    program: Program,
    rows: Tensor,
    positions: Indices,
    weights: Tensor | None,
    out: Tensor,
    shared: SharedOutput = NO_SHARED_OUTPUT,
    *,
    by_slot: bool = False,
) -> None:
    """With `by_slot`, for 16-bit rows, `positions` are expert ids and slot s has its output in row s.

    Without weights, each is 1.
    """
    tokens, columns = out.shape
    arch = program.device.arch
    if rows.dtype == FLOAT32:
        assert not by_slot
        operands = strided_matrix(rows), token_slots(positions, weights, shared), columns, strided_matrix(out)
        return program.launch(_scatter_floats(arch), count_blocks_by_value(tokens, columns), *operands)
    assert shared.logits is None
    check_rows("rows", rows)
    check_rows("out", out)
    fills_gpu = tokens * columns >= _WARPS_TO_FILL_AN_SM * program.device.multiprocessors * _WARP_COLUMNS
    slots_at_once, runs = _MANY_TOKENS if fills_gpu else _FEW_TOKENS
    blocks = ceil_div(tokens * ceil_div(columns, runs * _WARP_COLUMNS), _WARPS)
    last = SharedSlot(dense_rows(shared.rows), pointer(shared.weights))
    arguments = dense_rows(rows), positions, by_slot, strided_matrix(weights), last, dense_rows(out), tokens, columns
    program.launch(_scatter_runs(arch, rows.dtype.name, slots_at_once, runs, weights is not None), blocks, *arguments)


@device_function
def _without_lowest(slots: int, index: int, count: int) -> int:
    return select(index < count, int32(slots & slots - 1), slots)


@device_function
def _fetch_run(offset: int, address: int, columns_left: int) -> Words:
    """Rows that have been read must not push out of L2 those that GEMM 2 left there."""
    zero = int32(0)
    return stream_4_words_if((zero, zero, zero, zero), address + 2 * offset, offset < columns_left)


@device_function
def _add_shared(
    sums: FloatRun, offset: int, rows: DenseRows, weight: float, token: int, column: int, columns: int
) -> FloatRun:
    return each(fma, weight, read_run(rows, token, column + offset), sums) if column + offset < columns else sums


@device_function
def _write(run: FloatRun, offset: int, out: DenseRows, token: int, column: int, columns: int) -> None:
    write_run(run, out, token, column + offset, column + offset < columns)


@compiled
def _scatter_runs(target: Target, dtype: str, slots_at_once: int, runs: int, weighted: bool) -> KernelDefinition:
    unpack = UNPACK[dtype]
    span = runs * _WARP_COLUMNS  # The columns of one token that a warp takes.
    offsets = tuple(range(0, span, _WARP_COLUMNS))
    batch = tuple(range(slots_at_once))
    sums_of = repeated(runs, RUN)

    @device_function
    def fetch(slot: int, position: int, rows: DenseRows, column: int, columns: int) -> _PackedRuns:
        address = rows.address + from_lane(position, slot) * rows.stride + 2 * column
        return each(_fetch_run, offsets, address, select(slot >= 0, int32(columns - column), 0))

    @device_function
    def nth_slot(count: int, slots: int) -> int:
        return lowest_bit(fold(_without_lowest, slots, batch, count))

    @device_function
    def add_run(sums: FloatRun, words: Words, weight: float) -> FloatRun:
        return each(fma, weight, flatten(each(unpack, words)), sums)

    @device_function
    def add_slot(sums: FloatGrid, slot: int, words: _PackedRuns, weight: float) -> FloatGrid:
        # A missing slot adds -0 * 0, which leaves every sum as it is.
        return each(add_run, sums, words, select(slot >= 0, float_from_lane(weight, slot), -0.0))

    def kernel(
        rows: DenseRows,
        positions: Indices,
        by_slot: int,
        weights: StridedMatrix,
        shared: SharedSlot,
        out: DenseRows,
        tokens: int,
        columns: int,
    ) -> None:
        """Positions and weights are read early: they must be complete once the previous kernel lets this start."""
        let_next_kernel_start()
        spans = quotient(columns + span - 1, span)
        item = int32(block_index() * _WARPS + warp_index())
        lane = lane_index()
        token = quotient(item, spans)
        column = int32((item - token * spans) * span + lane * RUN)
        if token >= tokens:
            return
        position = int32(-1)
        weight = float32(0)
        if lane < positions.width:
            position = read_index(positions, token, lane)
            weight = read_value(weights, token, lane) if weighted else float32(1)
        slots = ballot(position >= 0)
        position = select(by_slot, int32(token * positions.width + lane), position)
        wait_for_previous_kernel()

        sums = sums_of(float32(0))
        while slots != 0:
            taken = each(nth_slot, batch, slots)
            sums = fold(add_slot, sums, taken, each(fetch, taken, position, rows, column, columns), weight)
            slots = fold(_without_lowest, slots, batch, slots_at_once)
        if shared.rows.address != 0:
            weight = load_float_if(1.0, shared.weights + 4 * token, shared.weights != 0)
            sums = each(_add_shared, sums, offsets, shared.rows, weight, token, column, columns)
        each(_write, sums, offsets, out, token, column, columns)

    return KernelDefinition(kernel, _THREADS, "scatter")


@device_function
def _fetch_float(offset: int, first: int, positions: int, rows: StridedMatrix, column: int) -> tuple[float, bool]:
    position = from_lane(positions, first + offset)
    return (read_float(rows, position, column) if position >= 0 else float32(0)), position >= 0


@device_function
def _add_float(total: float, fetched: tuple[float, bool], offset: int, first: int, weights: float) -> float:
    value, there = fetched
    return select(there, fma(float_from_lane(weights, first + offset), value, total), total)


@compiled_as_is(FLOAT_THREADS, "gguf_sum_slots")
def _scatter_floats(rows: StridedMatrix, slots: TokenSlots, columns: int, out: StridedMatrix) -> None:
    """A thread takes one column of one token. `slots.ids` are the slots' positions among the rows."""
    token, column = place_of_value(columns)
    wait_for_previous_kernel()
    let_next_kernel_start()
    if column < columns:  # Whole warps, as there is a multiple of 32.
        positions, weights = read_slots(slots, token)
        total = float32(0)
        for first in range(0, slots.ids.width, _FLOAT_SLOTS_AT_ONCE):
            fetched = each(_fetch_float, _FLOAT_SLOTS, first, positions, rows, column)
            total = fold(_add_float, total, fetched, _FLOAT_SLOTS, first, weights)
        write_value(with_shared(total, slots, token, column), out, token, column)
