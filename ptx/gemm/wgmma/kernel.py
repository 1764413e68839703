"""Hopper's grouped GEMM. A block stays on its multiprocessor and works through tiles, with these warps:

    consumers     one or two warpgroups   multiply each stage by `wgmma`, promote, and run the epilogue
    token warps   up to four              gather the tile's tokens and their scales by `cp.async`
    weight warp   one                     announces the tile in each stage, and sends for the weights by TMA
    fence warp    one thread of it        makes a landed stage visible to the tensor cores
    or decoders   five warps              do that too, once they have decoded the stage's weights in place

A stage goes round: empty, landed (the producers have arrived), full (after the fence), and empty again.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from ptx.gemm import swapped, wide
from ptx.gemm.arguments import Groups, Operands, Outputs
from ptx.gemm.config import FRAGMENT_ROWS, GemmConfig
from ptx.gemm.decoding.consumer import decoding_consumer
from ptx.gemm.decoding.in_place import stage_decoder
from ptx.gemm.decoding.mainloop import table_copier
from ptx.gemm.epilogues import HookedEpilogue, SwappedEpilogue
from ptx.gemm.fragments import SwappedFragment, WideFragment
from ptx.gemm.loaders.hooks import LoadTokens
from ptx.gemm.pipeline import Stage, pass_over, register_handoff, stage_relay
from ptx.gemm.producers import producers
from ptx.gemm.ragged import ragged_axis
from ptx.gemm.scheduler import Tile
from ptx.instructions import wgmma
from ptx.instructions.memory import finish_copies
from ptx.instructions.operand_types import SWIZZLE_BYTES
from ptx.instructions.threads import elect_one, lane_index, warp_index
from ptx.language import Floats, device_function, each, float32, fold, int32, repeated

Consumer = Callable[[Stage, Tile, int, Operands, Outputs], Stage]
"""One warp's work on one tile."""


def grouped_gemm(
    config: GemmConfig, epilogue: Any, outputs_type: Any, prologue: LoadTokens | None
) -> Callable[..., None]:
    warps = config.warps
    operands_type: Any
    readers = warps.consumer_threads
    operands_type, open_pipeline, first_schedule, load_weights, load_tokens = producers(config, readers, prologue)
    hooked = epilogue if isinstance(epilogue, HookedEpilogue) else HookedEpilogue(epilogue)
    start_epilogue, end_epilogue = hooked.start, hooked.end
    consume = _consumer(config, hooked)
    with_k_length = ragged_axis(config.spec).with_k_length
    take_registers, give_registers = register_handoff(config)
    copy_table = table_copier(config)
    relay = stage_relay(stage_decoder(config) if config.decodes_in_place else None)

    def kernel(operands: operands_type, groups: Groups, results: outputs_type) -> None:
        copy_table(operands.weights)
        start_epilogue()
        warp = warp_index()
        stage = open_pipeline(warp, operands, groups)

        if warp < warps.consumers:
            take_registers()
            tile = stage.wait_for_tile()
            while tile.rows > 0:
                stage = consume(stage, with_k_length(tile, operands.tokens, groups), warp, operands, results)
                tile = stage.wait_for_tile()
            end_epilogue()
            return

        give_registers()
        schedule = first_schedule(operands.weights)
        if warp == warps.weight_warp:
            load_weights(stage, schedule, operands, groups)
        elif warp < warps.weight_warp:
            load_tokens(stage, schedule, operands, groups)
        elif config.decodes_in_place or (warp == warps.weight_warp + 1 and elect_one()):
            relay(stage, int32(warp - warps.weight_warp - 1))
        finish_copies()

    return kernel


def _consumer(config: GemmConfig, epilogue: HookedEpilogue) -> Consumer:
    if config.decodes_in_registers:
        return decoding_consumer(config, epilogue.finish)
    return _swapped_consumer(config, epilogue.finish) if config.shape.swap_ab else _wide_consumer(config, epilogue)


