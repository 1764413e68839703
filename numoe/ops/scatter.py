"""The scatter, which pulls: a warp reads a token's slot outputs, weights them in slot order and writes the sum once."""

from collections.abc import Callable
from typing import Any

from numoe.ops.operands import LastSlot, Rows, Table
from numoe.ops.values import RUN, as_run, read_run, read_value, write_run
from ptx.gemm.arguments import Indices
from ptx.gemm.tables import read_index
from ptx.instructions.arithmetic import UNPACK, fma, lowest_bit, quotient
from ptx.instructions.memory import load_4_words_if, load_float_if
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
from ptx.language import arrangement, device_function, each, float32, fold, int32, select

THREADS = 128
WARPS = THREADS // WARP


def span_columns(runs: int) -> int:
    """The columns of one token that a warp takes."""
    return runs * RUN * WARP


def scatter(dtype: str, slots_at_once: int, runs: int) -> Callable[..., None]:
    """A lane has `slots_at_once * runs` loads in flight. Few tokens want many slots; sparse routing wants many runs."""
    unpack, span = UNPACK[dtype], span_columns(runs)
    offsets, batch = tuple(range(0, span, RUN * WARP)), tuple(range(slots_at_once))
    zeros = arrangement([[0] * RUN] * runs)

    @device_function
    def without_lowest(slots: int, index: int, count: int) -> int:
        return select(index < count, int32(slots & slots - 1), slots)

    @device_function
    def fetch_run(offset: int, address: int, columns_left: int) -> Any:
        zero = int32(0)
        return load_4_words_if((zero, zero, zero, zero), address + 2 * offset, offset < columns_left)

    @device_function
    def fetch(slot: int, position: int, rows: Rows, column: int, columns: int) -> Any:
        address = rows.address + from_lane(position, slot) * rows.stride + 2 * column
        return each(fetch_run, offsets, address, select(slot >= 0, int32(columns - column), 0))

    @device_function
    def nth_slot(count: int, slots: int) -> int:
        return lowest_bit(fold(without_lowest, slots, batch, count))

    @device_function
    def add_run(sums: Any, words: Any, weight: float) -> Any:
        return each(fma, weight, as_run(each(unpack, words)), sums)

    @device_function
    def add_slot(sums: Any, slot: int, words: Any, weight: float) -> Any:
        # A missing slot adds -0 * 0, which leaves every sum as it is.
        return each(add_run, sums, words, select(slot >= 0, float_from_lane(weight, slot), -0.0))

    @device_function
    def add_last(sums: Any, offset: int, rows: Rows, weight: float, token: int, column: int, columns: int) -> Any:
        return each(fma, weight, read_run(rows, token, column + offset), sums) if column + offset < columns else sums

    @device_function
    def write(run: Any, offset: int, out: Rows, token: int, column: int, columns: int) -> None:
        write_run(run, out, token, column + offset, column + offset < columns)

    def kernel(
        rows: Rows,
        positions: Indices,
        by_slot: int,
        weights: Table,
        last: LastSlot,
        out: Rows,
        tokens: int,
        columns: int,
    ) -> None:
        """With `by_slot`, `positions` are expert ids and a slot's output is in the row of the slot's own number.

        Positions and weights are read early: they must be complete before the previous kernel lets this one start.
        """
        let_next_kernel_start()
        spans, item, lane = (
            quotient(columns + span - 1, span),
            int32(block_index() * WARPS + warp_index()),
            lane_index(),
        )
        token = quotient(item, spans)
        column = int32((item - token * spans) * span + lane * RUN)
        if token >= tokens:
            return
        position, weight = int32(-1), float32(0)
        if lane < positions.width:
            position, weight = read_index(positions, token, lane), read_value(weights, token, lane)
        slots = ballot(position >= 0)
        position = select(by_slot, int32(token * positions.width + lane), position)
        wait_for_previous_kernel()

        sums = zeros(float32(0))
        while slots != 0:
            taken = each(nth_slot, batch, slots)
            sums = fold(add_slot, sums, taken, each(fetch, taken, position, rows, column, columns), weight)
            slots = fold(without_lowest, slots, batch, slots_at_once)
        if last.rows.address != 0:
            weight = load_float_if(1.0, last.weights + 4 * token, last.weights != 0)
            sums = each(add_last, sums, offsets, last.rows, weight, token, column, columns)
        each(write, sums, offsets, out, token, column, columns)

    return kernel
