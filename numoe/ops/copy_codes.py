"""Copying the codes of MX and NV operands that Blackwell's GEMMs cannot read where they lie."""

import math
from typing import NamedTuple

from emulate.integers import ceil_div, round_up
from numoe.arrays.tensor import Encoded, Memory, Tensor, narrow
from numoe.ops.arguments import scales_of, settled_strides
from numoe.ops.compiled import compiled_as_is
from numoe.ops.program import Program, pointer
from ptx.device import Pointer, Stride
from ptx.gemm.arguments import Scales
from ptx.instructions.arithmetic import quotient
from ptx.instructions.memory import load_4_words_if, load_byte_if, store_4_words_if
from ptx.instructions.threads import (
    WARP,
    block_index,
    lane_index,
    let_next_kernel_start,
    wait_for_previous_kernel,
    warp_index,
)
from ptx.language import device_function, int32, int64, select

_THREADS = 256
_WARPS = _THREADS // WARP
E4M3_SIGN = 0x80
_FP4_SIGNS = 0x88888888


class CodeMatrices(NamedTuple):
    """Matrices whose rows are dense and aligned to 16 bytes."""

    address: Pointer
    matrix_stride: Stride
    row_stride: Stride
    rows: int
    row_bytes: int


def copy_codes(program: Program, memory: Memory | Program, x: Encoded, multiple: int) -> Tensor:
    """Dense but for zeros that pad each row to a multiple of bytes, and with the signs of any E4M3 scales."""
    *outer, row_bytes = x.data.shape
    rows = math.prod(outer)
    copy = memory.empty((*outer, round_up(row_bytes, multiple)), x.data.dtype)
    matrix_stride, row_stride, _ = (0, *settled_strides(x.data))[-3:]
    source = CodeMatrices(pointer(x.data), matrix_stride, row_stride, outer[-1], row_bytes)
    signs = scales_of(x.scales if x.format.scale == "e4m3" else None)
    arguments = source, signs, pointer(copy), copy.shape[-1], rows
    program.launch(_copy_codes(program.device.arch), ceil_div(rows, _WARPS), *arguments)
    return narrow(copy, len(outer), 0, row_bytes)


@device_function
def _signs_of(address: int, live: bool) -> int:
    return select(load_byte_if(0, address, live) >= E4M3_SIGN, int32(_FP4_SIGNS), 0)


@compiled_as_is(_THREADS, "copy_codes")
def _copy_codes(source: CodeMatrices, signs: Scales, out: Pointer, out_row_bytes: int, all_rows: int) -> None:
    """A warp copies one row. The tensor cores ignore the signs of NVFP4's scales, so those go into the codes."""
    let_next_kernel_start()
    number = int32(block_index() * _WARPS + warp_index())
    zero = int32(0)
    matrix = quotient(number, source.rows)
    row = number - matrix * source.rows
    codes = source.address + matrix * source.matrix_stride + row * source.row_stride
    scales = signs.address + matrix * signs.expert_stride + row * signs.row_stride
    wait_for_previous_kernel()
    for byte in range(16 * lane_index(), select(number < all_rows, out_row_bytes, 0), 16 * WARP):
        inside = byte < source.row_bytes
        a, b, c, d = load_4_words_if((zero, zero, zero, zero), codes + byte, inside)
        scale = scales + (byte >> 3) * signs.block_stride
        signed = inside & (signs.address != 0)
        low = _signs_of(scale, signed)
        high = _signs_of(scale + signs.block_stride, signed)
        store_4_words_if(out + int64(number) * out_row_bytes + byte, (a ^ low, b ^ low, c ^ high, d ^ high), True)
