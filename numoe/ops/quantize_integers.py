"""Quantising weights to packed 4-bit integers under bf16 scales, with zero points if they are unsigned."""

import math

from emulate.formats import Format
from emulate.formats.scales import smallest_scale
from numoe.arrays.tensor import Encoded, Tensor
from numoe.ops.arguments import Matrices, matrices_of
from numoe.ops.compiled import KernelDefinition, compiled
from numoe.ops.elementary import maximum_across
from numoe.ops.fragments import RUN, FloatRun, run_of
from numoe.ops.grids import THREADS, count_pieces, place_of_run
from numoe.ops.program import Program, pointer
from numoe.ops.values import read_run, rows_from
from ptx.device import Pointer
from ptx.instructions.arithmetic import (
    add,
    divide,
    larger,
    maximum,
    multiply,
    nearest_integer,
    negative,
    pack_bf16,
    quotient,
    smaller,
    unpack_bf16,
)
from ptx.instructions.memory import store_byte_if, store_half_if, store_int_if
from ptx.instructions.threads import block_index, wait_for_previous_kernel
from ptx.language import device_function, each, float32, fold, int32, int64, select
from ptx.targets import Target

_SHIFTS = tuple(range(0, 4 * RUN, 4))


def quantize_integers(program: Program, x: Tensor, out: Encoded) -> None:
    """x is [rows, columns] or [E, rows, columns], and `out` is dense."""
    rows, columns = math.prod(x.shape[:-1]), x.shape[-1]
    targets = pointer(out.data), pointer(out.scales), pointer(out.zero_points)
    program.launch(
        _kernel(program.device.arch, out.format), count_pieces(rows, columns), matrices_of(x), rows, columns, *targets
    )


@compiled
def _kernel(target: Target, format: Format) -> KernelDefinition:
    assert format.block is not None
    span = format.block[1]
    across_block = tuple(distance for distance in (8, 4, 2, 1) if distance * RUN < span)
    has_zero_point = bool(format.zero_point)
    highest = format.element_type.largest_code
    lowest = 0 if has_zero_point else -highest - 1
    reach = format.top_code / (2 if has_zero_point else 1)
    least_scale = smallest_scale(format)

    @device_function
    def reach_above_zero(run: FloatRun) -> float:
        return fold(maximum_across, fold(maximum, float32(0), run), across_block)

    @device_function
    def insert(word: int, value: float, shift: int, zero_point: int) -> int:
        return int32(word | (smaller(larger(nearest_integer(value) + zero_point, lowest), highest) & 0xF) << shift)

    def quantize_integers(
        x: Matrices, rows: int, columns: int, codes: Pointer, scales: Pointer, zeros: Pointer
    ) -> None:
        row, column = place_of_run(int64(block_index()), columns)
        live = (row < rows) & (column < columns)
        wait_for_previous_kernel()
        run = read_run(rows_from(x, row), 0, column) if live else run_of(float32(0))

        above = reach_above_zero(run)
        below = reach_above_zero(each(negative, run))
        size = add(multiply(above, 0.5), multiply(below, 0.5)) if has_zero_point else maximum(above, below)
        ideal = maximum(divide(size, reach), least_scale)
        ideal = select(ideal == float32(math.inf), float32(math.nan), ideal)
        scale = pack_bf16(ideal, ideal)
        inverse = divide(1.0, unpack_bf16(scale)[0])
        zero_point = smaller(nearest_integer(multiply(below, inverse)), highest) if has_zero_point else int32(0)

        word = fold(insert, int32(0), each(multiply, run, inverse), _SHIFTS, zero_point)
        store_int_if(codes + (int64(row) * columns + column >> 1), word, live)
        block = int64(row) * quotient(columns + span - 1, span) + quotient(column, span)
        is_first = live & (column & span - 1 == 0)
        store_half_if(scales + 2 * block, scale, is_first)
        store_byte_if(zeros + block, zero_point, is_first & has_zero_point)

    return KernelDefinition(quantize_integers, THREADS)
