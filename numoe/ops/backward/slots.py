"""Between slots and sorted rows: each row's routing weight on the way in, and each weight's gradient on the way out."""

import math

from emulate.integers import ceil_div
from numoe.arrays.tensor import Tensor
from numoe.ops.arguments import DenseRows, StridedMatrix, dense_rows, indices_of, strided_matrix
from numoe.ops.compiled import compiled_as_is
from numoe.ops.elementary import BUTTERFLY, add_across
from numoe.ops.fragments import RUN
from numoe.ops.grids import THREADS
from numoe.ops.program import Program, pointer
from numoe.ops.values import read_float, read_run, read_value, write_value
from ptx.device import Pointer
from ptx.gemm.arguments import Indices
from ptx.gemm.tables import read_index
from ptx.instructions.arithmetic import add, fma, quotient
from ptx.instructions.memory import load_int, store_float_if
from ptx.instructions.threads import WARP, block_index, lane_index, thread_index, wait_for_previous_kernel, warp_index
from ptx.language import device_function, float32, fold, int32

_WARPS = THREADS // WARP
_WITHIN_RUN = tuple(range(RUN))


def sort_weights(program: Program, weights: Tensor, positions: Tensor, factors: Tensor) -> None:
    slots = math.prod(positions.shape)
    arguments = strided_matrix(weights), pointer(positions), positions.shape[1], slots, pointer(factors)
    program.launch(_sort_weights(program.device.arch), ceil_div(slots, THREADS), *arguments)


@compiled_as_is(THREADS, "sort_weights")
def _sort_weights(weights: StridedMatrix, positions: Pointer, top_k: int, slots: int, factors: Pointer) -> None:
    number = block_index() * THREADS + thread_index()
    wait_for_previous_kernel()
    if number < slots:
        token = quotient(number, top_k)
        row = load_int(positions + 4 * number)
        store_float_if(factors + 4 * row, read_value(weights, token, number - token * top_k), row >= 0)


def finish_weight_gradients(
    program: Program, partial_sums: Tensor, positions: Tensor, ids: Tensor, dy: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    """Adds up each row's partial sums, and the product of its token's `dy` with down's bias. A skipped slot gets 0."""
    slots = math.prod(ids.shape)
    sums = strided_matrix(partial_sums), partial_sums.shape[1], pointer(positions), slots
    biased = (
        indices_of(ids, bias.shape[0] if bias else 0),
        dense_rows(dy),
        strided_matrix(bias),
        dy.shape[1] * bool(bias),
    )
    program.launch(_finish(program.device.arch), ceil_div(slots, _WARPS), *sums, *biased, strided_matrix(out))


@device_function
def _add_bias_term(total: float, value: float, offset: int, bias: StridedMatrix, expert: int, column: int) -> float:
    return fma(value, read_float(bias, expert, column + offset), total)


@compiled_as_is(THREADS, "weight_gradients")
def _finish(
    partial_sums: StridedMatrix,
    blocks: int,
    positions: Pointer,
    slots: int,
    ids: Indices,
    dy: DenseRows,
    bias: StridedMatrix,
    columns: int,
    out: StridedMatrix,
) -> None:
    """A warp takes a slot."""
    number = block_index() * _WARPS + warp_index()
    wait_for_previous_kernel()
    if number >= slots:
        return
    token = quotient(number, ids.width)
    slot = int32(number - token * ids.width)
    row = load_int(positions + 4 * number)
    total = float32(0)
    if row >= 0:
        for block in range(lane_index(), blocks, WARP):
            total = add(read_float(partial_sums, row, block), total)
        expert = read_index(ids, token, slot)
        for column in range(RUN * lane_index(), columns, RUN * WARP):
            total = fold(_add_bias_term, total, read_run(dy, token, column), _WITHIN_RUN, bias, expert, column)
    total = fold(add_across, total, BUTTERFLY)
    if lane_index() == 0:
        write_value(total, out, token, slot)
