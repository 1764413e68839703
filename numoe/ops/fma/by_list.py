"""Batches, by each expert's list of requests: a strip is decoded once for several tokens.

The tile scheduler numbers the work from the sorted offsets, on the GPU. A block takes some requests of one expert,
and each of its warps takes its own tiles through all of K.
"""

from collections.abc import Callable
from typing import Any

from emulate.activations import Resolved
from numoe.ops.fma.layout import TILE
from numoe.ops.fma.operands import GateAndUp, Matrix, Sizes, Slots, Team
from numoe.ops.fma.slots import (
    biased,
    place_of_thread,
    read_float,
    read_slots,
    segments_of,
    with_shared,
    write_value,
)
from numoe.ops.fma.streams import SEGMENT_BYTES, Stream, segment_sums, stage_segment, strips_of
from numoe.ops.formulas import activation_function
from numoe.ops.operands import Rows, Table
from ptx.device import Pointer
from ptx.gemm.arguments import Groups
from ptx.gemm.scheduler import Tile, start_schedule
from ptx.instructions.arithmetic import add, fma, quotient, smaller
from ptx.instructions.memory import load_int_if, store_float_if
from ptx.instructions.threads import (
    float_from_lane,
    from_lane,
    lane_index,
    let_next_kernel_start,
    sync_block,
    wait_for_previous_kernel,
    warp_index,
)
from ptx.language import (
    Operation,
    Whole,
    arrangement,
    device_function,
    each,
    float32,
    fold,
    int32,
    select,
    shared_memory,
)

_SLOTS_AT_ONCE = 8
_BATCH = tuple(range(_SLOTS_AT_ONCE))


def shared_bytes(team: Team) -> int:
    return team.tokens * SEGMENT_BYTES


@device_function
def _add_each(totals: Any, sums: Any) -> Any:
    return each(add, totals, sums)


@device_function
def _nth_tile(offset: int, first: int, tiles: int) -> int:
    """Past the last tile, a warp repeats that one, and so writes the same values twice."""
    return smaller(first + offset, tiles - 1)


@device_function
def _plain(sums: Any, matrix: Matrix, expert: int, row: int) -> float:
    return biased(sums[0], matrix, expert, row)


def _activated(activation: Resolved) -> Operation:
    activate = activation_function(activation)

    @device_function
    def result(sums: Any, both: GateAndUp, expert: int, row: int) -> float:
        return activate(biased(sums[0], both.gate, expert, row), biased(sums[1], both.up, expert, row))

    return result


def product(stream: Stream, activation: Resolved | None, team: Team) -> Callable[..., None]:
    """The product with one matrix, or the activation of those with gate and up."""
    (locate, prefetch, *_, count), (warps, _, height, most_tokens, _) = stream, team
    weights_type, result_of = (Matrix, _plain) if activation is None else (GateAndUp, _activated(activation))
    sums_of, zeros = segment_sums(stream, team), arrangement([[0] * (height * count)] * most_tokens)
    by_tile = arrangement([list(range(tile * count, (tile + 1) * count)) for tile in range(height)])
    each_token, offsets, span = tuple(range(most_tokens)), tuple(range(height)), warps * height

    @device_function
    def write_tile(sums: Any, tile: int, weights: Any, expert: int, address: int) -> None:
        row = int32(tile * TILE + lane_index())
        store_float_if(address + 4 * row, result_of(sums, weights, expert, row), True)

    @device_function
    def write(sums: Any, token: int, weights: Any, work: Tile, tiles: Whole, out: Table) -> None:
        if token < work.rows:
            address = out.address + (work.first_row + token) * out.row_stride
            each(write_tile, by_tile(sums), tiles.items, weights, work.expert, address)

    @device_function
    def multiply(weights: Any, sizes: Sizes, x: Rows, sources: int, work: Tile, out: Table) -> None:
        warp, request = warp_index(), int32(work.first_row + lane_index())
        requests = load_int_if(request, sources + 4 * request, (sources != 0) & (lane_index() < work.rows))
        first_tile, totals, segment = int32(work.column_tile * span + warp * height), zeros(float32(0)), int32(0)
        tiles, busy = each(_nth_tile, offsets, first_tile, sizes.tiles), first_tile < sizes.tiles
        while segment < segments_of(sizes.columns):
            addresses, strips = each(locate, weights, work.expert, tiles, segment), strips_of(segment, sizes.columns)
            each(prefetch, addresses, int32(0), select(busy, smaller(sizes.distance, strips), 0))
            sync_block()
            token = warp
            while token < work.rows:
                staged = int32(shared_memory() + token * SEGMENT_BYTES)
                stage_segment(x, from_lane(requests, token), segment, sizes.columns, staged)
                token = int32(token + warps)
            sync_block()
            if busy:
                totals = each(_add_each, totals, sums_of(addresses, strips, sizes.distance, shared_memory(), work.rows))
            segment = int32(segment + 1)
        if busy:
            each(write, totals, each_token, weights, work, Whole(tiles), out)

    def kernel(weights: Any, sizes: Sizes, x: Rows, sources: Pointer, groups: Groups, out: Table) -> None:
        """Row r of `out` comes from row `sources[r]` of x, or from row r where there are no sources."""
        schedule = start_schedule(most_tokens, quotient(sizes.tiles + span - 1, span))
        wait_for_previous_kernel()
        let_next_kernel_start()
        while True:
            schedule, work = schedule.advance(groups)
            if work.rows <= 0:
                return
            multiply(weights, sizes, x, sources, work, out)

    kernel.__annotations__["weights"] = weights_type
    return kernel


@device_function
def _fetch(offset: int, first: int, positions: int, rows: Table, column: int) -> tuple[float, bool]:
    position = from_lane(positions, first + offset)
    return (read_float(rows, position, column) if position >= 0 else float32(0)), position >= 0


@device_function
def _add_slot(total: float, fetched: Any, offset: int, first: int, weights: float) -> float:
    value, there = fetched
    return select(there, fma(float_from_lane(weights, first + offset), value, total), total)


def sum_slots(rows: Table, slots: Slots, columns: int, out: Table) -> None:
    """A thread takes one column of one token. `slots.ids` are the slots' positions among the float32 rows."""
    token, column = place_of_thread(columns)
    wait_for_previous_kernel()
    let_next_kernel_start()
    if column < columns:  # Whole warps, as there is a multiple of 32.
        (positions, weights), total = read_slots(slots, token), float32(0)
        for first in range(0, slots.ids.width, _SLOTS_AT_ONCE):
            total = fold(_add_slot, total, each(_fetch, _BATCH, first, positions, rows, column), _BATCH, first, weights)
        write_value(with_shared(total, slots, token, column), out, token, column)
