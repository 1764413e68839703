"""Quantising runs to the formats whose scales are bytes, such as MXFP4, or that have only a global scale."""

import numpy as np

from emulate.formats import Format
from emulate.formats.scales import SMALLEST_GLOBAL_SCALE, smallest_scale
from numoe.ops.elementary import maximum_across
from numoe.ops.fragments import RUN, FloatRun
from numoe.ops.values import largest_magnitude, write_fp8_run
from ptx.instructions.arithmetic import divide, maximum, multiply, smaller
from ptx.instructions.memory import store_byte_if, store_int_if
from ptx.instructions.narrow_floats import e2m1_packer, pack_e4m3, unpack_e4m3
from ptx.language import Operation, bits_of, device_function, each, float32, fold, from_bits, int32, select

_INFINITY = 0x7F800000
_FRACTION = 0x7FFFFF
_E8M0_NAN = 0xFF
_LEAST_E8M0 = 0x400000  # 2^-127, as the bits of a float32.


def has_byte_scales(format: Format) -> bool:
    return format.scale in ("e8m0", "e4m3")


def global_scale_chooser(format: Format) -> Operation:
    """`scale = choose(largest magnitude)`"""
    reach = float(format.element_type.largest * (format.scale_type.largest if format.scale_type else 1))

    @device_function
    def choose(largest: float) -> float:
        return maximum(divide(largest, reach), SMALLEST_GLOBAL_SCALE)

    return choose


def _scale_chooser(format: Format) -> Operation:
    """`code, inverse = choose(largest magnitude, global scale)`: a block's scale, and the factor for its values."""
    largest_code = float(format.element_type.largest)
    least = smallest_scale(format)

    @device_function
    def power_of_two(largest: float, global_scale: float) -> tuple[int, float]:
        ratio = smaller(bits_of(divide(largest, largest_code)), _INFINITY)
        code = select(ratio > _LEAST_E8M0, int32((ratio + _FRACTION) >> 23), 0)
        return code, select(code == _E8M0_NAN, float32(np.nan), from_bits((254 - code) << 23))

    @device_function
    def nearest_e4m3(largest: float, global_scale: float) -> tuple[int, float]:
        ideal = maximum(divide(largest, multiply(largest_code, global_scale)), least)
        code = pack_e4m3(ideal, ideal)
        return int32(code), divide(1.0, multiply(unpack_e4m3(code), global_scale))

    return power_of_two if format.scale == "e8m0" else nearest_e4m3


@device_function
def _write_without_blocks(run: FloatRun, codes: int, scales: int, column: int, live: bool, global_scale: float) -> None:
    write_fp8_run(run, codes + column, divide(1.0, global_scale), live)


def block_writer(format: Format, arch: str) -> Operation:
    """`write(run, codes, scales, column, live, global scale)`, given the addresses of a row's codes and scales.

    All lanes call it, and neighbouring lanes hold a block's runs.
    """
    if format.block is None:
        return _write_without_blocks
    span = format.block[1]
    packed = format.packed
    span_bits = span.bit_length() - 1
    across_block = tuple(d for d in (2, 1) if d * RUN < span)
    choose_scale = _scale_chooser(format)
    pack = e2m1_packer(arch)

    @device_function
    def write(run: FloatRun, codes: int, scales: int, column: int, live: bool, global_scale: float) -> None:
        scale, inverse = choose_scale(fold(maximum_across, largest_magnitude(run), across_block), global_scale)
        if packed:
            store_int_if(codes + (column >> 1), pack(each(multiply, run, inverse)), live)
        else:
            write_fp8_run(run, codes + column, inverse, live)
        store_byte_if(scales + (column >> span_bits), scale, live & (column & (span - 1) == 0))

    return write
