"""Zeroing the rows of a GEMM's result that no group covers: those before the first offset, and from the last on."""

from numoe.arrays.tensor import Tensor
from numoe.ops.arguments import DenseRows, dense_rows
from numoe.ops.compiled import compiled_as_is
from numoe.ops.grids import THREADS, count_pieces, place_of_run
from numoe.ops.program import Program, pointer
from ptx.device import Pointer
from ptx.instructions.memory import load_int_if, store_4_words_if
from ptx.instructions.threads import block_index, wait_for_previous_kernel
from ptx.language import int32, int64


def clear_ungrouped(program: Program, offsets: Tensor, out: Tensor) -> None:
    rows, columns = out.shape
    row_bytes = columns * out.dtype.itemsize
    last = pointer(offsets, (offsets.shape[0] - 1) * offsets.strides[0])
    arguments = dense_rows(out), rows, row_bytes, pointer(offsets), last
    program.launch(_clear_ungrouped(program.device.arch), count_pieces(rows, row_bytes), *arguments)


@compiled_as_is(THREADS, "clear_ungrouped")
def _clear_ungrouped(out: DenseRows, rows: int, row_bytes: int, first: Pointer, last: Pointer) -> None:
    row, byte = place_of_run(int64(block_index()), row_bytes)
    wait_for_previous_kernel()
    live = (row < rows) & (byte < row_bytes) & (byte & 15 == 0)
    live &= (row < load_int_if(0, first, live)) | (row >= load_int_if(0, last, live))
    zero = int32(0)
    store_4_words_if(out.address + row * out.stride + byte, (zero, zero, zero, zero), live)
