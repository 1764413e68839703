"""Two ways to spread a matrix over a grid of thread blocks: a run for each thread, or one value."""

from emulate.integers import ceil_div
from numoe.ops.fragments import RUN
from ptx.instructions.arithmetic import quotient
from ptx.instructions.threads import block_index, thread_index
from ptx.language import device_function, int32

THREADS = 256
SPAN = 128  # The columns that neighbouring threads take together: those of one FP8 scale.
SPANS = THREADS // (SPAN // RUN)  # In a piece, which is what a thread block takes at once.


def count_pieces(rows: int, columns: int) -> int:
    return ceil_div(rows * ceil_div(columns, SPAN), SPANS)


@device_function
def place_of_run(piece: int, columns: int) -> tuple[int, int]:
    """This thread's row, and the first column of its run."""
    span = int32(piece * SPANS + (thread_index() >> 4))
    spans_in_row = int32((columns + SPAN - 1) >> 7)
    row = quotient(span, spans_in_row)
    return row, int32((span - row * spans_in_row) * SPAN + (thread_index() & 15) * RUN)


def count_blocks_by_value(rows: int, columns: int) -> int:
    return rows * ceil_div(columns, THREADS)


@device_function
def place_of_value(columns: int) -> tuple[int, int]:
    """This thread's row, and its column, which may be past the last."""
    blocks_in_row = quotient(columns + THREADS - 1, THREADS)
    row = quotient(block_index(), blocks_in_row)
    return row, int32((block_index() - row * blocks_in_row) * THREADS + thread_index())
