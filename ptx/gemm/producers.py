"""The warps that every GEMM has beside its consumers. Each walks the block's tiles, and loads its part of a stage."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from ptx.gemm import pairs
from ptx.gemm.arguments import ALL_INPUTS, Groups, Operands, Weights
from ptx.gemm.config import TICKET, GemmConfig
from ptx.gemm.loaders.choice import token_loader, weight_loader
from ptx.gemm.loaders.hooks import LoadTokens
from ptx.gemm.loaders.tokens import box_test
from ptx.gemm.pipeline import Ring, Stage, first_stage_of, open_ring, operand_ring
from ptx.gemm.ragged import ragged_axis
from ptx.gemm.scheduler import ONE_BLOCK, TWO_BLOCKS, Schedule, start_schedule
from ptx.instructions import mbarrier
from ptx.instructions.arithmetic import quotient
from ptx.instructions.memory import load_shared_int, store_shared_int
from ptx.instructions.threads import (
    WARP,
    block_index,
    from_lane,
    lane_index,
    let_next_kernel_start,
    sync_threads,
    thread_index,
    wait_for_previous_kernel,
)
from ptx.language import device_function, int32, shared_memory


class Producers(NamedTuple):
    operands: Any  # The type of the kernel's first parameter, which the loader chooses.
    open_pipeline: Callable[[int, Operands, Groups], Stage]  # For the whole block, given each thread's warp.
    schedule: Callable[[Weights], Schedule]
    weight_warp: Callable[[Stage, Schedule, Operands, Groups], None]
    token_warps: Callable[[Stage, Schedule, Operands, Groups], None]


@cache
def producers(config: GemmConfig, readers: int, prologue: LoadTokens | None = None) -> Producers:
    """A stage is free again after `readers` arrivals. A prologue takes the place of the tokens' loader."""
    warps = config.warps
    cluster = TWO_BLOCKS if config.paired else ONE_BLOCK
    first_stage = first_stage_of(operand_ring(config), config)
    comes_by_tma = box_test(config)
    row_groups, with_k_range, _ = ragged_axis(config.spec)
    operands_type, weight_arrivals, prefetch, load_weights, announce_end = weight_loader(config)
    load_tokens = prologue or token_loader(config)
    relays = WARP * warps.helpers if config.decodes_in_place else 1
    open_for_all = pairs.opener(config)
    take_ticket = pairs.ticket_taker(config)

    @device_function
    def open_pipeline(warp: int, operands: Operands, groups: Groups) -> Stage:
        stage = first_stage()
        if warp == warps.weight_warp:
            prefetch(operands)
            open_ring(stage, weight_arrivals + warps.token_threads, readers, relays)
        open_for_all(stage.ring, warp == warps.weight_warp)
        if not groups.settled:
            wait_for_previous_kernel()
        let_next_kernel_start()
        return stage

    @device_function
    def first_schedule(weights: Weights) -> Schedule:
        matrix_panels = quotient(weights.columns + config.panel_columns - 1, config.panel_columns)
        column_tiles = quotient((matrix_panels << weights.gated) + config.panels - 1, config.panels)
        return start_schedule(config.shape.rows, config.shape.row_step, column_tiles, cluster)

    @device_function
    def broadcast(ticket: int, turn: int, ring: Ring, sends: bool) -> int:
        """The weight warp's ticket, for all producers. Two places take turns, so that one barrier is enough."""
        place = int32(shared_memory() + ring.first_metadata + turn * ring.metadata_bytes + TICKET)
        if sends and lane_index() == 0:
            store_shared_int(place, ticket)
        sync_threads(warps.token_threads + WARP)
        return from_lane(load_shared_int(place), 0)

    @device_function
    def weight_warp(stage: Stage, schedule: Schedule, operands: Operands, groups: Groups) -> None:
        turn = int32(0)
        while True:
            schedule, tile = schedule.advance(row_groups(groups))
            if tile.rows <= 0:
                break
            if comes_by_tma(tile, operands, config.shape.rows) and groups.settled != ALL_INPUTS:
                wait_for_previous_kernel()
            stage = load_weights(stage, with_k_range(tile, operands.tokens, groups), operands)
            if groups.counter != 0:
                ticket = take_ticket(groups.counter, turn, stage.ring)
                schedule = schedule.with_ticket(broadcast(ticket, turn, stage.ring, True))
                turn = int32(turn ^ 1)
        stage.wait_empty()
        announce_end(stage, tile)

    @device_function
    def token_warps(stage: Stage, schedule: Schedule, operands: Operands, groups: Groups) -> None:
        turn = int32(0)
        while True:
            schedule, tile = schedule.advance(row_groups(groups))
            if groups.settled != ALL_INPUTS or (tile.rows <= 0 and block_index() == 0):
                # That one block waits is enough for this kernel's end to imply that of all before it.
                wait_for_previous_kernel()
            if tile.rows <= 0:
                break
            tile = with_k_range(tile, operands.tokens, groups)
            stage = load_tokens(stage, tile, operands, int32(thread_index() - warps.consumer_threads))
            if groups.counter != 0:
                schedule = schedule.with_ticket(broadcast(0, turn, stage.ring, False))
                turn = int32(turn ^ 1)
        stage.wait_empty()
        mbarrier.arrive(stage.landed())

    return Producers(operands_type, open_pipeline, first_schedule, weight_warp, token_warps)
