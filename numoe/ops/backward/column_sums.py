"""A bias's gradient: for each group, the sum of its rows. A warp takes a run of columns, a lane some rows."""

from emulate.integers import ceil_div
from numoe.arrays.tensor import Tensor
from numoe.ops.arguments import DenseRows, StridedMatrix, dense_rows, strided_matrix
from numoe.ops.compiled import compiled_as_is
from numoe.ops.elementary import BUTTERFLY, add_across
from numoe.ops.fragments import RUN, run_of
from numoe.ops.grids import THREADS
from numoe.ops.program import Program, pointer
from numoe.ops.values import read_run, write_value
from ptx.device import Pointer
from ptx.gemm.arguments import Groups
from ptx.instructions.arithmetic import fma, quotient
from ptx.instructions.memory import load_float_if, load_int_if
from ptx.instructions.threads import WARP, block_index, lane_index, wait_for_previous_kernel, warp_index
from ptx.language import device_function, each, float32, fold, int32

_BLOCK_COLUMNS = RUN * THREADS // WARP
_WITHIN_RUN = tuple(range(RUN))


def column_sums(
    program: Program,
    rows: Tensor,
    groups: Groups,
    out: Tensor,
    sources: Tensor | None = None,
    factors: Tensor | None = None,
) -> None:
    """Row r is `rows[sources[r]]` times `factors[r]`, with those that there are. Rows are padded to whole runs."""
    count, columns = out.shape
    arguments = dense_rows(rows), pointer(sources), pointer(factors), groups, columns, strided_matrix(out)
    program.launch(_column_sums(program.device.arch), count * ceil_div(columns, _BLOCK_COLUMNS), *arguments)


@device_function
def _write(total: float, offset: int, out: StridedMatrix, group: int, column: int, columns: int) -> None:
    total = fold(add_across, total, BUTTERFLY)
    if lane_index() == 0 and column + offset < columns:
        write_value(total, out, group, column + offset)


@compiled_as_is(THREADS, "column_sums")
def _column_sums(
    rows: DenseRows, sources: Pointer, factors: Pointer, groups: Groups, columns: int, out: StridedMatrix
) -> None:
    blocks_in_row = quotient(columns + _BLOCK_COLUMNS - 1, _BLOCK_COLUMNS)
    group = quotient(block_index(), blocks_in_row)
    column = int32((block_index() - group * blocks_in_row) * _BLOCK_COLUMNS + RUN * warp_index())
    wait_for_previous_kernel()
    if column >= columns:
        return
    address = groups.offsets + group * groups.offset_stride
    start = load_int_if(0, address, groups.offsets != 0)
    end = load_int_if(groups.rows, address + groups.offset_stride, groups.offsets != 0)
    totals = run_of(float32(0))
    for row in range(start + lane_index(), end, WARP):
        run = read_run(rows, load_int_if(row, sources + 4 * row, sources != 0), column)
        totals = each(fma, run, load_float_if(1.0, factors + 4 * row, factors != 0), totals)
    each(_write, totals, _WITHIN_RUN, out, group, column, columns)
