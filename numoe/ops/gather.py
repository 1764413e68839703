"""The gather: row r of the target is row `sources[r]` of x. That is zeros for -1, and row r if there are no sources."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from emulate.formats import Format, quantizers
from emulate.integers import ceil_div
from numoe.arrays.tensor import FLOAT32, Encoded, Tensor
from numoe.ops.arguments import (
    E4M3_KIND,
    DenseRows,
    Matrices,
    StridedMatrix,
    check_rows,
    dense_rows,
    matrices_of,
    per_row,
    scales_of,
    strided_matrix,
)
from numoe.ops.block_scales import has_byte_scales
from numoe.ops.compiled import KernelDefinition, compiled, compiled_as_is
from numoe.ops.fragments import FloatRun, run_of
from numoe.ops.grids import SPAN, THREADS, count_blocks_by_value, count_pieces, place_of_run, place_of_value
from numoe.ops.program import Program, pointer
from numoe.ops.row_writers import REDUCTION_BYTES, fp8_scale_address, globally_scaled_writer, run_writer
from numoe.ops.values import SMALLEST_FP8_SCALE, read_run, read_value, rows_from, write_value
from ptx.device import Pointer
from ptx.gemm.arguments import PerRow, Scales
from ptx.instructions.memory import (
    load_4_words_if,
    load_byte_if,
    load_float,
    load_int_if,
    store_4_words_if,
    store_byte_if,
    store_float_if,
    store_int_if,
)
from ptx.instructions.threads import (
    WARP,
    block_index,
    lane_index,
    let_next_kernel_start,
    wait_for_previous_kernel,
    warp_index,
)
from ptx.language import device_function, float32, int32, int64
from ptx.targets import Target

_WARPS = THREADS // WARP


class ByteScales(NamedTuple):
    """The scales of some rows."""

    blocks: Scales
    global_scales: PerRow  # Each row counts as an expert.


def gather(program: Program, x: Tensor | Encoded, sources: Tensor | None, out: Encoded) -> None:
    """Quantises to the format of `out`, unless x is in that already; such an x needs sources.

    x is [rows, columns], or [E, rows, columns] for a dense `out` that is not float32.
    """
    data = x.data if isinstance(x, Encoded) else x
    rows, columns = math.prod(out.shape[:-1]), out.shape[-1]
    arch = program.device.arch
    if out.data.dtype == FLOAT32:
        arguments = strided_matrix(data), pointer(sources), columns, strided_matrix(out.data)
        return program.launch(_gather_floats(arch), count_blocks_by_value(rows, columns), *arguments)
    check_rows("x", data)
    if isinstance(x, Encoded):
        assert sources is not None
        _copy_rows(program, x, sources, out)
    elif out.global_scale is None:
        kernel = _quantize_runs(arch, out.format)
        program.launch(
            kernel, count_pieces(rows, columns), matrices_of(x), pointer(sources), dense_rows(out), rows, columns
        )
    else:
        kernel = _quantize_globally(arch, replace(out.format, global_scale="row"))
        blocks = math.prod(out.global_scale.shape)
        rows_of_a_block = 1 if out.format.global_scale == "row" else out.shape[-2]
        places = matrices_of(x), pointer(sources), dense_rows(out), pointer(out.global_scale)
        program.launch(kernel, blocks, *places, rows_of_a_block, columns, shared_bytes=REDUCTION_BYTES)


def _copy_rows(program: Program, x: Encoded, sources: Tensor, out: Encoded) -> None:
    arch = program.device.arch
    rows = out.shape[0]
    row_bytes = out.data.shape[1] * out.data.dtype.itemsize
    arguments = dense_rows(x), pointer(sources), dense_rows(out), rows, row_bytes
    program.launch(_gather_codes(arch), count_pieces(rows, row_bytes // 2), *arguments)
    if has_byte_scales(out.format) or out.format.global_scale:
        places = _byte_scales(x), pointer(sources), _byte_scales(out)
        blocks = ceil_div(rows, _WARPS)
        scales = out.scales.shape[1] if out.scales else 0
        program.launch(_gather_scales(arch), blocks, *places, rows, scales, *_scales_of_zeros(out.format))


def _byte_scales(x: Encoded) -> ByteScales:
    return ByteScales(scales_of(x.scales), per_row(x.global_scale))


def _scales_of_zeros(format: Format) -> tuple[int, int]:
    """The bits of a block's scale and of the global scale."""
    zeros = quantizers.quantize(np.zeros((1, 2), np.float32), format)
    scale = 0 if zeros.scales is None else zeros.scales.view(np.uint8).item()
    global_scale = 0 if zeros.global_scale is None else zeros.global_scale.view(np.int32).item()
    return scale, global_scale


