"""Kernels that produce a GEMM's operands: gather and SwiGLU, each with its quantising, and the weights' quantiser."""

from collections.abc import Callable
from typing import Any

from emulate.activations import Resolved
from emulate.formats import Format
from numoe.ops.block_scales import block_writer, has_byte_scales
from numoe.ops.elementary import BUTTERFLY, maximum_across
from numoe.ops.formulas import activation_function
from numoe.ops.operands import BLOCK, E4M3, Rows
from numoe.ops.values import (
    RUN,
    SMALLEST_FP8_SCALE,
    fp8_scale,
    largest_magnitude,
    read_run,
    run_of,
    saturating_writer,
    write_fp8_run,
)
from ptx.device import Pointer, Stride
from ptx.gemm.arguments import Groups
from ptx.gemm.scheduler import filled_rows, has_expert
from ptx.instructions.arithmetic import maximum, quotient
from ptx.instructions.memory import (
    load_4_words_if,
    load_float,
    load_int_if,
    load_shared_float,
    store_4_words_if,
    store_float_if,
    store_shared_float,
)
from ptx.instructions.threads import (
    WARP,
    block_count,
    block_index,
    lane_index,
    let_next_kernel_start,
    sync_block,
    thread_index,
    wait_for_previous_kernel,
)
from ptx.language import Operation, device_function, each, float32, fold, int32, int64, select, shared_memory

THREADS = 256
BLOCK_THREADS = BLOCK // RUN
SPANS = THREADS // BLOCK_THREADS  # Stretches of 128 columns in a piece, which is what a thread block takes at once.
_ACROSS_SPAN = (8, 4, 2, 1)
_ROW_OFFSETS = tuple(range(0, BLOCK, SPANS))
WARPS = THREADS // WARP
SHARED_BYTES = 4 * WARPS


