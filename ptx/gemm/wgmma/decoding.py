"""The mainloop for weights whose scales Hopper's tensor cores cannot apply.

The codes stay as they are stored. Each consumer decodes its rows into registers, as the bf16 A operand of `wgmma`.
"""

from collections.abc import Callable

from ptx.gemm.config import FRAGMENT_ROWS, GemmConfig
from ptx.gemm.decoders.table import decoder_for
from ptx.gemm.fragments import SwappedFragment, a_fragments
from ptx.gemm.layout import swizzled
from ptx.gemm.pipeline import Stage
from ptx.instructions import wgmma
from ptx.instructions.arithmetic import bf16_pair_product
from ptx.instructions.memory import load_shared_4_ints, store_shared_4_ints
from ptx.instructions.operand_types import STEP_BYTES, SWIZZLE_BYTES
from ptx.instructions.threads import lane_index, thread_index
from ptx.language import (
    Floats,
    Words,
    device_function,
    each,
    flatten,
    float32,
    fold,
    int32,
    nothing,
    repeated,
    shared_memory,
    stretched,
)

_BATCH = 128  # Of K, decoded and multiplied at once.
_BATCH_TOKEN_BYTES = 2 * _BATCH
_STEPS = tuple(range(_BATCH_TOKEN_BYTES // STEP_BYTES))
_PAIR_SPAN = 8  # A thread has one pair of each so many values of a row.


def table_writer(config: GemmConfig) -> Callable[[], None]:
    """The whole block fills the decoder's table, if there is one."""
    table_word = decoder_for(config.spec).table_word if config.spec.decoded else None
    if table_word is None:
        return nothing
    start = config.shared.tail

    @device_function
    def write() -> None:
        for place in range(start + 16 * thread_index(), config.shared.total_bytes, 16 * config.warps.threads):
            word = table_word(place - start)
            store_shared_4_ints(shared_memory() + place, (word, word, word, word))

    return write


def decoding_mainloop(config: GemmConfig) -> Callable[[Stage, int, int], tuple[Stage, SwappedFragment]]:
    shape = config.shape
    shared = config.shared
    batches = tuple(range(shape.depth // _BATCH))
    batch_bytes = SWIZZLE_BYTES // len(batches)
    chunks = tuple(range(0, batch_bytes, 16))
    quads = tuple(range(_BATCH // config.spec.block // 4))
    decode = decoder_for(config.spec).decode
    for_each_pair = stretched(config.spec.block // _PAIR_SPAN)
    multiply = wgmma.step(config.spec.operand_types(swap_ab=True), shape.rows, accumulate=True, a_in_registers=True)
    wait = wgmma.wait(shape.rows)
    zeros = repeated(shape.rows // 2)

    @device_function
    def chunk_pairs(chunk: int, batch: int, row: int, stage: Stage) -> Words:
        words = load_shared_4_ints(stage.operands() + swizzled(row, batch * batch_bytes + chunk))
        return decode(words, int32(shared_memory() + shared.tail))

    @device_function
    def four_scales(quad: int, batch: int, row: int, stage: Stage) -> Words:
        place = (batch * len(quads) + quad) * shape.columns + row
        return load_shared_4_ints(stage.metadata() + shared.weight_scales + 16 * place)

    @device_function
    def row_pairs(row: int, batch: int, stage: Stage) -> Words:
        codes = each(chunk_pairs, chunks, batch, row, stage)
        scales = each(four_scales, quads, batch, row, stage)
        return each(bf16_pair_product, flatten(codes), for_each_pair(scales))

    @device_function
    def add_step(sums: Floats, step: int, weights: Words, tokens: int) -> Floats:
        k_block = tokens + (step >> 2) * shape.rows * SWIZZLE_BYTES
        return multiply(sums, weights, wgmma.descriptor(k_block, (step & 3) * STEP_BYTES))

    @device_function
    def add_batch(sums: Floats, batch: int, row: int, stage: Stage, bytes_left: int) -> Floats:
        if batch == 0 or batch * _BATCH_TOKEN_BYTES < bytes_left:
            weights = a_fragments(each(row_pairs, (row, int32(row + 8)), batch, stage))
            tokens = int32(stage.operands() + shared.weight_bytes + batch * _BATCH_TOKEN_BYTES * shape.rows)
            wgmma.fence()
            sums = fold(add_step, sums, _STEPS, weights, tokens)
            wgmma.commit()
            sums = wait(sums)
        return sums

    @device_function
    def mainloop(stage: Stage, bytes_left: int, warp: int) -> tuple[Stage, SwappedFragment]:
        sums = zeros(float32(0))
        row = int32(FRAGMENT_ROWS * warp + (lane_index() >> 2))
        while bytes_left > 0:
            stage.wait_full()
            sums = fold(add_batch, sums, batches, row, stage, bytes_left)
            stage.release()
            stage = stage.next()
            bytes_left = int32(bytes_left - config.stage_k_bytes)
        return stage, SwappedFragment(sums)

    return mainloop
