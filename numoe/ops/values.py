"""Reading, quantising and writing values. Most go by runs: eight neighbours in a row, held by one thread."""

import ml_dtypes
import numpy as np

from emulate.formats.quantizers import SMALLEST_SCALE
from numoe.ops.arguments import BFLOAT16_KIND, FLOAT32_KIND, DenseRows, Matrices, StridedMatrix
from numoe.ops.fragments import FloatRun, quads_of_run
from ptx.instructions.arithmetic import (
    PACK,
    UNPACK,
    absolute,
    clamp,
    divide,
    fma,
    join_halves,
    maximum,
    multiply,
    pack_bf16,
    pack_fp16,
    quotient,
    unpack_bf16,
    unpack_fp16,
)
from ptx.instructions.memory import (
    load_4_floats,
    load_4_words,
    load_float,
    load_half,
    store_2_words_if,
    store_4_floats_if,
    store_4_words_if,
    store_float_if,
    store_half_if,
)
from ptx.instructions.narrow_floats import pack_e4m3
from ptx.language import (
    Floats,
    Operation,
    Words,
    device_function,
    each,
    evens,
    flatten,
    float32,
    fold,
    int32,
    odds,
    select,
)

_E4M3_LARGEST = float(ml_dtypes.finfo(ml_dtypes.float8_e4m3fn).max)
_NEGLIGIBLE = 2.0**-149
SMALLEST_FP8_SCALE = float(SMALLEST_SCALE)


@device_function
def read_float(matrix: StridedMatrix, row: int, column: int) -> float:
    """From a matrix that is known to be float32."""
    return load_float(matrix.address + row * matrix.row_stride + column * matrix.column_stride)


@device_function
def _read_half(matrix: StridedMatrix, row: int, column: int) -> float:
    half = int32(load_half(matrix.address + row * matrix.row_stride + column * matrix.column_stride))
    return select(matrix.kind == BFLOAT16_KIND, unpack_bf16(half)[0], unpack_fp16(half)[0])


@device_function
def read_value(matrix: StridedMatrix, row: int, column: int) -> float:
    return read_float(matrix, row, column) if matrix.kind == FLOAT32_KIND else _read_half(matrix, row, column)


@device_function
def read_values(matrix: StridedMatrix, row: int, columns: Words) -> Floats:
    """All the loads are under way together."""
    if matrix.kind == FLOAT32_KIND:
        return each(read_float, matrix, row, columns)
    return each(_read_half, matrix, row, columns)


@device_function
def write_value(value: float, matrix: StridedMatrix, row: int, column: int) -> None:
    address = matrix.address + row * matrix.row_stride + column * matrix.column_stride
    half = select(matrix.kind == BFLOAT16_KIND, pack_bf16(value, value), pack_fp16(value, value))
    store_float_if(address, value, matrix.kind == FLOAT32_KIND)
    store_half_if(address, half, matrix.kind != FLOAT32_KIND)


@device_function
def rows_from(x: Matrices, row: int) -> DenseRows:
    """The rest of that row's matrix."""
    matrix = quotient(row, x.rows)
    return DenseRows(x.first.address + matrix * x.stride + (row - matrix * x.rows) * x.first.stride, *x.first[1:])


@device_function
def read_run(rows: DenseRows, row: int, column: int) -> FloatRun:
    address = rows.address + row * rows.stride
    if rows.kind == FLOAT32_KIND:
        return flatten(load_4_floats(address + 4 * column), load_4_floats(address + 4 * column + 16))
    words = load_4_words(address + 2 * column)
    if rows.kind == BFLOAT16_KIND:
        return flatten(each(unpack_bf16, words))
    return flatten(each(unpack_fp16, words))


@device_function
def read_two_runs(first: DenseRows, second: DenseRows, row: int, column: int) -> tuple[FloatRun, FloatRun]:
    """In the usual case, the second load does not wait for the first."""
    if (first.kind != BFLOAT16_KIND) | (second.kind != BFLOAT16_KIND):
        return read_run(first, row, column), read_run(second, row, column)
    first_words = load_4_words(first.address + row * first.stride + 2 * column)
    second_words = load_4_words(second.address + row * second.stride + 2 * column)
    return flatten(each(unpack_bf16, first_words)), flatten(each(unpack_bf16, second_words))


@device_function
def write_run(run: FloatRun, rows: DenseRows, row: int, column: int, live: bool) -> None:
    """Rounds to the rows' float type; too large a value becomes infinite."""
    address = rows.address + row * rows.stride
    if rows.kind == FLOAT32_KIND:
        each(store_4_floats_if, (address + 4 * column, address + 4 * column + 16), quads_of_run(run), live)
    elif rows.kind == BFLOAT16_KIND:
        store_4_words_if(address + 2 * column, each(pack_bf16, evens(run), odds(run)), live)
    else:
        store_4_words_if(address + 2 * column, each(pack_fp16, evens(run), odds(run)), live)


@device_function
def _larger_magnitude(largest: float, value: float) -> float:
    return maximum(largest, absolute(value))


@device_function
def largest_magnitude(run: FloatRun) -> float:
    return fold(_larger_magnitude, float32(0), run)


@device_function
def fp8_scale(largest: float) -> tuple[float, float]:
    """A block's scale, and what its values are multiplied by."""
    scale = maximum(divide(largest, _E4M3_LARGEST), SMALLEST_FP8_SCALE)
    return scale, divide(1.0, scale)


@device_function
def fp8_run(run: FloatRun, inverse: float) -> Words:
    run = each(multiply, run, inverse)
    first, second, third, fourth = each(pack_e4m3, evens(run), odds(run))
    return join_halves(first, second), join_halves(third, fourth)


@device_function
def write_fp8_run(run: FloatRun, address: int, inverse: float, live: bool) -> None:
    store_2_words_if(address, fp8_run(run, inverse), live)


def saturator(dtype: str) -> Operation:
    """`saturate(value)` keeps a finite value from rounding to infinity in a 16-bit type."""
    largest = float(ml_dtypes.finfo(np.dtype(dtype)).max)

    @device_function
    def saturate(value: float) -> float:
        return fma(value, _NEGLIGIBLE, clamp(value, largest))  # The product brings back only infinities and NaNs.

    return saturate


def run_rounder(dtype: str) -> Operation:
    """`rounded(run)` is the run as if it had been stored in a 16-bit type."""
    pack, unpack = PACK[dtype], UNPACK[dtype]

    @device_function
    def rounded(run: FloatRun) -> FloatRun:
        return flatten(each(unpack, each(pack, evens(run), odds(run))))

    return rounded


def saturating_writer(dtype: str) -> Operation:
    """`write(run, address, live)` quantises to a 16-bit type."""
    pack = PACK[dtype]
    saturate = saturator(dtype)

    @device_function
    def write(run: FloatRun, address: int, live: bool) -> None:
        run = each(saturate, run)
        store_4_words_if(address, each(pack, evens(run), odds(run)), live)

    return write
