"""Reads from the small strided tables that kernels are given."""

from ptx.gemm.arguments import Indices, PerRow
from ptx.instructions.memory import load_float_if, load_int, load_long
from ptx.language import device_function, int32, int64, select


@device_function
def read_index(table: Indices, token: int, slot: int) -> int:
    """An entry of the table, or -1 for none."""
    address = table.address + token * table.token_stride + slot * table.slot_stride
    value = load_long(address) if table.itemsize == 8 else int64(load_int(address))
    return select((value >= 0) & (value < table.limit), int32(value), -1)


@device_function
def read_per_row(row: int, table: PerRow, expert: int, rows: int, otherwise: float) -> float:
    address = table.address + expert * table.expert_stride + row * table.row_stride
    return load_float_if(otherwise, address, (table.address != 0) & (row < rows))
