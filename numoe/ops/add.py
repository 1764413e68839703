"""The sum of up to two matrices of floats, with any strides and types. With one it converts, and with none it fills."""

from collections.abc import Sequence

from numoe.arrays.tensor import Tensor
from numoe.ops.arguments import StridedMatrix, strided_matrix
from numoe.ops.compiled import compiled_as_is
from numoe.ops.grids import THREADS, count_blocks_by_value, place_of_value
from numoe.ops.program import Program
from numoe.ops.values import read_value, write_value
from ptx.instructions import arithmetic
from ptx.instructions.threads import wait_for_previous_kernel


def add(program: Program, terms: Sequence[Tensor], out: Tensor, start: float = -0.0) -> None:
    """`out` may have more columns than the terms. Those get `start`."""
    rows, columns = out.shape
    first, second = map(strided_matrix, (*terms, None, None)[:2])
    arguments = first, second, terms[0].shape[1] if terms else 0, float(start), strided_matrix(out), columns
    program.launch(_add(program.device.arch), count_blocks_by_value(rows, columns), *arguments)


@compiled_as_is(THREADS, "add")
def _add(
    first: StridedMatrix, second: StridedMatrix, given: int, start: float, out: StridedMatrix, columns: int
) -> None:
    row, column = place_of_value(columns)
    wait_for_previous_kernel()
    total = start
    if column < given:
        total = arithmetic.add(total, read_value(first, row, column))
        if second.address != 0:
            total = arithmetic.add(total, read_value(second, row, column))
    if column < columns:
        write_value(total, out, row, column)
