"""Decoding in two launches, token by token. Both read the router's choice on the GPU.

A block's warps split K by segments and leave their sums in shared memory, where one warp adds them in order.
"""

from typing import NamedTuple

from emulate.activations import ResolvedActivation
from emulate.formats.ggml import FLOAT_TYPES, SEGMENT
from emulate.integers import ceil_div
from numoe.arrays.tensor import Tensor
from numoe.ops.arguments import DenseRows, StridedMatrix, dense_rows, strided_matrix
from numoe.ops.compiled import KernelDefinition, compiled
from numoe.ops.fma.arguments import GateAndUp, GemvBlock, GemvMatrix, GemvSizes, GemvWeights, biased
from numoe.ops.fma.layout import TILE
from numoe.ops.fma.mainloop import SEGMENT_BYTES, chunks_of, segment_sums, segments_of, stage_segment
from numoe.ops.fma.streams import StreamAddress, WeightStream, weight_stream
from numoe.ops.formulas import activation_function
from numoe.ops.program import Program
from numoe.ops.slots import NO_SHARED_OUTPUT, SharedOutput, TokenSlots, expert_of, read_slots, token_slots, with_shared
from numoe.ops.values import write_value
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
from ptx.targets import Target

GATE_AND_UP = GemvBlock(warps=8, blocks_per_sm=4)
DOWN = GemvBlock(warps=16, blocks_per_sm=2, double_buffered=True)
_MOST_SHARED_BYTES = 96 * 1024  # What a block can have on every architecture.


def fits(hidden: int, width: int, top_k: int) -> bool:
    """Whether a block can hold the sums of all of a token's segments."""
    return max(_shared_bytes(GATE_AND_UP, 2, hidden), _shared_bytes(DOWN, top_k, width)) <= _MOST_SHARED_BYTES


def _shared_bytes(block: GemvBlock, products: int, columns: int) -> int:
    """A staged segment for each warp, and for each lane a sum of each segment of each product."""
    return block.warps * SEGMENT_BYTES + products * ceil_div(columns, SEGMENT) * 4 * TILE


def gate_and_up(
    program: Program,
    x: Tensor,
    ids: Indices,
    gate: GemvWeights,
    up: GemvWeights,
    activation: ResolvedActivation,
    hidden: Tensor,
) -> None:
    """`hidden` is float32, with a row for each slot."""
    types = gate.type_name, up.type_name
    block = GATE_AND_UP._replace(blocks_per_sm=2) if "gguf_f32" in types else GATE_AND_UP  # For more registers.
    kernel = _gate_and_up(program.device.arch, types, activation, block)
    slots = hidden.shape[0]
    arguments = GateAndUp(gate.matrix, up.matrix), gate.sizes, dense_rows(x), ids, slots, strided_matrix(hidden)
    program.launch(kernel, slots * gate.sizes.tiles, *arguments, shared_bytes=_shared_bytes(block, 2, gate.shape[2]))


def down_and_sum(
    program: Program,
    hidden: Tensor,
    ids: Indices,
    weights: Tensor | None,
    down: GemvWeights,
    out: Tensor,
    shared: SharedOutput = NO_SHARED_OUTPUT,
) -> None:
    """Each token's weighted sum of its slots' products."""
    # Float types leave no registers for a second chunk, and wait for memory anyway.
    block = DOWN._replace(double_buffered=False) if down.type_name in FLOAT_TYPES else DOWN
    kernel = _down_and_sum(program.device.arch, down.type_name, block)
    tokens = out.shape[0]
    slots = token_slots(ids, weights, shared)
    arguments = down.matrix, down.sizes, dense_rows(hidden), slots, tokens, strided_matrix(out)
    shared_bytes = _shared_bytes(block, ids.width, down.shape[2])
    program.launch(kernel, tokens * down.sizes.tiles, *arguments, shared_bytes=shared_bytes)


class _SplitK(NamedTuple):
    """Device functions on *items*, which are segments of one slot."""

    sum_item: Operation  # Leaves an item's sums in shared memory.
    total_of: Operation  # Adds those of neighbouring items.


