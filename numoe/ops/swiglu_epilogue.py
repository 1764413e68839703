"""GEMM 1's epilogue for tiles that hold a panel of both gate and up: the activation and quantising, from registers."""

from typing import Any

from emulate.activations import Resolved
from emulate.formats import Format
from numoe.ops.block_scales import block_writer, has_byte_scales
from numoe.ops.elementary import maximum_across
from numoe.ops.formulas import activation_function
from numoe.ops.fragments import RUN
from numoe.ops.values import fp8_scale, largest_magnitude, saturating_writer, write_fp8_run
from ptx.gemm.arguments import Results, Weights
from ptx.gemm.epilogues import evens, odds
from ptx.gemm.tiling import Tiling
from ptx.gemm.wide import runs_of
from ptx.instructions.arithmetic import PACK, UNPACK, maximum
from ptx.instructions.memory import store_float_if
from ptx.instructions.threads import lane_index
from ptx.language import Operation, device_function, each, flatten, float32, fold, int32, select

_ACROSS_QUAD = (2, 1)


def can_fuse(tiling: Tiling, format: Format) -> bool:
    """Whether a quad of threads holds both gate and up for all the values that share a scale."""
    return not tiling.swapped and not format.global_scale and (format.block or (1, 1))[1] <= tiling.panel_columns


def swiglu_epilogue(tiling: Tiling, rounded_dtype: str, format: Format, activation: Resolved) -> Operation:
    """Gate and up are rounded to `rounded_dtype`, as if they had been stored; the result is quantised to `format`."""
    pack, unpack = PACK[rounded_dtype], UNPACK[rounded_dtype]
    function, panel_columns, offsets = activation_function(activation), tiling.panel_columns, runs_of(tiling)

    @device_function
    def rounded(run: Any) -> Any:
        return flatten(each(unpack, each(pack, evens(run), odds(run))))

    @device_function
    def activated(gate: Any, up: Any) -> Any:
        return each(function, rounded(gate), rounded(up))

    @device_function
    def widen(largest: float, run: Any, offset: int, columns_left: int) -> float:
        # Columns past the end hold the next expert's products.
        return select(offset < columns_left, maximum(largest, largest_magnitude(run)), largest)

    @device_function
    def write_fp8(run: Any, offset: int, address: int, inverse: float, columns_left: int) -> None:
        write_fp8_run(run, address + offset, inverse, offset < columns_left)

    @device_function
    def to_fp8(sums: Any, row: int, live: bool, pair: int, weights: Weights, results: Results) -> None:
        column = int32(panel_columns * pair + RUN * (lane_index() & 3))
        columns_left = select(live, int32(weights.columns - column), 0)
        runs = each(activated, sums[0], sums[1])
        largest = fold(widen, float32(0), runs, offsets, columns_left)
        scale, inverse = fp8_scale(fold(maximum_across, largest, _ACROSS_QUAD))
        each(write_fp8, runs, offsets, results.address + row * results.row_stride + column, inverse, columns_left)
        scales = results.scales
        address = scales.address + row * scales.row_stride + pair * scales.block_stride
        store_float_if(address, scale, live & (lane_index() & 3 == 0))

    if has_byte_scales(format):
        write_block = block_writer(format, tiling.arch)

        @device_function
        def write_mx(gate: Any, up: Any, offset: int, column: int, codes: int, scales: int, columns: int) -> None:
            write_block(
                activated(gate, up), codes, scales, int32(column + offset), column + offset < columns, float32(1)
            )

        @device_function
        def to_mx(sums: Any, row: int, live: bool, pair: int, weights: Weights, results: Results) -> None:
            column = int32(panel_columns * pair + RUN * (lane_index() & 3))
            codes = results.address + row * results.row_stride
            scales = results.scales.address + row * results.scales.row_stride
            each(write_mx, sums[0], sums[1], offsets, column, codes, scales, select(live, weights.columns, 0))

        return to_mx
    if format.block is not None:
        return to_fp8
    write, is_silu = saturating_writer(format.dtype.name), activation == "silu"

    @device_function
    def write_16_bits(gate: Any, up: Any, offset: int, address: int, columns_left: int) -> None:
        if is_silu or offset < columns_left:  # With no branch between them, a longer formula's runs spill.
            write(activated(gate, up), address + 2 * offset, offset < columns_left)

    @device_function
    def to_16_bits(sums: Any, row: int, live: bool, pair: int, weights: Weights, results: Results) -> None:
        column = int32(panel_columns * pair + RUN * (lane_index() & 3))
        address = results.address + row * results.row_stride + 2 * column
        each(write_16_bits, sums[0], sums[1], offsets, address, select(live, int32(weights.columns - column), 0))

    return to_16_bits
