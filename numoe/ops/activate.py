"""The activation of gate and up, quantised for the next GEMM."""

from emulate.activations import ResolvedActivation
from emulate.formats import Format
from emulate.integers import ceil_div
from emulate.recipe import first_hidden_format
from numoe.arrays.tensor import FLOAT32, Encoded, Tensor
from numoe.ops.arguments import DenseRows, StridedMatrix, check_rows, dense_rows, strided_matrix
from numoe.ops.block_scales import block_writer, global_scale_chooser
from numoe.ops.compiled import KernelDefinition, compiled
from numoe.ops.formulas import activation_function
from numoe.ops.fragments import RUN, FloatRun, quads_of_run, run_of
from numoe.ops.grids import SPAN, SPANS, THREADS, count_blocks_by_value, count_pieces, place_of_run, place_of_value
from numoe.ops.program import Program, pointer
from numoe.ops.row_writers import REDUCTION_BYTES, largest_in_warps, run_writer
from numoe.ops.values import largest_magnitude, read_run, read_two_runs, read_value, run_rounder, saturator, write_value
from ptx.device import Pointer
from ptx.gemm.arguments import Groups
from ptx.gemm.scheduler import filled_rows, has_expert
from ptx.instructions.arithmetic import maximum, quotient
from ptx.instructions.memory import load_shared_4_floats, store_float_if, store_shared_4_floats
from ptx.instructions.threads import (
    WARP,
    block_count,
    block_index,
    let_next_kernel_start,
    sync_block,
    thread_index,
    wait_for_previous_kernel,
)
from ptx.language import Operation, device_function, each, flatten, float32, int32, select, shared_memory
from ptx.targets import Target

# For each multiprocessor. Few blocks leave room for the next GEMM to start fetching its weights.
_FEW_BLOCKS = 2
_FEW_PIECES = 8
_MANY_BLOCKS = 16
_WARPS = THREADS // WARP
_TURN_BYTES = 4 * RUN * THREADS
_KEPT_TURNS = 8  # Any more are computed twice.


def activate(
    program: Program,
    gate: Tensor,
    up: Tensor,
    activation: ResolvedActivation,
    groups: Groups,
    out: Encoded,
) -> None:
    """Rows that are in no group may be left out."""
    rows, columns = out.shape
    arch = program.device.arch
    if out.data.dtype == FLOAT32:
        strided = strided_matrix(gate), strided_matrix(up), columns, strided_matrix(out.data)
        return program.launch(_activate_floats(arch, activation), count_blocks_by_value(rows, columns), *strided)
    check_rows("gate", gate)
    check_rows("up", up)
    if out.global_scale is not None:
        return _launch_by_rows(program, gate, up, activation, groups, out)
    blocks = min(count_pieces(rows, columns), _most_blocks(program, out))
    places = dense_rows(gate), dense_rows(up), dense_rows(out)
    program.launch(_activate_runs(arch, out.format, activation), blocks, *places, groups, columns)


def quantize_hidden(program: Program, hidden: Tensor, groups: Groups, out: Encoded) -> None:
    """The rest of `activate`, where GEMM 1 has written the values in their first format."""
    _launch_by_rows(program, hidden, hidden, None, groups, out)


def _launch_by_rows(
    program: Program, gate: Tensor, up: Tensor, activation: ResolvedActivation | None, groups: Groups, out: Encoded
) -> None:
    rows, columns = out.shape
    kernel = _activate_globally(program.device.arch, out.format, activation)
    warps = _warps_to_a_row(columns) if rows > _FEW_BLOCKS * program.device.multiprocessors else _WARPS
    kept_bytes = _TURN_BYTES * min(ceil_div(columns, warps * WARP * RUN), _KEPT_TURNS)
    blocks = min(ceil_div(rows * warps, _WARPS), _most_blocks(program, out))
    arguments = dense_rows(gate), dense_rows(up), dense_rows(out), pointer(out.global_scale), groups, columns, warps
    program.launch(kernel, blocks, *arguments, shared_bytes=REDUCTION_BYTES + kept_bytes)


def _most_blocks(program: Program, out: Encoded) -> int:
    multiprocessors = program.device.multiprocessors
    is_small = count_pieces(*out.shape) <= _FEW_PIECES * multiprocessors
    return multiprocessors * (_FEW_BLOCKS if is_small else _MANY_BLOCKS)