@cache
def _wide_mainloop(config: GemmConfig) -> Callable[[Stage, int, int, int], tuple[Stage, wide.PanelPair]]:
    columns = config.panel_columns
    panel_bytes = columns * SWIZZLE_BYTES
    product = _product(config, columns)
    wait = wgmma.wait(columns)
    zeros = repeated(columns // 2)
    read_scales = wide.scale_reader(config)

    @device_function
    def token_tile(stage: Stage, warp: int) -> int:
        return int32(stage.operands() + config.shared.weight_bytes + (warp >> 2) * wgmma.ROWS * SWIZZLE_BYTES)

    @device_function
    def promoting_mainloop(stage: Stage, bytes_left: int, warp: int, row: int) -> tuple[Stage, wide.PanelPair]:
        """FP8: each stage's product is scaled and added in float32. The panels take turns with one set of registers."""
        partial = zeros(float32(0))
        first = second = WideFragment(partial)
        while bytes_left > 0:
            tokens = token_tile(stage, warp)
            first_scales, second_scales = read_scales(stage, row, 0)
            partial = wait(product(partial, tokens, stage.operands()))
            first = wide.promote(first, partial, first_scales)
            partial = product(partial, tokens, int32(stage.operands() + panel_bytes))
            next_is_full = stage.next().is_full()  # Asking takes a while, which the product hides.
            partial = wait(partial)
            stage.release()
            second = wide.promote(second, partial, second_scales)
            stage = stage.next()
            bytes_left = int32(bytes_left - SWIZZLE_BYTES)
            if not next_is_full and bytes_left > 0:
                stage.wait_full()
        return stage, (first, second)

    @device_function
    def chaining_mainloop(stage: Stage, bytes_left: int, warp: int, row: int) -> tuple[Stage, wide.PanelPair]:
        """16-bit types: the sums stay in the tensor cores. While one warpgroup waits, the other keeps them busy."""
        first = second = zeros(float32(0))
        while bytes_left > 0:
            stage.wait_full()
            first = product(first, token_tile(stage, warp), stage.operands())
            second = product(second, token_tile(stage, warp), int32(stage.operands() + panel_bytes))
            first = wait(first)
            second = wait(second)
            stage.release()
            stage = stage.next()
            bytes_left = int32(bytes_left - SWIZZLE_BYTES)
        return stage, (WideFragment(first), WideFragment(second))

    return promoting_mainloop if config.spec.promoted else chaining_mainloop


def _wide_consumer(config: GemmConfig, epilogue: HookedEpilogue) -> Consumer:
    """For many rows. Each warpgroup multiplies 64 tokens by two panels of weights."""
    mainloop = _wide_mainloop(config)
    load_global_scales, finish = wide.finisher(config, epilogue.finish, epilogue.takes_fragments)

    @device_function
    def consume(stage: Stage, tile: Tile, warp: int, operands: Operands, results: Outputs) -> Stage:
        bytes_left = tile.k_bytes()
        if (warp >> 2) * wgmma.ROWS >= tile.rows:
            return pass_over(stage, bytes_left)
        row = int32(FRAGMENT_ROWS * warp + (lane_index() >> 2))
        global_scales = load_global_scales(row, tile.column_tile, tile, operands)
        stage, sums = mainloop(stage, bytes_left, warp, row)
        if FRAGMENT_ROWS * warp < tile.rows:
            finish(sums, global_scales, row, tile.column_tile, tile, operands, results)
        return stage

    return consume


def _swapped_consumer(config: GemmConfig, epilogue: SwappedEpilogue) -> Consumer:
    """For few rows. Each warpgroup multiplies 64 rows of weights by all the tokens."""
    shape = config.shape
    promoted = config.spec.promoted
    k_blocks = tuple(range(config.k_blocks))
    product = _product(config, shape.rows)
    wait = wgmma.wait(shape.rows)
    zeros = repeated(shape.rows // 2)
    zeros_for_each_k_block = repeated(len(k_blocks), shape.rows // 2)
    read_scales = swapped.scale_reader(config)
    load_terms, finish = swapped.finisher(config, epilogue)

    @device_function
    def start_k_block(sums: Floats, k_block: int, stage: Stage) -> Floats:
        weights = stage.operands() + k_block * shape.columns * SWIZZLE_BYTES
        tokens = stage.operands() + config.shared.weight_bytes + k_block * shape.rows * SWIZZLE_BYTES
        return product(sums, int32(weights), int32(tokens))

    @device_function
    def mainloop(stage: Stage, bytes_left: int, warp: int) -> tuple[Stage, SwappedFragment]:
        sums = SwappedFragment(zeros(float32(0)))
        partials = zeros_for_each_k_block(float32(0))
        while bytes_left > 0:
            stage.wait_full()
            if promoted:
                partials = each(start_k_block, partials, k_blocks, stage)
                scales = each(read_scales, k_blocks, stage, bytes_left)
                partials = each(wait, partials)
                stage.release()
                sums = fold(swapped.promote, sums, partials, scales)
            else:
                sums = SwappedFragment(wait(fold(start_k_block, sums.values, k_blocks, stage)))
                stage.release()
            stage = stage.next()
            bytes_left = int32(bytes_left - config.stage_k_bytes)
        return stage, sums

    @device_function
    def consume(stage: Stage, tile: Tile, warp: int, operands: Operands, results: Outputs) -> Stage:
        bytes_left = tile.k_bytes()
        terms = load_terms(tile, warp, operands)
        stage, sums = mainloop(stage, bytes_left, warp)
        finish(sums, terms, tile, operands, results)
        return stage

    return consume


def _product(config: GemmConfig, n: int) -> Callable[[Floats, int, int], Floats]:
    """Starts one k-block's product of the tiles at two shared addresses. One that is promoted replaces the sums."""
    spec = config.spec
    mn_major = spec.token_major == "MN", spec.weight_major == "MN"
    return wgmma.product(spec.operand_types(config.shape.swap_ab), n, accumulate=not spec.promoted, mn_major=mn_major)