@compiled
def _quantize_runs(target: Target, format: Format) -> KernelDefinition:
    write = run_writer(format, target.name)

    def quantize_rows(x: Matrices, sources: Pointer, out: DenseRows, rows: int, columns: int) -> None:
        let_next_kernel_start()
        row, column = place_of_run(int64(block_index()), columns)
        live = (row < rows) & (column < columns)
        wait_for_previous_kernel()
        token = load_int_if(row, sources + 4 * row, live & (sources != 0))
        run = read_run(rows_from(x, token), 0, column) if live & (token >= 0) else run_of(float32(0))
        write(run, out, row, column, live)

    return KernelDefinition(quantize_rows, THREADS)


@device_function
def _read_if_present(source: tuple[DenseRows, bool], row: int, column: int) -> FloatRun:
    x, present = source
    return read_run(x, row, column) if present else run_of(float32(0))


@compiled
def _quantize_globally(target: Target, format: Format) -> KernelDefinition:
    write = globally_scaled_writer(format, target.name, _read_if_present)

    def quantize_rows(
        x: Matrices, sources: Pointer, out: DenseRows, global_scales: Pointer, rows: int, columns: int
    ) -> None:
        """Block b takes the `rows` rows from row `sources[b] * rows` on."""
        let_next_kernel_start()
        wait_for_previous_kernel()
        index = load_int_if(block_index(), sources + 4 * block_index(), sources != 0)
        write((rows_from(x, int32(index * rows)), index >= 0), out, global_scales, rows, columns)

    return KernelDefinition(quantize_rows, THREADS)


@compiled_as_is(THREADS, "gather_floats")
def _gather_floats(x: StridedMatrix, sources: Pointer, columns: int, out: StridedMatrix) -> None:
    row, column = place_of_value(columns)
    wait_for_previous_kernel()
    if column < columns:
        token = load_int_if(row, sources + 4 * row, sources != 0)
        write_value(read_value(x, token, column) if token >= 0 else float32(0), out, row, column)


@compiled_as_is(THREADS, "gather_codes")
def _gather_codes(x: DenseRows, sources: Pointer, out: DenseRows, rows: int, row_bytes: int) -> None:
    """It moves bytes, in pairs where the others have columns, and FP8's float32 scales."""
    let_next_kernel_start()
    row, pair = place_of_run(int64(block_index()), int32(row_bytes >> 1))
    byte = int32(2 * pair)
    live = (row < rows) & (byte < row_bytes)
    wait_for_previous_kernel()
    token = load_int_if(-1, sources + 4 * row, live)
    zero = int32(0)
    codes = load_4_words_if((zero, zero, zero, zero), x.address + token * x.stride + byte, token >= 0)
    store_4_words_if(out.address + row * out.stride + byte, codes, live)
    if live & (x.kind == E4M3_KIND) & (byte & (SPAN - 1) == 0):
        scale = load_float(fp8_scale_address(x, token, byte)) if token >= 0 else float32(SMALLEST_FP8_SCALE)
        store_float_if(fp8_scale_address(out, row, byte), scale, True)


@compiled_as_is(THREADS, "gather_scales")
def _gather_scales(
    x: ByteScales, sources: Pointer, out: ByteScales, rows: int, scales: int, zero_code: int, zero_global: int
) -> None:
    """A warp copies one row's. A row with no token gets those of a row of zeros, which come as bits."""
    let_next_kernel_start()
    row = int32(block_index() * _WARPS + warp_index())
    wait_for_previous_kernel()
    if row < rows:
        token = load_int_if(-1, sources + 4 * row, True)
        for index in range(lane_index(), scales, WARP):
            address = x.blocks.address + token * x.blocks.row_stride + index * x.blocks.block_stride
            code = load_byte_if(zero_code, address, token >= 0)
            store_byte_if(out.blocks.address + row * out.blocks.row_stride + index, code, True)
        if out.global_scales.address != 0 and lane_index() == 0:
            address = x.global_scales.address + token * x.global_scales.expert_stride
            store_int_if(out.global_scales.address + 4 * row, load_int_if(zero_global, address, token >= 0), True)
