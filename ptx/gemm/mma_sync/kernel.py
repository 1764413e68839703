"""The grouped GEMM whose warps each multiply their own part of a tile in registers. A block has these warps:

consumers     load fragments by `ldmatrix`, multiply them by `mma.sync`, and run the epilogue
token warps   gather the tile's tokens and their scales by `cp.async`
weight warp   announces the tile in each stage, and loads the weights
"""

from collections.abc import Callable
from typing import Any

from ptx.gemm import swapped, wide
from ptx.gemm.arguments import Groups, Operands, Outputs
from ptx.gemm.config import FRAGMENT_ROWS, GemmConfig
from ptx.gemm.decoding.consumer import decoding_consumer
from ptx.gemm.decoding.mainloop import table_copier
from ptx.gemm.epilogues import SwappedEpilogue, WideEpilogue
from ptx.gemm.fragments import SwappedFragment, WideFragment
from ptx.gemm.loaders.hooks import LoadTokens
from ptx.gemm.mma_sync.config import fragments_per_warp
from ptx.gemm.mma_sync.direct_scales import direct_scales
from ptx.gemm.mma_sync.stage_product import WarpRows, WarpSums, stage_product
from ptx.gemm.pipeline import Stage, pass_over, register_handoff
from ptx.gemm.producers import producers
from ptx.gemm.ragged import ragged_axis
from ptx.gemm.scheduler import Tile
from ptx.instructions import tma
from ptx.instructions.arithmetic import fma
from ptx.instructions.memory import finish_copies
from ptx.instructions.operand_types import SWIZZLE_BYTES
from ptx.instructions.threads import lane_index, warp_index
from ptx.language import Floats, device_function, each, flatten, float32, in_groups_of, int32, nothing, repeated

Consumer = Callable[[Stage, Tile, int, Operands, Outputs], Stage]


def grouped_gemm(
    config: GemmConfig, epilogue: Any, outputs_type: Any, prologue: LoadTokens | None
) -> Callable[..., None]:
    warps = config.warps
    operands_type: Any
    readers = warps.consumer_threads
    operands_type, open_pipeline, first_schedule, load_weights, load_tokens = producers(config, readers, prologue)
    consume = _consumer(config, epilogue)
    with_k_length = ragged_axis(config.spec).with_k_length
    take_registers, give_registers = register_handoff(config)
    copy_table = table_copier(config)

    def kernel(operands: operands_type, groups: Groups, results: outputs_type) -> None:
        copy_table(operands.weights)
        warp = warp_index()
        stage = open_pipeline(warp, operands, groups)

        if warp < warps.consumers:
            take_registers()
            tile = stage.wait_for_tile()
            while tile.rows > 0:
                stage = consume(stage, with_k_length(tile, operands.tokens, groups), warp, operands, results)
                tile = stage.wait_for_tile()
            return

        give_registers()
        schedule = first_schedule(operands.weights)
        if warp == warps.weight_warp:
            load_weights(stage, schedule, operands, groups)
        elif warp < warps.weight_warp:
            load_tokens(stage, schedule, operands, groups)
        finish_copies()

    return kernel


def _consumer(config: GemmConfig, epilogue: Any) -> Consumer:
    if config.spec.decoded:
        return decoding_consumer(config, epilogue)
    return _swapped_consumer(config, epilogue) if config.shape.swap_ab else _wide_consumer(config, epilogue)


