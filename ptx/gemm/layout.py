"""Where rows and their block scales lie in shared memory.

Byte scales come in atoms of 32 or 128 rows, with one word for each row, ordered [row in a quarter][quarter]. That is
what `tcgen05.cp` takes, and it gives `mma.sync` the scales of four instructions in one load.
"""

from ptx.instructions.arithmetic import quotient
from ptx.instructions.operand_types import SWIZZLE_BYTES
from ptx.instructions.wgmma import SQUARE_BYTES, SQUARE_SIDE
from ptx.language import device_function, int32


@device_function
def swizzled(row: int, byte: int) -> int:
    """Where a byte of a row lies in a tile."""
    return row * SWIZZLE_BYTES + (byte ^ (row & 7) << 4)


@device_function
def in_squares(row: int, byte: int) -> int:
    """`swizzled` for an MN-major tile and a transposing `ldmatrix`: the row's place among 8 counts along K instead."""
    return int32(row // SQUARE_SIDE * SQUARE_BYTES + swizzled((byte >> 1) + (row & 7), 2 * (row & SQUARE_SIDE - 8)))


@device_function
def weight_row(row: int) -> int:
    """Which row of weights a permuted tile has in a row of shared memory: 8q + 2j + b for 8j + 2q + b of each 32.

    A thread's sums are for rows 8j + 2q + b, q being its place in a quad. The permutation makes them 8 neighbouring
    columns of the result, which it stores with one instruction and no shared memory.
    """
    return int32(row & ~0b11110 | (row & 0b110) << 2 | row >> 2 & 0b110)


@device_function
def place_in_atom(row: int, atom_rows: int) -> int:
    """Counted in words."""
    quarter = quotient(row, atom_rows >> 2)
    return int32(4 * (row - quarter * (atom_rows >> 2)) + quarter)


@device_function
def row_in_atom(place: int, atom_rows: int) -> int:
    return int32((place >> 2) + (place & 3) * (atom_rows >> 2))
