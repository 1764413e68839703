"""Reading, quantising and writing values. Most go by runs: eight neighbours in a row, held by one thread."""

from typing import Any

import ml_dtypes
import numpy as np

from emulate.formats.quantizers import SMALLEST_SCALE
from numoe.ops.operands import BFLOAT16, FLOAT32, Rows, Table
from ptx.gemm.epilogues import evens, odds
from ptx.instructions.arithmetic import (
    PACK,
    absolute,
    divide,
    join_halves,
    maximum,
    minimum,
    multiply,
    pack_bf16,
    pack_e4m3,
    pack_fp16,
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
)
from ptx.language import Operation, arrangement, device_function, each, float32, fold, int32, select

RUN = 8
_E4M3_LARGEST = float(ml_dtypes.finfo(ml_dtypes.float8_e4m3fn).max)
SMALLEST_FP8_SCALE = float(SMALLEST_SCALE)

as_run, run_of = arrangement(list(range(RUN))), arrangement([0] * RUN)
_as_halves = arrangement([[0, 1, 2, 3], [4, 5, 6, 7]])


@device_function
def read_value(table: Table, row: int, column: int) -> float:
    address = table.address + row * table.row_stride + column * table.column_stride
    if table.kind == FLOAT32:
        return load_float(address)
    half = int32(load_half(address))
    return select(table.kind == BFLOAT16, unpack_bf16(half)[0], unpack_fp16(half)[0])


@device_function
def read_run(rows: Rows, row: int, column: int) -> Any:
    address = rows.address + row * rows.stride
    if rows.kind == FLOAT32:
        return as_run(load_4_floats(address + 4 * column), load_4_floats(address + 4 * column + 16))
    words = load_4_words(address + 2 * column)
    if rows.kind == BFLOAT16:
        return as_run(each(unpack_bf16, words))
    return as_run(each(unpack_fp16, words))


@device_function
def write_run(run: Any, rows: Rows, row: int, column: int, live: bool) -> None:
    """Rounds to the rows' float type; too large a value becomes infinite."""
    address = rows.address + row * rows.stride
    if rows.kind == FLOAT32:
        each(store_4_floats_if, (address + 4 * column, address + 4 * column + 16), _as_halves(run), live)
    elif rows.kind == BFLOAT16:
        store_4_words_if(address + 2 * column, each(pack_bf16, evens(run), odds(run)), live)
    else:
        store_4_words_if(address + 2 * column, each(pack_fp16, evens(run), odds(run)), live)


@device_function
def _larger_magnitude(largest: float, value: float) -> float:
    return maximum(largest, absolute(value))


@device_function
def largest_magnitude(run: Any) -> float:
    return fold(_larger_magnitude, float32(0), run)


@device_function
def fp8_scale(largest: float) -> tuple[float, float]:
    """A block's scale, and what its values are multiplied by."""
    scale = maximum(divide(largest, _E4M3_LARGEST), SMALLEST_FP8_SCALE)
    return scale, divide(1.0, scale)


@device_function
def write_fp8_run(run: Any, address: int, inverse: float, live: bool) -> None:
    run = each(multiply, run, inverse)
    first, second, third, fourth = each(pack_e4m3, evens(run), odds(run))
    store_2_words_if(address, (join_halves(first, second), join_halves(third, fourth)), live)


def saturating_writer(dtype: str) -> Operation:
    """`write(run, address, live)` quantises to a 16-bit type: finite values stay finite."""
    pack, largest = PACK[dtype], float(ml_dtypes.finfo(np.dtype(dtype)).max)

    @device_function
    def saturate(value: float) -> float:
        return select(absolute(value) == float32(np.inf), value, maximum(minimum(value, largest), -largest))

    @device_function
    def write(run: Any, address: int, live: bool) -> None:
        run = each(saturate, run)
        store_4_words_if(address, each(pack, evens(run), odds(run)), live)

    return write