def _mainloop(
    config: GemmConfig, b_rows: int, scales_of: Callable[[int, int, Stage], Floats]
) -> Callable[[Stage, int, WarpRows, Any], tuple[Stage, WarpSums]]:
    """`scales_of` takes the first rows of a fragment of A and of B, and gives the float scales of those sums."""
    promoted = config.spec.promoted
    multiply = stage_product(config, b_rows)
    load_direct_scales = direct_scales(config).load
    zeros = repeated(fragments_per_warp(config.shape), b_rows // 2)
    # `ldmatrix` may still be reading when a thread arrives, and a barrier alone would not hold TMA's next write back.
    finish_reading = tma.fence_async_proxy if config.loader == "tma" else nothing

    @device_function
    def promote(sums: Floats, partial: Floats, a_row: int, b_row: int, stage: Stage) -> Floats:
        return each(fma, partial, scales_of(a_row, b_row, stage), sums)

    @device_function
    def mainloop(stage: Stage, k_bytes: int, rows: WarpRows, atoms: Any) -> tuple[Stage, WarpSums]:
        sums = zeros(float32(0))
        byte = int32(0)
        next_scales = load_direct_scales(atoms, byte, k_bytes)
        while byte < k_bytes:
            byte = int32(byte + SWIZZLE_BYTES)
            scales = next_scales
            next_scales = load_direct_scales(atoms, byte, k_bytes)
            stage.wait_full()
            if promoted:
                sums = each(promote, sums, multiply(zeros(float32(0)), stage, rows, scales), rows.a, rows.b, stage)
            else:
                sums = multiply(sums, stage, rows, scales)
            finish_reading()
            stage.release()
            stage = stage.next()
        return stage, sums

    return mainloop


def _swapped_consumer(config: GemmConfig, epilogue: SwappedEpilogue) -> Consumer:
    read_scales = swapped.scale_reader(config)
    load_terms, finish = swapped.finisher(config, epilogue)

    @device_function
    def scales_of(a_row: int, b_row: int, stage: Stage) -> Floats:
        return read_scales(0, stage, SWIZZLE_BYTES).values

    mainloop = _mainloop(config, config.shape.rows, scales_of)

    @device_function
    def consume(stage: Stage, tile: Tile, warp: int, operands: Operands, results: Outputs) -> Stage:
        bytes_left = tile.k_bytes()
        terms = load_terms(tile, warp, operands)
        stage, sums = mainloop(stage, bytes_left, WarpRows((int32(FRAGMENT_ROWS * warp),), int32(0)), 0)
        finish(SwappedFragment(sums[0]), terms, tile, operands, results)
        return stage

    return consume


def _wide_consumer(config: GemmConfig, epilogue: WideEpilogue) -> Consumer:
    pairs = config.panels // 2
    pair_columns = 2 * config.panel_columns
    fragments = tuple(range(fragments_per_warp(config.shape)))
    by_panel = in_groups_of(config.panel_columns // 2)
    read_scales = wide.scale_reader(config)
    find_direct_scales = direct_scales(config).find
    load_global_scales, finish = wide.finisher(config, epilogue)

    @device_function
    def scales_of(a_row: int, b_row: int, stage: Stage) -> Floats:
        first, second = read_scales(stage, int32(a_row + (lane_index() >> 2)), b_row // pair_columns)
        return flatten(first.values, second.values)

    mainloop = _mainloop(config, pair_columns, scales_of)

    @device_function
    def first_row_of(fragment: int, warp: int) -> int:
        return int32(FRAGMENT_ROWS * (warp // pairs * len(fragments) + fragment))

    @device_function
    def finish_rows(sums: Floats, first_row: int, pair: int, tile: Tile, operands: Operands, results: Outputs) -> None:
        first, second = by_panel(sums)
        row = int32(first_row + (lane_index() >> 2))
        scales = load_global_scales(row, pair, tile, operands)
        finish((WideFragment(first), WideFragment(second)), scales, row, pair, tile, operands, results)

    @device_function
    def consume(stage: Stage, tile: Tile, warp: int, operands: Operands, results: Outputs) -> Stage:
        bytes_left = tile.k_bytes()
        rows = each(first_row_of, fragments, warp)
        pair = int32(warp & (pairs - 1))
        if rows[0] >= tile.rows:
            return pass_over(stage, bytes_left)
        atoms = find_direct_scales(pair, tile, operands.weights)
        stage, sums = mainloop(stage, bytes_left, WarpRows(rows, int32(pair * pair_columns)), atoms)
        each(finish_rows, sums, rows, int32(tile.column_tile * pairs + pair), tile, operands, results)
        return stage

    return consume
