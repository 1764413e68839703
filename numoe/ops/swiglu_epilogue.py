"""GEMM 1's epilogue for tiles that hold a panel of both gate and up: the activation and quantising, from registers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from emulate.activations import ResolvedActivation
from emulate.formats import Format
from numoe.ops.block_scales import block_writer, has_byte_scales
from numoe.ops.elementary import maximum_across
from numoe.ops.formulas import activation_function
from numoe.ops.fragments import FloatRun
from numoe.ops.sigmoid_table import SigmoidTable, sigmoid_table
from numoe.ops.values import fp8_scale, largest_magnitude, run_rounder, saturating_writer, saturator, write_fp8_run
from ptx.gemm.arguments import Results, Weights
from ptx.gemm.config import GemmConfig
from ptx.gemm.epilogues import DecodedEpilogue, Epilogue, HookedEpilogue, WideEpilogue, plain_stores, run_offsets
from ptx.gemm.fragments import RUN, Runs, gate_and_up_pairs
from ptx.instructions.arithmetic import PACK, maximum, multiply
from ptx.instructions.memory import store_float_if, store_half_if, store_int_if
from ptx.instructions.threads import lane_index
from ptx.language import Floats, device_function, each, evens, flatten, float32, fold, int32, odds, select

_ACROSS_QUAD = (2, 1)

_Activate = Callable[[FloatRun, FloatRun], FloatRun]


class HiddenAndKept(NamedTuple):
    hidden: Results
    kept: Results


def can_fuse(config: GemmConfig, format: Format) -> bool:
    """Whether a quad of threads holds both gate and up for all the values that share a scale."""
    if config.decodes_in_registers:
        return not format.has_scales
    return not config.shape.swap_ab and not format.global_scale and (format.block or (1, 1))[1] <= config.panel_columns


def swiglu_epilogue(config: GemmConfig, format: Format, activation: ResolvedActivation, keeps: bool) -> Epilogue:
    """Gate and up are rounded as if they had been stored. The result is quantised to `format`.

    One that `keeps`, in a wide tile, stores gate and up too, for a backward pass.
    """
    table = sigmoid_table(config) if activation == "silu" else None
    spec = config.spec
    is_crowded = (keeps and spec.promoted) or (config.mainloop == "tcgen05" and spec.weight_global_scales)
    has_registers = activation == "silu" and not is_crowded
    epilogue = _activating(config, format, _activator(config, activation, table), has_registers)
    if keeps:
        epilogue = _keeping(config, epilogue)
    return HookedEpilogue(epilogue, start=table.fill) if table else epilogue


def _activator(config: GemmConfig, activation: ResolvedActivation, table: SigmoidTable | None) -> _Activate:
    rounded = run_rounder(config.spec.result)
    if table:
        silu_of_two: Any = table.silu_of_two

        @device_function
        def by_table(gate: FloatRun, up: FloatRun) -> FloatRun:
            return each(multiply, flatten(each(silu_of_two, evens(gate), odds(gate))), rounded(up))

        return by_table

    function = activation_function(activation)

    @device_function
    def by_formula(gate: FloatRun, up: FloatRun) -> FloatRun:
        return each(function, rounded(gate), rounded(up))

    return by_formula


def _activating(config: GemmConfig, format: Format, activate: _Activate, has_registers: bool) -> Epilogue:
    if config.decodes_in_registers:
        return _neighbours_to_16_bits(config, format, activate)
    if has_byte_scales(format):
        return _to_byte_scales(config, format, activate)
    if format.block is not None:
        return _to_float_scales(config, activate)
    return _to_16_bits(config, format, activate, has_registers)


def _keeping(config: GemmConfig, activate: Any) -> WideEpilogue:
    store: Any = plain_stores(config)

    @device_function
    def epilogue(gate: Runs, up: Runs, row: int, live: bool, pair: int, weights: Weights, to: HiddenAndKept) -> None:
        store(gate, up, row, live, pair, weights, to.kept)
        activate(gate, up, row, live, pair, weights, to.hidden)

    return epilogue


def _neighbours_to_16_bits(config: GemmConfig, format: Format, activate: _Activate) -> DecodedEpilogue:
    pack = PACK[format.dtype.name]
    saturate = saturator(format.dtype.name)
    store_if = store_half_if if config.shape.fragments == 1 else store_int_if
    gates_and_ups = gate_and_up_pairs(config.shape.fragments)

    @device_function
    def epilogue(sums: tuple[Floats, ...], address: int, live: bool) -> None:
        gate, up = gates_and_ups(sums)
        first, second = each(saturate, activate(gate, up))
        store_if(address, pack(first, second), live)

    return epilogue


def _to_float_scales(config: GemmConfig, activate: _Activate) -> WideEpilogue:
    offsets = run_offsets(config)

    @device_function
    def widen(largest: float, run: FloatRun, offset: int, columns_left: int) -> float:
        # Columns past the end hold the next expert's products.
        return select(offset < columns_left, maximum(largest, largest_magnitude(run)), largest)

    @device_function
    def write(run: FloatRun, offset: int, address: int, inverse: float, columns_left: int) -> None:
        write_fp8_run(run, address + offset, inverse, offset < columns_left)

    @device_function
    def epilogue(gate: Runs, up: Runs, row: int, live: bool, pair: int, weights: Weights, results: Results) -> None:
        column = int32(config.panel_columns * pair + RUN * (lane_index() & 3))
        columns_left = select(live, int32(weights.columns - column), 0)
        runs = each(activate, gate, up)
        largest = fold(widen, float32(0), runs, offsets, columns_left)
        scale, inverse = fp8_scale(fold(maximum_across, largest, _ACROSS_QUAD))
        each(write, runs, offsets, results.address + row * results.row_stride + column, inverse, columns_left)
        scales = results.scales
        address = scales.address + row * scales.row_stride + pair * scales.block_stride
        store_float_if(address, scale, live & (lane_index() & 3 == 0))

    return epilogue


def _to_byte_scales(config: GemmConfig, format: Format, activate: _Activate) -> WideEpilogue:
    offsets = run_offsets(config)
    write_block = block_writer(format, config.target.name)

    @device_function
    def write(gate: FloatRun, up: FloatRun, offset: int, column: int, codes: int, scales: int, columns: int) -> None:
        write_block(activate(gate, up), codes, scales, int32(column + offset), column + offset < columns, float32(1))

    @device_function
    def epilogue(gate: Runs, up: Runs, row: int, live: bool, pair: int, weights: Weights, results: Results) -> None:
        column = int32(config.panel_columns * pair + RUN * (lane_index() & 3))
        codes = results.address + row * results.row_stride
        scales = results.scales.address + row * results.scales.row_stride
        each(write, gate, up, offsets, column, codes, scales, select(live, weights.columns, 0))

    return epilogue


def _to_16_bits(config: GemmConfig, format: Format, activate: _Activate, has_registers: bool) -> WideEpilogue:
    offsets = run_offsets(config)
    write_run = saturating_writer(format.dtype.name)

    @device_function
    def write(gate: FloatRun, up: FloatRun, offset: int, address: int, columns_left: int) -> None:
        if has_registers or offset < columns_left:  # A branch keeps the runs apart, so that they do not spill.
            write_run(activate(gate, up), address + 2 * offset, offset < columns_left)

    @device_function
    def epilogue(gate: Runs, up: Runs, row: int, live: bool, pair: int, weights: Weights, results: Results) -> None:
        column = int32(config.panel_columns * pair + RUN * (lane_index() & 3))
        address = results.address + row * results.row_stride + 2 * column
        each(write, gate, up, offsets, address, select(live, int32(weights.columns - column), 0))

    return epilogue
