"""Quantising whole tensors. FP8 weights in 128x128 blocks have a kernel here; the gather does other floats."""

import math
from functools import partial

from emulate.integers import ceil_div
from numoe.arrays.tensor import FLOAT32, Encoded, Tensor, narrow
from numoe.ops.arguments import DenseRows, check_rows, dense_rows, settled_strides
from numoe.ops.compiled import compiled_as_is
from numoe.ops.fragments import RUN, FloatRun, run_of
from numoe.ops.gather import gather
from numoe.ops.grids import SPAN, SPANS, THREADS
from numoe.ops.program import Program
from numoe.ops.quantize_integers import quantize_integers
from numoe.ops.row_writers import REDUCTION_BYTES, largest_in_block
from numoe.ops.values import fp8_scale, largest_magnitude, read_run, write_fp8_run
from ptx.device import Stride
from ptx.instructions.arithmetic import maximum, quotient
from ptx.instructions.memory import store_float_if
from ptx.instructions.threads import block_index, thread_index, wait_for_previous_kernel
from ptx.language import device_function, each, float32, fold, int32, int64

QUANTIZED_PRESETS = (  # In either role, as is float32.
    *("fp8_block", "fp8_channel", "bf16", "fp16", "mxfp8", "mxfp4", "nvfp4"),
    *("int4_g32", "int4_g128", "uint4_g32", "uint4_g128"),
)
_ROW_OFFSETS = tuple(range(0, SPAN, SPANS))
_COLUMN_MULTIPLE = 32


def quantize(program: Program, x: Tensor, out: Encoded) -> None:
    """x is [rows, columns] or [E, rows, columns], and `out` is dense."""
    *matrices, rows, columns = x.shape
    if out.data.dtype != FLOAT32:
        check_rows("x", x)
        if columns % _COLUMN_MULTIPLE:
            raise ValueError(f"x has {columns} columns; the kernels need a multiple of {_COLUMN_MULTIPLE}")
    if out.format.block == (SPAN, SPAN):
        blocks = math.prod(matrices) * ceil_div(rows, SPAN) * ceil_div(columns, SPAN)
        arguments = dense_rows(x), settled_strides(x)[0], dense_rows(out), rows, columns
        program.launch(_quantize_weights(program.device.arch), blocks, *arguments, shared_bytes=REDUCTION_BYTES)
    elif out.format.element_type.is_integer:
        quantize_integers(program, x, out)
    elif out.data.dtype != FLOAT32 or not matrices:
        gather(program, x, None, out)
    else:
        for index in range(x.shape[0]):
            gather(program, _matrix(x, index), None, out.map(partial(_matrix, index=index)))


def _matrix(tensor: Tensor, index: int) -> Tensor:
    return narrow(tensor, 0, index, 1)._replace(shape=tensor.shape[1:], strides=tensor.strides[1:])


@device_function
def _read_if_inside(offset: int, x: DenseRows, row: int, column: int, rows: int, columns: int) -> FloatRun:
    return read_run(x, row + offset, column) if (row + offset < rows) & (column < columns) else run_of(float32(0))


@device_function
def _write_if_inside(run: FloatRun, offset: int, address: int, stride: int, inverse: float, rows_left: int) -> None:
    write_fp8_run(run, address + offset * stride, inverse, offset < rows_left)


@compiled_as_is(THREADS, "quantize_weights")
def _quantize_weights(x: DenseRows, matrix_stride: Stride, out: DenseRows, rows: int, columns: int) -> None:
    """A thread block takes one 128x128 block."""
    column_blocks = int32((columns + SPAN - 1) >> 7)
    row_blocks = int32((rows + SPAN - 1) >> 7)
    block_row = quotient(block_index(), column_blocks)  # Counted through all the matrices.
    matrix = quotient(block_row, row_blocks)
    row = int32((block_row - matrix * row_blocks) * SPAN + (thread_index() >> 4))
    column = int32((block_index() - block_row * column_blocks) * SPAN + (thread_index() & 15) * RUN)
    wait_for_previous_kernel()
    source = DenseRows(x.address + matrix * matrix_stride, x.stride, x.kind, x.scales)
    runs = each(_read_if_inside, _ROW_OFFSETS, source, row, column, rows, columns)

    scale, inverse = fp8_scale(largest_in_block(fold(maximum, float32(0), each(largest_magnitude, runs))))

    address = out.address + (int64(matrix) * rows + row) * out.stride + column
    each(_write_if_inside, runs, _ROW_OFFSETS, address, out.stride, inverse, (rows - row) * (column < columns))
    store_float_if(out.scales.address + 4 * block_index(), scale, thread_index() == 0)
