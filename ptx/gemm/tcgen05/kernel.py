"""The grouped GEMM of sm_100. Beside the token warps, the weight warp and the fence warp of Hopper's, it has these:

    issuer      turns stages of shared memory into accumulators in tensor memory
    consumers   drain those into registers while the next products run, and run the epilogue

The accumulators form a second ring. Each holds one panel's sums over all of K or, where float scales must be applied,
over one stage.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ptx.gemm import swapped, wide
from ptx.gemm.arguments import Groups, Operands, Outputs
from ptx.gemm.config import FRAGMENT_ROWS, GemmConfig
from ptx.gemm.epilogues import SwappedEpilogue, WideEpilogue
from ptx.gemm.fragments import SwappedFragment, WideFragment
from ptx.gemm.loaders.hooks import LoadTokens
from ptx.gemm.pipeline import Ring, Stage, first_stage_of, open_ring, register_handoff, stage_relay
from ptx.gemm.producers import producers
from ptx.gemm.ragged import ragged_axis
from ptx.gemm.scheduler import Tile
from ptx.gemm.tcgen05.config import ACCUMULATOR_METADATA_BYTES, TensorMemoryLayout
from ptx.gemm.tcgen05.issuer import issuer
from ptx.instructions import tcgen05
from ptx.instructions.arithmetic import fma, larger
from ptx.instructions.memory import finish_copies, load_shared_int, store_shared_4_ints
from ptx.instructions.operand_types import SWIZZLE_BYTES
from ptx.instructions.threads import WARP, elect_one, lane_index, thread_index, warp_index
from ptx.language import (
    Floats,
    device_function,
    each,
    flatten,
    float32,
    in_groups_of,
    int32,
    nothing,
    repeated,
    shared_memory,
)

_PIECE_COLUMNS = 32  # Promoting in pieces leaves the assembler registers to spare.
_ISSUER_ARRIVALS = 2  # The announcement, and the end of the products.

Consumer = Callable[[Stage, Stage, int, Tile, int, Operands, Outputs], tuple[Stage, Stage]]
"""Takes a stage, an accumulator, the address of tensor memory, a tile and a warp. Returns the next of the first two."""


def grouped_gemm(
    config: GemmConfig, epilogue: Any, outputs_type: Any, prologue: LoadTokens | None
) -> Callable[..., None]:
    warps = config.warps
    issuing_warp = warps.weight_warp + 2
    layout = TensorMemoryLayout.of(config.spec, config.shape)
    accumulators = Ring(layout.accumulators, layout.n, config.shared.tail, ACCUMULATOR_METADATA_BYTES)
    first_accumulator = first_stage_of(accumulators, config)
    allocation = config.shared.tail + layout.metadata_bytes
    readers = 1 + warps.consumer_threads * config.spec.promoted  # Consumers read only a stage's float scales.
    operands_type: Any
    operands_type, open_pipeline, first_schedule, load_weights, load_tokens = producers(config, readers, prologue)
    issue = issuer(config)
    consume = _swapped_consumer(config, epilogue) if config.shape.swap_ab else _wide_consumer(config, epilogue)
    with_k_range = ragged_axis(config.spec).with_k_range
    relay = stage_relay()
    take_registers, give_registers = register_handoff(config)
    clear_short_atoms = _atom_clearer(config)

    def kernel(operands: operands_type, groups: Groups, results: outputs_type) -> None:
        warp = warp_index()
        accumulator = first_accumulator()
        clear_short_atoms()
        # Before the next kernel may start: if that took the memory and then waited for this one, both would hang.
        if warp == issuing_warp:
            tcgen05.allocate(shared_memory() + allocation, layout.columns)
            tcgen05.stop_allocating()
            open_ring(accumulator, _ISSUER_ARRIVALS, warps.consumer_threads, 1)
        tcgen05.fence_before_barrier()
        stage = open_pipeline(warp, operands, groups)
        tcgen05.fence_after_barrier()
        memory = load_shared_int(shared_memory() + allocation)

        if warp < warps.consumers:
            take_registers()
            tile = accumulator.wait_for_tile()
            while tile.rows > 0:
                tile = with_k_range(tile, operands.tokens, groups)
                stage, accumulator = consume(stage, accumulator, memory, tile, warp, operands, results)
                tile = accumulator.wait_for_tile()
            return

        give_registers()
        if warp == issuing_warp:
            issue(stage, accumulator, memory, operands.tokens, groups)
            tcgen05.free(memory, layout.columns)
            return
        schedule = first_schedule(operands.weights)
        if warp == warps.weight_warp:
            load_weights(stage, schedule, operands, groups)
        elif warp < warps.weight_warp:
            load_tokens(stage, schedule, operands, groups)
        elif warp == warps.weight_warp + 1 and elect_one():
            relay(stage, 0)
        finish_copies()

    return kernel


def _atom_clearer(config: GemmConfig) -> Callable[[], None]:
    """`tcgen05.cp` copies the scales of 128 tokens, however few the tile has."""
    shared = config.shared
    first = shared.first_metadata + shared.token_scales

    @device_function
    def clear() -> None:
        zero = int32(0)
        for byte in range(16 * thread_index(), config.atom_bytes, 16 * config.warps.threads):
            for place in range(shared.stages):
                address = shared_memory() + first + place * shared.metadata_bytes + byte
                store_shared_4_ints(address, (zero, zero, zero, zero))

    return clear if config.spec.block_scaled and config.shape.rows < config.atom_rows else nothing


class _Drain(NamedTuple):
    """The last two take an accumulator, the address of tensor memory and a warp, and free the accumulator."""

    fragment_of: Callable[[int], int]  # Which 16 rows of M a warp has.
    read: Callable[[Stage, int, int], Floats]
    promote: Callable[[Floats, Floats, Stage, int, int], Floats]  # Takes the sums and their scales first.


def _drain(config: GemmConfig) -> _Drain:
    """A warp reaches only its own quarter of the lanes, where an M of 64 has just one fragment."""
    layout = TensorMemoryLayout.of(config.spec, config.shape)
    two_to_a_quarter = layout.m == 128
    width = min(layout.n, _PIECE_COLUMNS)
    offsets = tuple(range(0, layout.n, width))
    load = tcgen05.load_fragment(layout.n)
    load_piece = tcgen05.load_fragment(width)
    in_pieces = in_groups_of(width // 2)

    @device_function
    def fragment_of(warp: int) -> int:
        return int32(2 * (warp & 3) + (warp >> 2)) if two_to_a_quarter else warp

    @device_function
    def wait_for_sums(accumulator: Stage, memory: int, warp: int) -> int:
        accumulator.wait_full()
        tcgen05.fence_after_barrier()
        lane = WARP * (warp & 3) + FRAGMENT_ROWS * (warp >> 2)
        return tcgen05.address(memory, lane, accumulator.place * layout.n)

    @device_function
    def read(accumulator: Stage, memory: int, warp: int) -> Floats:
        sums = load(wait_for_sums(accumulator, memory, warp))
        tcgen05.fence_before_barrier()
        accumulator.release()
        return sums

    @device_function
    def promote_piece(sums: Floats, scales: Floats, offset: int, address: int) -> Floats:
        return each(fma, load_piece(address + offset), scales, sums)

    @device_function
    def promote(sums: Floats, scales: Floats, accumulator: Stage, memory: int, warp: int) -> Floats:
        address = wait_for_sums(accumulator, memory, warp)
        sums = flatten(each(promote_piece, in_pieces(sums), in_pieces(scales), offsets, address))
        tcgen05.fence_before_barrier()
        accumulator.release()
        return sums

    return _Drain(fragment_of, read, promote)


def _swapped_consumer(config: GemmConfig, epilogue: SwappedEpilogue) -> Consumer:
    promoted = config.spec.promoted
    zeros = repeated(config.shape.rows // 2)
    fragment_of, read, promote = _drain(config)
    read_scales = swapped.scale_reader(config)
    load_terms, finish = swapped.finisher(config, epilogue)

    @device_function
    def consume(
        stage: Stage, accumulator: Stage, memory: int, tile: Tile, warp: int, operands: Operands, results: Outputs
    ) -> tuple[Stage, Stage]:
        bytes_left = tile.k_bytes()
        terms = load_terms(tile, fragment_of(warp), operands)
        if promoted:
            sums = zeros(float32(0))
            while bytes_left > 0:
                stage.wait_full()
                scales = read_scales(0, stage, bytes_left)
                stage.release()
                sums = promote(sums, scales.values, accumulator, memory, warp)
                stage = stage.next()
                accumulator = accumulator.next()
                bytes_left = int32(bytes_left - SWIZZLE_BYTES)
        else:
            sums = read(accumulator, memory, warp)
            accumulator = accumulator.next()
        finish(SwappedFragment(sums), terms, tile, operands, results)
        return stage, accumulator

    return consume


def _wide_consumer(config: GemmConfig, epilogue: WideEpilogue) -> Consumer:
    promoted = config.spec.promoted
    zeros = repeated(config.panel_columns // 2)
    fragment_of, read, promote = _drain(config)
    read_scales = wide.scale_reader(config)
    load_global_scales, finish = wide.finisher(config, epilogue)

    @device_function
    def consume(
        stage: Stage, accumulator: Stage, memory: int, tile: Tile, warp: int, operands: Operands, results: Outputs
    ) -> tuple[Stage, Stage]:
        bytes_left = tile.k_bytes()
        row = int32(FRAGMENT_ROWS * fragment_of(warp) + (lane_index() >> 2))
        if promoted:
            first = second = zeros(float32(0))
            while bytes_left > 0:
                stage.wait_full()
                first_scales, second_scales = read_scales(stage, row, 0)
                stage.release()
                first = promote(first, first_scales.values, accumulator, memory, warp)
                second = promote(second, second_scales.values, accumulator.next(), memory, warp)
                stage = stage.next()
                accumulator = accumulator.next().next()
                # The compiler cannot count the turns through `larger`. If it could, it would unroll them, and spill.
                bytes_left = larger(bytes_left - SWIZZLE_BYTES, 0)
        else:
            first = read(accumulator, memory, warp)
            second = read(accumulator.next(), memory, warp)
            accumulator = accumulator.next().next()
        if FRAGMENT_ROWS * fragment_of(warp) < tile.rows:
            scales = load_global_scales(row, tile.column_tile, tile, operands)
            finish((WideFragment(first), WideFragment(second)), scales, row, tile.column_tile, tile, operands, results)
        return stage, accumulator

    return consume
