"""Kernels that move codes and byte scales from the plain layout to where a GEMM or a gather wants them."""

from typing import NamedTuple

from ptx.blackwell.product import WORD_SCALES
from ptx.device import Pointer, Stride
from ptx.gemm.arguments import PerRow, Scales
from ptx.gemm.layout import row_in_strip, weight_row
from ptx.instructions.arithmetic import quotient
from ptx.instructions.memory import (
    load_4_words_if,
    load_byte_if,
    load_int_if,
    store_4_words_if,
    store_byte_if,
    store_int_if,
)
from ptx.instructions.threads import (
    WARP,
    block_index,
    lane_index,
    let_next_kernel_start,
    thread_index,
    wait_for_previous_kernel,
    warp_index,
)
from ptx.language import device_function, fold, int32, int64, select

THREADS = 256
WARPS = THREADS // WARP
_BYTES_OF_A_WORD = tuple(range(WORD_SCALES))
_FP4_SIGNS = 0x88888888


class Codes(NamedTuple):
    """Matrices whose rows are dense and aligned to 16 bytes."""

    address: Pointer
    matrix_stride: Stride
    row_stride: Stride
    rows: int
    row_bytes: int


class Packing(NamedTuple):
    """Words of scales, as [matrix][strip][word][place in the strip]. What the matrix lacks is zero."""

    rows: int
    scales: int  # In a row.
    row_shift: int  # A stored scale may stand for a power of two of rows,
    scale_shift: int  # and of neighbours along K.
    mask: int  # The bits of a scale that the tensor cores take.
    strips: int
    strip_rows: int
    words: int


class ByteScales(NamedTuple):
    """The scales of some rows."""

    blocks: Scales
    global_scales: PerRow  # Each row counts as an expert.


@device_function
def _add_scale(word: int, byte: int, row_address: int, first: int, live: bool, source: Scales, packing: Packing) -> int:
    address = row_address + ((first + byte) >> packing.scale_shift) * source.block_stride
    return word | (load_byte_if(0, address, live & (first + byte < packing.scales)) & packing.mask) << 8 * byte


def pack_scales(source: Scales, target: Pointer, packing: Packing, matrices: int) -> None:
    """A thread makes one word."""
    let_next_kernel_start()
    number = int64(block_index()) * THREADS + thread_index()
    piece = quotient(number, packing.strip_rows)
    strip = quotient(piece, packing.words)
    matrix = quotient(strip, packing.strips)
    within = weight_row(row_in_strip(int32(number - piece * packing.strip_rows), packing.strip_rows))
    row, first = (strip - matrix * packing.strips) * packing.strip_rows + within, piece - strip * packing.words
    row_address = source.address + matrix * source.expert_stride + (row >> packing.row_shift) * source.row_stride
    live = (matrix < matrices) & (row < packing.rows)
    wait_for_previous_kernel()
    word = fold(_add_scale, int32(0), _BYTES_OF_A_WORD, row_address, first * WORD_SCALES, live, source, packing)
    store_int_if(target + 4 * number, word, matrix < matrices)


@device_function
def _signs_of(address: int, live: bool) -> int:
    return select(load_byte_if(0, address, live) >= 0x80, int32(_FP4_SIGNS), 0)


def copy_codes(source: Codes, signs: Scales, target: Pointer, target_bytes: int, all_rows: int) -> None:
    """A warp copies one row, and pads it with zeros.

    `signs` may be NVFP4's scales. The tensor cores ignore their signs, so those go into the codes.
    """
    let_next_kernel_start()
    number, zero = int32(block_index() * WARPS + warp_index()), int32(0)
    matrix = quotient(number, source.rows)
    row = number - matrix * source.rows
    codes = source.address + matrix * source.matrix_stride + row * source.row_stride
    scales = signs.address + matrix * signs.expert_stride + row * signs.row_stride
    wait_for_previous_kernel()
    for byte in range(16 * lane_index(), select(number < all_rows, target_bytes, 0), 16 * WARP):
        inside = byte < source.row_bytes
        a, b, c, d = load_4_words_if((zero, zero, zero, zero), codes + byte, inside)
        scale, signed = scales + (byte >> 3) * signs.block_stride, inside & (signs.address != 0)
        low, high = _signs_of(scale, signed), _signs_of(scale + signs.block_stride, signed)
        store_4_words_if(target + int64(number) * target_bytes + byte, (a ^ low, b ^ low, c ^ high, d ^ high), True)


def gather_scales(
    source: ByteScales, sources: Pointer, target: ByteScales, rows: int, scales: int, zero_code: int, zero_global: int
) -> None:
    """A warp copies one row's. A row with no token gets those of a row of zeros, which come as bits."""
    let_next_kernel_start()
    row = int32(block_index() * WARPS + warp_index())
    wait_for_previous_kernel()
    if row < rows:
        token = load_int_if(-1, sources + 4 * row, True)
        for index in range(lane_index(), scales, WARP):
            address = source.blocks.address + token * source.blocks.row_stride + index * source.blocks.block_stride
            code = load_byte_if(zero_code, address, token >= 0)
            store_byte_if(target.blocks.address + row * target.blocks.row_stride + index, code, True)
        if target.global_scales.address != 0 and lane_index() == 0:
            address = source.global_scales.address + token * source.global_scales.expert_stride
            store_int_if(target.global_scales.address + 4 * row, load_int_if(zero_global, address, token >= 0), True)