def _warps_to_a_row(columns: int) -> int:
    """The fewest that take it in three turns."""
    return min(1 << (ceil_div(columns, 3 * WARP * RUN) - 1).bit_length(), _WARPS)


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
                gates, ups = read_two_runs(gate, up, row, column)
            write(each(select, live, each(function, gates, ups), 0.0), out, row, column, live)
        wait_for_previous_kernel()

    return KernelDefinition(swiglu, THREADS)


@device_function
def _read_activated(hidden: DenseRows, _: DenseRows, row: int, column: int, live: bool) -> FloatRun:
    return read_run(hidden, row, column) if live else run_of(float32(0))


def _activating_reader(format: Format, activation: ResolvedActivation) -> Operation:
    function = activation_function(activation)
    is_rounded = first_hidden_format(format) != format
    saturate, rounded = saturator("bfloat16"), run_rounder("bfloat16")

    @device_function
    def read(gate: DenseRows, up: DenseRows, row: int, column: int, live: bool) -> FloatRun:
        gates = ups = run_of(float32(0))
        if live:
            gates, ups = read_two_runs(gate, up, row, column)
        run = each(select, live, each(function, gates, ups), 0.0)
        return rounded(each(saturate, run)) if is_rounded else run

    return read


@compiled
def _activate_globally(target: Target, format: Format, activation: ResolvedActivation | None) -> KernelDefinition:
    """With no activation, `gate` has its values already."""
    activated = _read_activated if activation is None else _activating_reader(format, activation)
    write_block = block_writer(format, target.name)
    choose_scale = global_scale_chooser(format)

    @device_function
    def kept_at(turn: int) -> tuple[int, int]:
        address = shared_memory() + REDUCTION_BYTES + _TURN_BYTES * turn + 16 * thread_index()
        return int32(address), int32(address + _TURN_BYTES // 2)

    def swiglu(
        gate: DenseRows, up: DenseRows, out: DenseRows, global_scales: Pointer, groups: Groups, columns: int, warps: int
    ) -> None:
        """So many warps share a row. They keep its values in shared memory until they know its scale."""
        let_next_kernel_start()
        wait_for_previous_kernel()
        rows = filled_rows(groups)
        rows_at_once = quotient(_WARPS, warps)
        turn_columns = int32(warps * WARP * RUN)
        turns = quotient(columns + turn_columns - 1, turn_columns)
        first_column = int32(RUN * (thread_index() & warps * WARP - 1))
        for first_row in range(block_index() * rows_at_once, rows, block_count() * rows_at_once):
            row = int32(rows - 1 - first_row - quotient(thread_index(), warps * WARP))  # The last are still in L2.
            end = columns if row >= 0 and has_expert(groups, row) else int32(0)
            largest = float32(0)
            for turn in range(turns):
                column = int32(first_column + turn * turn_columns)
                run = activated(gate, up, row, column, column < end)
                largest = maximum(largest, largest_magnitude(run))
                if turn < _KEPT_TURNS:
                    each(store_shared_4_floats, kept_at(turn), quads_of_run(run))
            scale = choose_scale(largest_in_warps(largest, warps))
            store_float_if(global_scales + 4 * row, scale, (first_column == 0) & (end > 0))
            codes = out.address + row * out.stride
            scales = out.scales.address + row * out.scales.row_stride
            for turn in range(turns):
                column = int32(first_column + turn * turn_columns)
                if turn < _KEPT_TURNS:
                    run = flatten(each(load_shared_4_floats, kept_at(turn)))
                else:
                    run = activated(gate, up, row, column, column < end)
                write_block(run, codes, scales, column, column < end, scale)
            sync_block()

    return KernelDefinition(swiglu, THREADS, "quantize_hidden" if activation is None else None)


@compiled
def _activate_floats(target: Target, activation: ResolvedActivation) -> KernelDefinition:
    function = activation_function(activation)

    def activate_floats(gate: StridedMatrix, up: StridedMatrix, columns: int, out: StridedMatrix) -> None:
        row, column = place_of_value(columns)
        wait_for_previous_kernel()
        if column < columns:
            write_value(function(read_value(gate, row, column), read_value(up, row, column)), out, row, column)

    return KernelDefinition(activate_floats, THREADS)