def _split_k(stream: WeightStream, block: GemvBlock) -> _SplitK:
    sums_of = segment_sums(stream, block)
    matrices = stream.matrices
    each_matrix = tuple(range(matrices))
    staged_bytes = block.warps * SEGMENT_BYTES

    @device_function
    def place_of(matrix: int, item: int) -> int:
        return int32(shared_memory() + staged_bytes + 4 * ((item * matrices + matrix) * TILE + lane_index()))

    @device_function
    def sum_item(address: StreamAddress, x: DenseRows, row: int, segment: int, sizes: GemvSizes, item: int) -> None:
        staged = int32(shared_memory() + warp_index() * SEGMENT_BYTES)
        stage_segment(x, row, segment, sizes.columns, staged)
        sync_warp()
        (sums,) = sums_of((address,), chunks_of(segment, sizes.columns), sizes.distance, staged, 1)
        sync_warp()
        each(store_shared_float, each(place_of, each_matrix, item), sums)

    @device_function
    def total_of(matrix: int, first_item: int, segments: int) -> float:
        total = float32(0)
        for item in range(first_item, first_item + segments):
            total = add(total, load_shared_float(place_of(matrix, item)))
        return total

    return _SplitK(sum_item, total_of)


@compiled
def _gate_and_up(
    target: Target, types: tuple[str, str], activation: ResolvedActivation, block: GemvBlock
) -> KernelDefinition:
    stream = weight_stream(target, types)
    locate = stream.locate
    prefetch = stream.prefetch
    sum_item, total_of = _split_k(stream, block)
    activate = activation_function(activation)
    warps = block.warps

    def kernel(
        both: GateAndUp, sizes: GemvSizes, x: DenseRows, ids: Indices, slots: int, hidden: StridedMatrix
    ) -> None:
        """A block takes one tile for one slot. Blocks that run together take one tile, and so find it in L2."""
        tile = quotient(block_index(), slots)
        slot = int32(block_index() - tile * slots)
        token = quotient(slot, ids.width)
        warp = warp_index()
        segments = segments_of(sizes.columns)
        wait_for_previous_kernel()
        let_next_kernel_start()  # Only now, so that it can read the routing before its own wait.
        expert = from_lane(expert_of(ids, token, int32(slot - token * ids.width)), 0)
        if expert < 0:
            return
        segment = warp
        while segment < segments:
            address = locate(both, expert, tile, segment)
            prefetch(address, int32(0), smaller(sizes.distance, chunks_of(segment, sizes.columns)))
            sum_item(address, x, token, segment, sizes, segment)
            segment = int32(segment + warps)
        sync_block()
        if warp == 0:
            row = int32(tile * TILE + lane_index())
            gate, up = each(biased, each(total_of, (0, 1), 0, segments), (both.gate, both.up), expert, row)
            write_value(activate(gate, up), hidden, slot, row)

    return KernelDefinition(kernel, block.threads, "gguf_gate_up", block.blocks_per_sm)


@compiled
def _down_and_sum(target: Target, type_name: str, block: GemvBlock) -> KernelDefinition:
    stream = weight_stream(target, (type_name,))
    locate = stream.locate
    prefetch = stream.prefetch
    sum_item, total_of = _split_k(stream, block)
    warps = block.warps

    def kernel(
        down: GemvMatrix, sizes: GemvSizes, hidden: DenseRows, slots: TokenSlots, tokens: int, out: StridedMatrix
    ) -> None:
        """A block takes one tile for all the slots of one token."""
        tile = quotient(block_index(), tokens)
        segments = segments_of(sizes.columns)
        token = int32(block_index() - tile * tokens)
        experts, weights = read_slots(slots, token)
        item = warp = warp_index()
        while item < slots.ids.width * segments:
            slot = quotient(item, segments)
            expert = from_lane(experts, slot)
            segment = int32(item - slot * segments)
            if expert >= 0:
                address = locate(down, expert, tile, segment)
                prefetch(address, int32(0), smaller(sizes.distance, chunks_of(segment, sizes.columns)))
                wait_for_previous_kernel()
                sum_item(address, hidden, int32(token * slots.ids.width + slot), segment, sizes, item)
            item = int32(item + warps)
        wait_for_previous_kernel()
        let_next_kernel_start()
        sync_block()
        if warp == 0:
            row = int32(tile * TILE + lane_index())
            total = float32(0)
            for slot in range(slots.ids.width):
                expert = from_lane(experts, slot)
                weight = float_from_lane(weights, slot)
                if expert >= 0:
                    total = fma(weight, biased(total_of(0, slot * segments, segments), down, expert, row), total)
            write_value(with_shared(total, slots, token, row), out, token, row)

    return KernelDefinition(kernel, block.threads, "gguf_down_sum", block.blocks_per_sm)
