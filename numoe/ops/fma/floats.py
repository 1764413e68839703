"""Gather and the activation into float32, for callers who run the stages one by one. A thread takes one value."""

from collections.abc import Callable

from emulate.activations import Resolved
from numoe.ops.fma.slots import place_of_thread, write_value
from numoe.ops.formulas import activation_function
from numoe.ops.operands import Table
from numoe.ops.values import read_value
from ptx.device import Pointer
from ptx.instructions.memory import load_int_if
from ptx.instructions.threads import wait_for_previous_kernel
from ptx.language import float32


def gather(x: Table, sources: Pointer, columns: int, out: Table) -> None:
    """Row r is row `sources[r]` of x: zeros where that is -1, and row r if there are no sources."""
    row, column = place_of_thread(columns)
    wait_for_previous_kernel()
    if column < columns:
        token = load_int_if(row, sources + 4 * row, sources != 0)
        write_value(read_value(x, token, column) if token >= 0 else float32(0), out, row, column)


def activate(activation: Resolved) -> Callable[..., None]:
    function = activation_function(activation)

    def kernel(gate: Table, up: Table, columns: int, out: Table) -> None:
        row, column = place_of_thread(columns)
        wait_for_previous_kernel()
        if column < columns:
            write_value(function(read_value(gate, row, column), read_value(up, row, column)), out, row, column)

    return kernel
