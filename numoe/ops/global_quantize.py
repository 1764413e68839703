"""Gather and activation for a format with a global scale. A thread block reads all that shares one, twice."""

from collections.abc import Callable
from typing import Any

from emulate.activations import Resolved
from emulate.formats import Format
from numoe.ops.block_scales import block_writer, global_scale_chooser
from numoe.ops.formulas import activation_function
from numoe.ops.operands import Rows
from numoe.ops.quantize import THREADS, largest_in_block
from numoe.ops.values import RUN, largest_magnitude, read_run, run_of
from ptx.device import Pointer, Stride
from ptx.gemm.arguments import Groups
from ptx.gemm.scheduler import filled_rows, has_expert
from ptx.instructions.arithmetic import maximum, quotient
from ptx.instructions.memory import load_int_if, store_float_if
from ptx.instructions.threads import block_index, let_next_kernel_start, thread_index, wait_for_previous_kernel
from ptx.language import Operation, device_function, each, float32, int32, int64


def _quantizer(format: Format, arch: str, read: Operation) -> Operation:
    """`quantize(source, target, global_scales, rows, columns)` takes its values from `read(source, row, column)`."""
    write, choose_global_scale = block_writer(format, arch), global_scale_chooser(format)

    @device_function
    def read_turn(turn: int, source: Any, rows: int, columns: int) -> tuple[Any, int, int, bool]:
        number = int32(turn * THREADS + thread_index())
        row = quotient(number, columns >> 3)
        column = int32((number - row * (columns >> 3)) * RUN)
        return read(source, row, column) if row < rows else run_of(float32(0)), row, column, row < rows

    @device_function
    def quantize(source: Any, target: Rows, global_scales: int, rows: int, columns: int) -> None:
        turns, largest = quotient(rows * (columns >> 3) + THREADS - 1, THREADS), float32(0)
        for turn in range(turns):
            largest = maximum(largest, largest_magnitude(read_turn(turn, source, rows, columns)[0]))
        scale = choose_global_scale(largest_in_block(largest))
        store_float_if(global_scales + 4 * block_index(), scale, thread_index() == 0)
        for turn in range(turns):
            run, row, column, live = read_turn(turn, source, rows, columns)
            place = int64(block_index()) * rows + row
            scales = target.scales.address + place * target.scales.row_stride
            write(run, target.address + place * target.stride, scales, column, live, scale)

    return quantize


def gather(format: Format, arch: str) -> Callable[..., None]:
    """Block b takes the `rows` rows that start `sources[b]` steps into x: zeros for -1, and b steps without sources."""

    @device_function
    def read(source: Any, row: int, column: int) -> Any:
        x, present = source
        return read_run(x, row, column) if present else run_of(float32(0))

    quantize = _quantizer(format, arch, read)

    def kernel(
        x: Rows, step: Stride, sources: Pointer, target: Rows, global_scales: Pointer, rows: int, columns: int
    ) -> None:
        let_next_kernel_start()
        wait_for_previous_kernel()
        index = load_int_if(block_index(), sources + 4 * block_index(), sources != 0)
        first = Rows(x.address + index * step, x.stride, x.kind, x.scales)
        quantize((first, index >= 0), target, global_scales, rows, columns)

    return kernel


def activate(format: Format, arch: str, activation: Resolved) -> Callable[..., None]:
    """Block b takes row b."""
    function = activation_function(activation)

    @device_function
    def read(source: Any, row: int, column: int) -> Any:
        gate, up = source
        return each(function, read_run(gate, block_index(), column), read_run(up, block_index(), column))

    quantize = _quantizer(format, arch, read)

    def kernel(gate: Rows, up: Rows, target: Rows, global_scales: Pointer, groups: Groups, columns: int) -> None:
        let_next_kernel_start()
        wait_for_previous_kernel()
        if block_index() < filled_rows(groups) and has_expert(groups, block_index()):
            quantize((gate, up), target, global_scales, int32(1), columns)

    return kernel
