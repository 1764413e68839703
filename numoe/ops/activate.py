"""The activation of gate and up, quantised for the next GEMM."""

from emulate.activations import ResolvedActivation
from emulate.formats import Format
from numoe.arrays.tensor import FLOAT32, Encoded, Tensor
from numoe.ops.arguments import DenseRows, StridedMatrix, check_rows, dense_rows, strided_matrix
from numoe.ops.compiled import KernelDefinition, compiled
from numoe.ops.formulas import activation_function
from numoe.ops.fragments import FloatRun, run_of
from numoe.ops.grids import SPAN, SPANS, THREADS, count_blocks_by_value, count_pieces, place_of_run, place_of_value
from numoe.ops.program import Program, pointer
from numoe.ops.row_writers import REDUCTION_BYTES, globally_scaled_writer, run_writer
from numoe.ops.values import read_run, read_value, write_value
from ptx.device import Pointer
from ptx.gemm.arguments import Groups
from ptx.gemm.scheduler import filled_rows, has_expert
from ptx.instructions.arithmetic import quotient
from ptx.instructions.threads import block_count, block_index, let_next_kernel_start, wait_for_previous_kernel
from ptx.language import device_function, each, float32, int32, select
from ptx.targets import Target


def activate(
    program: Program,
    gate: Tensor,
    up: Tensor,
    activation: ResolvedActivation,
    groups: Groups,
    out: Encoded,
    blocks_per_sm: int,
) -> None:
    """Rows that are in no group may be left out. A small `blocks_per_sm` leaves room for the next kernel to start."""
    rows, columns = out.shape
    arch = program.device.arch
    if out.data.dtype == FLOAT32:
        arguments = strided_matrix(gate), strided_matrix(up), columns, strided_matrix(out.data)
        return program.launch(_activate_floats(arch, activation), count_blocks_by_value(rows, columns), *arguments)
    check_rows("gate", gate)
    check_rows("up", up)
    places = dense_rows(gate), dense_rows(up), dense_rows(out)
    if out.global_scale is None:
        blocks = min(count_pieces(rows, columns), blocks_per_sm * program.device.multiprocessors)
        program.launch(_activate_runs(arch, out.format, activation), blocks, *places, groups, columns)
    else:
        kernel = _activate_globally(arch, out.format, activation)
        program.launch(kernel, rows, *places, pointer(out.global_scale), groups, columns, shared_bytes=REDUCTION_BYTES)


@compiled
def _activate_runs(target: Target, format: Format, activation: ResolvedActivation) -> KernelDefinition:
    write = run_writer(format, target.name)
    function = activation_function(activation)

    def swiglu(gate: DenseRows, up: DenseRows, out: DenseRows, groups: Groups, columns: int) -> None:
        """Few blocks take the pieces in turn, so that the next GEMM finds room to start fetching its weights."""
        let_next_kernel_start()
        rows = filled_rows(groups)
        pieces = quotient(rows * ((columns + SPAN - 1) >> 7) + SPANS - 1, SPANS)
        # A first turn on no data fetches the instructions while the previous kernel still runs.
        for piece in range(block_index() - block_count(), pieces, block_count()):
            row, column = place_of_run(piece, columns)
            live = piece >= 0 and row < rows and column < columns and has_expert(groups, row)
            if piece >= 0:
                wait_for_previous_kernel()
            gates = ups = run_of(float32(0))
            if live:
                gates = read_run(gate, row, column)
                ups = read_run(up, row, column)
            write(each(select, live, each(function, gates, ups), 0.0), out, row, column, live)
        wait_for_previous_kernel()

    return KernelDefinition(swiglu, THREADS)


@compiled
def _activate_globally(target: Target, format: Format, activation: ResolvedActivation) -> KernelDefinition:
    function = activation_function(activation)

    @device_function
    def read(source: tuple[DenseRows, DenseRows], row: int, column: int) -> FloatRun:
        gate, up = source
        return each(function, read_run(gate, block_index(), column), read_run(up, block_index(), column))

    write = globally_scaled_writer(format, target.name, read)

    def swiglu(
        gate: DenseRows, up: DenseRows, out: DenseRows, global_scales: Pointer, groups: Groups, columns: int
    ) -> None:
        """Block b takes row b."""
        let_next_kernel_start()
        wait_for_previous_kernel()
        if block_index() < filled_rows(groups) and has_expert(groups, block_index()):
            write((gate, up), out, global_scales, int32(1), columns)

    return KernelDefinition(swiglu, THREADS)


@compiled
def _activate_floats(target: Target, activation: ResolvedActivation) -> KernelDefinition:
    function = activation_function(activation)

    def activate_floats(gate: StridedMatrix, up: StridedMatrix, columns: int, out: StridedMatrix) -> None:
        row, column = place_of_value(columns)
        wait_for_previous_kernel()
        if column < columns:
            write_value(function(read_value(gate, row, column), read_value(up, row, column)), out, row, column)

    return KernelDefinition(activate_floats, THREADS)
