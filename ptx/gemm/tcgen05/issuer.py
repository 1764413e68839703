"""The warp that starts sm_100's products. One of its lanes speaks for it."""

from collections.abc import Callable
from typing import NamedTuple

from ptx.gemm.arguments import Groups, Tokens
from ptx.gemm.config import WORD_SCALES, GemmConfig
from ptx.gemm.pipeline import Stage
from ptx.gemm.ragged import ragged_axis
from ptx.gemm.scheduler import Tile
from ptx.gemm.tcgen05.config import ATOM_COLUMNS, ATOM_ROWS, TensorMemoryLayout
from ptx.instructions import mbarrier, tcgen05
from ptx.instructions.operand_types import STEP_BYTES, STEPS, SWIZZLE_BYTES
from ptx.instructions.threads import elect_one, sync_warp
from ptx.language import device_function, each, fold, int32, select


class _Turn(NamedTuple):
    """One stage's part in its accumulators."""

    first: bool  # It waits until they are free.
    last: bool  # It hands them to the consumers.


def issuer(config: GemmConfig) -> Callable[[Stage, Stage, int, Tokens, Groups], None]:
    """Takes both rings and the address of tensor memory. Returns once the consumers have read the last tile's sums."""
    promoted = config.spec.promoted
    panels = tuple(range(config.panels))
    accumulators = TensorMemoryLayout.of(config.spec, config.shape).accumulators
    multiply = _panel_product(config)
    with_k_range = ragged_axis(config.spec).with_k_range

    @device_function
    def issue(stage: Stage, accumulator: Stage, memory: int, tokens: Tokens, groups: Groups) -> None:
        tile = stage.wait_for_tile()
        while tile.rows > 0:
            tile = with_k_range(tile, tokens, groups)
            byte = tile.k_start
            while byte < tile.k_end:
                stage.wait_full()
                turn = _Turn(promoted | (byte == tile.k_start), promoted | (byte + SWIZZLE_BYTES >= tile.k_end))
                following = fold(multiply, accumulator, panels, stage, memory, tile, turn)
                stage = stage.next()
                accumulator = select(turn.last, following, accumulator)
                byte = int32(byte + SWIZZLE_BYTES)
            tile = stage.wait_for_tile()

        accumulator.wait_empty()
        if elect_one():
            accumulator.announce(tile)
            mbarrier.arrive(accumulator.landed())
            mbarrier.arrive(accumulator.landed())
        for _ in range(accumulators - 1):
            accumulator = accumulator.next()
            accumulator.wait_empty()
        tcgen05.fence_after_barrier()
        sync_warp()

    return issue


def _panel_product(config: GemmConfig) -> Callable[[Stage, int, Stage, int, Tile, _Turn], Stage]:
    """Adds one panel of one stage to an accumulator, and returns the next accumulator."""
    swap_ab = config.shape.swap_ab
    block_scaled = config.spec.block_scaled
    layout = TensorMemoryLayout.of(config.spec, config.shape)
    types = config.spec.operand_types(swap_ab)
    step_scales = types.step_scales
    start_step = tcgen05.step(types, layout.m, layout.n)
    scale_words = tuple(range(layout.scale_columns // ATOM_COLUMNS))

    @device_function
    def copy_scales(word: int, stage: Stage, memory: int) -> None:
        # Copies and products run in order, so the last stage's products have read these columns by then.
        source = int32(stage.metadata() + config.shared.token_scales + word * WORD_SCALES * ATOM_ROWS)
        tcgen05.copy_scales(int32(memory + layout.first_scales + word * ATOM_COLUMNS), source)

    @device_function
    def multiply_step(step: int, panel: int, stage: Stage, sums: int, scales: int, first: bool) -> None:
        weight_tile = int32(stage.operands() + panel * config.panel_columns * SWIZZLE_BYTES)
        weights = tcgen05.descriptor(weight_tile, step * STEP_BYTES)
        tokens = tcgen05.descriptor(int32(stage.operands() + config.shared.weight_bytes), step * STEP_BYTES)
        word, byte = divmod(step * step_scales, WORD_SCALES)
        token_scales = scales + ATOM_COLUMNS * word
        weight_scales = token_scales + ATOM_COLUMNS * config.scale_words * (1 + panel)
        accumulate = step > 0 or not first
        if swap_ab:
            start_step(sums, weights, tokens, weight_scales, token_scales, byte, accumulate)
        else:
            start_step(sums, tokens, weights, token_scales, weight_scales, byte, accumulate)

    @device_function
    def multiply(accumulator: Stage, panel: int, stage: Stage, memory: int, tile: Tile, turn: _Turn) -> Stage:
        if turn.first:
            accumulator.wait_empty()
        tcgen05.fence_after_barrier()
        sync_warp()
        if elect_one():
            if block_scaled:  # noqa: SIM102 (Numba drops a branch on a constant, but not half of one.)
                if panel == 0:
                    each(copy_scales, scale_words, stage, memory)
            sums = memory + accumulator.place * layout.n
            each(multiply_step, STEPS, panel, stage, sums, memory + layout.first_scales, turn.first)
            if panel == config.panels - 1:
                tcgen05.arrive_when_done(stage.emptied())
            if turn.last:
                accumulator.announce(tile)
                mbarrier.arrive(accumulator.landed())
                tcgen05.arrive_when_done(accumulator.landed())
        sync_warp()
        return accumulator.next()

    return multiply
