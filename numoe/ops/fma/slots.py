"""The weighted sum of a token's slots, and the other small steps that both ways through a layer share."""

from typing import Any

from emulate.formats.ggml import SEGMENT
from numoe.ops.elementary import sigmoid
from numoe.ops.fma.operands import Matrix, Slots
from numoe.ops.operands import BFLOAT16, FLOAT32, Table
from numoe.ops.values import read_value
from ptx.gemm.arguments import Indices
from ptx.gemm.scheduler import read_index
from ptx.instructions.arithmetic import add, fma, pack_bf16, pack_fp16, quotient
from ptx.instructions.memory import load_float, store_float_if, store_half_if
from ptx.instructions.threads import block_index, lane_index, thread_index
from ptx.language import device_function, float32, int32, select

VALUE_THREADS = 256  # Of the kernels in which a thread takes one value.


@device_function
def place_of_thread(columns: int) -> tuple[int, int]:
    """Its row, and its column, which may be past the last."""
    spans = quotient(columns + VALUE_THREADS - 1, VALUE_THREADS)
    row = quotient(block_index(), spans)
    return row, int32((block_index() - row * spans) * VALUE_THREADS + thread_index())


@device_function
def segments_of(columns: int) -> int:
    return int32((columns + SEGMENT - 1) >> 8)


@device_function
def read_float(table: Table, row: int, column: int) -> float:
    return load_float(table.address + row * table.row_stride + column * table.column_stride)


@device_function
def write_value(value: float, table: Table, row: int, column: int) -> None:
    address = table.address + row * table.row_stride + column * table.column_stride
    half = select(table.kind == BFLOAT16, pack_bf16(value, value), pack_fp16(value, value))
    store_float_if(address, value, table.kind == FLOAT32)
    store_half_if(address, half, table.kind != FLOAT32)


@device_function
def biased(total: float, matrix: Matrix, expert: int, row: int) -> float:
    return add(total, read_float(matrix.bias, expert, row)) if matrix.bias.address != 0 else total


@device_function
def expert_of(ids: Indices, token: int, slot: int) -> int:
    return read_index(ids, token, slot) if ids.address != 0 else int32(0)


@device_function
def read_slots(slots: Slots, token: int) -> Any:
    """Each lane's slot of a token: its index, or -1 for none, and its weight."""
    index, weight = int32(-1), float32(1)
    if lane_index() < slots.ids.width:
        index = expert_of(slots.ids, token, lane_index())
        if slots.weights.address != 0:
            weight = read_value(slots.weights, token, lane_index())
    return index, weight


@device_function
def with_shared(total: float, slots: Slots, token: int, column: int) -> float:
    if slots.shared.address == 0:
        return total
    weight = sigmoid(read_float(slots.shared_logits, token, 0)) if slots.shared_logits.address != 0 else float32(1)
    return fma(weight, read_float(slots.shared, token, column), total)