def count_pieces(rows: int, columns: int) -> int:
    return -(-rows * -(-columns // BLOCK) // SPANS)


@device_function
def _place(piece: int, columns: int) -> tuple[int, int]:
    """This thread's row, and the first column of its run."""
    span, spans_in_row = int32(piece * SPANS + (thread_index() >> 4)), int32((columns + BLOCK - 1) >> 7)
    row = quotient(span, spans_in_row)
    return row, int32((span - row * spans_in_row) * BLOCK + (thread_index() & 15) * RUN)


@device_function
def _scale_address(rows: Rows, row: int, column: int) -> int:
    return rows.scales.address + row * rows.scales.row_stride + (column >> 7) * rows.scales.block_stride


def _quantizer(format: Format, arch: str) -> Operation:
    """`write(run, target, row, column, live)`, from all lanes. A run that is not live must be zeros."""
    if has_byte_scales(format):
        write_block = block_writer(format, arch)

        @device_function
        def write_mx(run: Any, target: Rows, row: int, column: int, live: bool) -> None:
            scales = target.scales.address + row * target.scales.row_stride
            write_block(run, target.address + row * target.stride, scales, column, live, float32(1))

        return write_mx
    if format.block is not None:

        @device_function
        def write_fp8(run: Any, target: Rows, row: int, column: int, live: bool) -> None:
            scale, inverse = fp8_scale(fold(maximum_across, largest_magnitude(run), _ACROSS_SPAN))
            write_fp8_run(run, target.address + row * target.stride + column, inverse, live)
            store_float_if(_scale_address(target, row, column), scale, live & (column & (BLOCK - 1) == 0))

        return write_fp8
    write = saturating_writer(format.dtype.name)

    @device_function
    def write_16_bits(run: Any, target: Rows, row: int, column: int, live: bool) -> None:
        write(run, target.address + row * target.stride + 2 * column, live)

    return write_16_bits


def gather(format: Format, arch: str) -> Callable[..., None]:
    """Row r of the target is row `sources[r]`, quantised: zeros where that is -1, and row r if there are no sources."""
    write = _quantizer(format, arch)

    def kernel(x: Rows, sources: Pointer, target: Rows, rows: int, columns: int) -> None:
        let_next_kernel_start()
        row, column = _place(int64(block_index()), columns)
        live = (row < rows) & (column < columns)
        wait_for_previous_kernel()
        token = load_int_if(row, sources + 4 * row, live & (sources != 0))
        run = read_run(x, token, column) if live & (token >= 0) else run_of(float32(0))
        write(run, target, row, column, live)

    return kernel


def activate(format: Format, arch: str, activation: Resolved) -> Callable[..., None]:
    write, function = _quantizer(format, arch), activation_function(activation)

    def kernel(gate: Rows, up: Rows, target: Rows, groups: Groups, columns: int) -> None:
        """Few blocks share the pieces, so that the next GEMM finds room to start fetching its weights."""
        let_next_kernel_start()
        rows = filled_rows(groups)
        pieces = quotient(rows * ((columns + BLOCK - 1) >> 7) + SPANS - 1, SPANS)
        # A first turn on no data fetches the instructions while the previous kernel still runs.
        for piece in range(block_index() - block_count(), pieces, block_count()):
            row, column = _place(piece, columns)
            live = piece >= 0 and row < rows and column < columns and has_expert(groups, row)
            if piece >= 0:
                wait_for_previous_kernel()
            gates = ups = run_of(float32(0))
            if live:
                gates, ups = read_run(gate, row, column), read_run(up, row, column)
            write(each(select, live, each(function, gates, ups), 0.0), target, row, column, live)
        wait_for_previous_kernel()

    return kernel


def gather_codes(x: Rows, sources: Pointer, target: Rows, rows: int, row_bytes: int) -> None:
    """`gather` for rows that are quantised already. It moves bytes, in pairs where `gather` has columns."""
    let_next_kernel_start()
    row, pair = _place(int64(block_index()), int32(row_bytes >> 1))
    byte = int32(2 * pair)
    live = (row < rows) & (byte < row_bytes)
    wait_for_previous_kernel()
    token = load_int_if(-1, sources + 4 * row, live)
    zero = int32(0)
    codes = load_4_words_if((zero, zero, zero, zero), x.address + token * x.stride + byte, token >= 0)
    store_4_words_if(target.address + row * target.stride + byte, codes, live)
    if live & (x.kind == E4M3) & (byte & (BLOCK - 1) == 0):
        scale = load_float(_scale_address(x, token, byte)) if token >= 0 else float32(SMALLEST_FP8_SCALE)
        store_float_if(_scale_address(target, row, byte), scale, True)


@device_function
def _read_if_inside(offset: int, x: Rows, row: int, column: int, rows: int, columns: int) -> Any:
    return read_run(x, row + offset, column) if (row + offset < rows) & (column < columns) else run_of(float32(0))


@device_function
def _write_if_inside(run: Any, offset: int, address: int, stride: int, inverse: float, rows_left: int) -> None:
    write_fp8_run(run, address + offset * stride, inverse, offset < rows_left)


@device_function
def largest_in_block(value: float) -> float:
    """Of all the thread block's values. It takes `SHARED_BYTES`, once."""
    largest = fold(maximum_across, value, BUTTERFLY)
    if lane_index() == 0:
        store_shared_float(shared_memory() + 4 * (thread_index() >> 5), largest)
    sync_block()
    return fold(maximum_across, load_shared_float(shared_memory() + 4 * (lane_index() & (WARPS - 1))), BUTTERFLY)


def quantize_weights(x: Rows, matrix_stride: Stride, target: Rows, rows: int, columns: int) -> None:
    """A thread block takes one 128x128 block. The target and its scales are dense."""
    column_blocks, row_blocks = int32((columns + BLOCK - 1) >> 7), int32((rows + BLOCK - 1) >> 7)
    strip = quotient(block_index(), column_blocks)
    matrix = quotient(strip, row_blocks)
    row = int32((strip - matrix * row_blocks) * BLOCK + (thread_index() >> 4))
    column = int32((block_index() - strip * column_blocks) * BLOCK + (thread_index() & 15) * RUN)
    wait_for_previous_kernel()
    source = Rows(x.address + matrix * matrix_stride, x.stride, x.kind, x.scales)
    runs = each(_read_if_inside, _ROW_OFFSETS, source, row, column, rows, columns)

    scale, inverse = fp8_scale(largest_in_block(fold(maximum, float32(0), each(largest_magnitude, runs))))

    address = target.address + (int64(matrix) * rows + row) * target.stride + column
    each(_write_if_inside, runs, _ROW_OFFSETS, address, target.stride, inverse, (rows - row) * (column < columns))
    store_float_if(target.scales.address + 4 * block_index(), scale, thread_index() == 0)


def clear_ungrouped(target: Rows, rows: int, row_bytes: int, first: Pointer, last: Pointer) -> None:
    """Zeroes the rows before the first offset and from the last on, which no group covers."""
    row, byte = _place(int64(block_index()), row_bytes)
    wait_for_previous_kernel()
    live = (row < rows) & (byte < row_bytes) & (byte & 15 == 0)
    live &= (row < load_int_if(0, first, live)) | (row >= load_int_if(0, last, live))
    zero = int32(0)
    store_4_words_if(target.address + row * target.stride + byte, (zero, zero, zero, zero), live)
