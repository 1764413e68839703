"""Decoding in two launches, token by token. Both read the router's choice on the GPU.

A block's warps share out the segments of K and leave their sums in shared memory, where one warp adds them in order.
"""

from collections.abc import Callable
from typing import Any

from emulate.activations import Resolved
from numoe.ops.fma.layout import TILE
from numoe.ops.fma.operands import GateAndUp, Matrix, Sizes, Slots, Team
from numoe.ops.fma.slots import biased, expert_of, read_slots, segments_of, with_shared, write_value
from numoe.ops.fma.streams import SEGMENT_BYTES, Stream, segment_sums, stage_segment, strips_of
from numoe.ops.formulas import activation_function
from numoe.ops.operands import Rows, Table
from ptx.gemm.arguments import Indices
from ptx.instructions.arithmetic import add, fma, quotient, smaller
from ptx.instructions.memory import load_shared_float, store_shared_float
from ptx.instructions.threads import (
    block_index,
    float_from_lane,
    from_lane,
    lane_index,
    let_next_kernel_start,
    sync_block,
    sync_warp,
    wait_for_previous_kernel,
    warp_index,
)
from ptx.language import Operation, device_function, each, float32, int32, shared_memory


def shared_bytes(team: Team, sums: int) -> int:
    """A staged segment for each warp, and so many sums for each lane."""
    return team.warps * SEGMENT_BYTES + sums * 4 * TILE


def _items(stream: Stream, team: Team) -> tuple[Operation, Operation]:
    """An *item* is a segment of one slot."""
    sums_of, matrices, staged_bytes = segment_sums(stream, team), stream.matrices, team.warps * SEGMENT_BYTES
    each_matrix = tuple(range(matrices))

    @device_function
    def place_of(matrix: int, item: int) -> int:
        return int32(shared_memory() + staged_bytes + 4 * ((item * matrices + matrix) * TILE + lane_index()))

    @device_function
    def sum_item(address: Any, x: Rows, row: int, segment: int, sizes: Sizes, item: int) -> None:
        staged = int32(shared_memory() + warp_index() * SEGMENT_BYTES)
        stage_segment(x, row, segment, sizes.columns, staged)
        sync_warp()
        (sums,) = sums_of((address,), strips_of(segment, sizes.columns), sizes.distance, staged, 1)
        sync_warp()
        each(store_shared_float, each(place_of, each_matrix, item), sums)

    @device_function
    def total_of(matrix: int, first_item: int, segments: int) -> float:
        total = float32(0)
        for item in range(first_item, first_item + segments):
            total = add(total, load_shared_float(place_of(matrix, item)))
        return total

    return sum_item, total_of


def gate_and_up(stream: Stream, activation: Resolved, team: Team) -> Callable[..., None]:
    (sum_item, total_of), (locate, prefetch, *_) = _items(stream, team), stream
    activate, warps = activation_function(activation), team.warps

    def kernel(both: GateAndUp, sizes: Sizes, x: Rows, ids: Indices, slots: int, hidden: Table) -> None:
        """A block takes one tile for one slot. Blocks that run together take one tile, and so share it in L2."""
        tile = quotient(block_index(), slots)
        slot = int32(block_index() - tile * slots)
        token, warp, segments = quotient(slot, ids.width), warp_index(), segments_of(sizes.columns)
        wait_for_previous_kernel()
        let_next_kernel_start()  # Only now, so that it can read the routing before its own wait.
        expert = from_lane(expert_of(ids, token, int32(slot - token * ids.width)), 0)
        if expert < 0:
            return
        segment = warp
        while segment < segments:
            address = locate(both, expert, tile, segment)
            prefetch(address, int32(0), smaller(sizes.distance, strips_of(segment, sizes.columns)))
            sum_item(address, x, token, segment, sizes, segment)
            segment = int32(segment + warps)
        sync_block()
        if warp == 0:
            row = int32(tile * TILE + lane_index())
            gate, up = each(biased, each(total_of, (0, 1), 0, segments), (both.gate, both.up), expert, row)
            write_value(activate(gate, up), hidden, slot, row)

    return kernel


def down_and_sum(stream: Stream, team: Team) -> Callable[..., None]:
    (sum_item, total_of), (locate, prefetch, *_), warps = _items(stream, team), stream, team.warps

    def kernel(down: Matrix, sizes: Sizes, hidden: Rows, slots: Slots, tokens: int, out: Table) -> None:
        """A block takes one tile for all the slots of one token."""
        tile, segments = quotient(block_index(), tokens), segments_of(sizes.columns)
        token = int32(block_index() - tile * tokens)
        experts, weights = read_slots(slots, token)
        item = warp = warp_index()
        while item < slots.ids.width * segments:
            slot = quotient(item, segments)
            expert, segment = from_lane(experts, slot), int32(item - slot * segments)
            if expert >= 0:
                address = locate(down, expert, tile, segment)
                prefetch(address, int32(0), smaller(sizes.distance, strips_of(segment, sizes.columns)))
                wait_for_previous_kernel()
                sum_item(address, hidden, int32(token * slots.ids.width + slot), segment, sizes, item)
            item = int32(item + warps)
        wait_for_previous_kernel()
        let_next_kernel_start()
        sync_block()
        if warp == 0:
            row, total = int32(tile * TILE + lane_index()), float32(0)
            for slot in range(slots.ids.width):
                expert, weight = from_lane(experts, slot), float_from_lane(weights, slot)
                if expert >= 0:
                    total = fma(weight, biased(total_of(0, slot * segments, segments), down, expert, row), total)
            write_value(with_shared(total, slots, token, row), out, token, row)

    return kernel
