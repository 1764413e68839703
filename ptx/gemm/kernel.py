"""The frame of a grouped GEMM: persistent blocks whose warps multiply, load tokens, or load weights, in that order.

With `segment_bytes`, group g sums only the g-th such stretch of K.
"""

from collections.abc import Callable

from ptx.gemm.arguments import Groups, Results, Tokens, Weights
from ptx.gemm.pipeline import Stage, open_ring, relay
from ptx.gemm.scheduler import Tile, start_schedule
from ptx.gemm.tiling import FULL_BARRIER, LANDED_BARRIER, TICKET, Tiling
from ptx.instructions import mbarrier, tma
from ptx.instructions.arithmetic import quotient, smaller
from ptx.instructions.memory import finish_copies, load_shared_int, store_shared_int, take_ticket_if
from ptx.instructions.threads import (
    WARP,
    elect_one,
    from_lane,
    lane_index,
    let_next_kernel_start,
    set_registers,
    sync_block,
    sync_threads,
    thread_index,
    wait_for_previous_kernel,
    warp_index,
)
from ptx.language import Operation, device_function, int32, nothing, shared_memory
from ptx.tensor_map import TensorMap


def stretch_finder(segment_bytes: int) -> Operation:
    """`start, end = find(tile, tokens)`, in bytes of the tokens' K."""

    @device_function
    def find(tile: Tile, tokens: Tokens) -> tuple[int, int]:
        if segment_bytes == 0:
            return int32(0), tokens.row_bytes
        return int32(tile.group * segment_bytes), smaller((tile.group + 1) * segment_bytes, tokens.row_bytes)

    return find


def ring_opener(tiling: Tiling, readers: int) -> Operation:
    """`stage = begin(warp, maps, groups)`, for the whole block. A stage is free after `readers` arrivals."""
    token_threads, sender = tiling.token_warps * WARP, tiling.consumer_warps + tiling.token_warps
    stages, operand_bytes, side_bytes = tiling.stages, tiling.operand_bytes, tiling.side_bytes
    full_barrier = FULL_BARRIER if tiling.relayed else LANDED_BARRIER

    @device_function
    def begin(warp: int, first_map: int, second_map: int, groups: Groups) -> Stage:
        zero, sides = int32(0), int32(stages * operand_bytes)
        stage = Stage(zero, zero, int32(stages), int32(operand_bytes), sides, int32(side_bytes), int32(full_barrier))
        if warp == sender:
            tma.prefetch_map(first_map)
            tma.prefetch_map(second_map)
            open_ring(stage, 2 + token_threads, readers)
        sync_block()
        if not groups.settled:
            wait_for_previous_kernel()
        let_next_kernel_start()
        return stage

    return begin


def register_trades(tiling: Tiling) -> tuple[Operation, Operation]:
    """`take()` is for the consumers, and `give()` for all other warps."""
    if tiling.registers is None:
        return nothing, nothing
    return set_registers("inc", tiling.registers[0]), set_registers("dec", tiling.registers[1])


def producers(tiling: Tiling, load_weights: Operation, load_tokens: Operation, segment_bytes: int) -> Operation:
    """`produce(stage, warp, maps, weights, tokens, groups)` fills the ring until the block has no more tiles."""
    tile_rows, panel_columns, panels, relayed = tiling.rows, tiling.panel_columns, tiling.panels, tiling.relayed
    consumers, sender = tiling.consumer_warps, tiling.consumer_warps + tiling.token_warps
    stretch_of_k, producer_threads = stretch_finder(segment_bytes), (tiling.token_warps + 1) * WARP

    @device_function
    def share(ticket: int, turn: int, stage: Stage, sends: bool) -> int:
        """The sender's ticket, for all producers. Two places take turns, so that one barrier is enough."""
        place = int32(shared_memory() + stage.first_side + turn * stage.side_bytes + TICKET)
        if sends and lane_index() == 0:
            store_shared_int(place, ticket)
        sync_threads(producer_threads)
        return from_lane(load_shared_int(place), 0)

    @device_function
    def produce(
        stage: Stage, warp: int, first_map: int, second_map: int, weights: Weights, tokens: Tokens, groups: Groups
    ) -> None:
        matrix_panels = quotient(weights.columns + panel_columns - 1, panel_columns)
        schedule = start_schedule(tile_rows, quotient((matrix_panels << weights.gated) + panels - 1, panels))
        turn = int32(0)
        if warp == sender:
            while True:
                schedule, tile = schedule.advance(groups)
                if tile.rows <= 0:
                    break
                start, end = stretch_of_k(tile, tokens)
                stage = load_weights(stage, tile, start, end, tokens, weights, first_map, second_map)
                if groups.counter != 0:
                    ticket = take_ticket_if(0, groups.counter, lane_index() == 0)
                    schedule, turn = schedule.with_ticket(share(ticket, turn, stage, True)), int32(turn ^ 1)
            stage.wait_empty()
            if elect_one():
                stage.announce(tile)
                mbarrier.arrive(stage.landed())
                mbarrier.arrive(stage.landed())
        elif warp < sender:
            while True:
                schedule, tile = schedule.advance(groups)
                wait_for_previous_kernel()
                if tile.rows <= 0:
                    break
                start, end = stretch_of_k(tile, tokens)
                stage = load_tokens(stage, tile, start, end, tokens, weights, int32(thread_index() - consumers * WARP))
                if groups.counter != 0:
                    schedule, turn = schedule.with_ticket(share(0, turn, stage, False)), int32(turn ^ 1)
            stage.wait_empty()
            mbarrier.arrive(stage.landed())
        elif relayed and warp == sender + 1 and elect_one():
            relay(stage)
        finish_copies()

    return produce


def gemm_in_registers(
    tiling: Tiling,
    load_weights: Operation,
    load_tokens: Operation,
    consume: Operation,
    segment_bytes: int,
    prepare: Operation = nothing,
) -> Callable[..., None]:
    """The consumers multiply: `stage = consume(stage, tile, bytes of K, warp, weights, tokens, results)`.

    All threads first call `prepare()`, which may fill shared memory beyond the ring.
    """
    consumers, stretch_of_k = tiling.consumer_warps, stretch_finder(segment_bytes)
    begin, produce = ring_opener(tiling, WARP * consumers), producers(tiling, load_weights, load_tokens, segment_bytes)
    take_registers, give_registers = register_trades(tiling)

    def kernel(
        first_map: TensorMap, second_map: TensorMap, weights: Weights, tokens: Tokens, groups: Groups, results: Results
    ) -> None:
        prepare()
        warp = warp_index()
        stage = begin(warp, first_map, second_map, groups)
        if warp < consumers:
            take_registers()
            tile = stage.wait_for_tile()
            while tile.rows > 0:
                start, end = stretch_of_k(tile, tokens)
                stage = consume(stage, tile, int32(end - start), warp, weights, tokens, results)
                tile = stage.wait_for_tile()
            return
        give_registers()
        produce(stage, warp, first_map, second_map, weights, tokens, groups)

    return kernel
