"""Moving byte scales from the plain layout to the words that Blackwell's GEMMs read."""

import math
from typing import NamedTuple

import numpy as np

from emulate.formats import Format
from emulate.integers import ceil_div
from numoe.arrays.tensor import Encoded, Memory, Tensor
from numoe.ops.arguments import scales_of
from numoe.ops.compiled import compiled_as_is
from numoe.ops.program import Program, pointer
from ptx.device import Pointer
from ptx.gemm.arguments import Scales
from ptx.gemm.config import WORD_SCALES
from ptx.gemm.layout import row_in_atom, weight_row
from ptx.instructions.arithmetic import quotient
from ptx.instructions.memory import load_byte_if, store_int_if
from ptx.instructions.threads import block_index, let_next_kernel_start, thread_index, wait_for_previous_kernel
from ptx.language import device_function, fold, int32, int64

_THREADS = 256
_BYTES_OF_A_WORD = tuple(range(WORD_SCALES))
# For each type of scale: how much of K the tensor cores apply one to, and which of its bits they take.
_SPAN_AND_MASK = {"e4m3": (16, 0x7F), "e8m0": (32, 0xFF)}


class ScalePacking(NamedTuple):
    """Words of scales, as [matrix][tile of rows][word][place in the tile]. What the matrix lacks is zero."""

    rows: int
    scales: int  # In a row.
    row_shift: int  # A stored scale may stand for a power of two of rows,
    scale_shift: int  # and of neighbours along K.
    mask: int
    tiles: int
    tile_rows: int
    words: int


def scale_span(format: Format) -> int:
    """How much of K one packed scale stands for. A coarser stored one is repeated."""
    assert format.scale is not None
    return _SPAN_AND_MASK[format.scale][0]


def pack_scales(program: Program, memory: Memory | Program, x: Encoded, tile_rows: int, words: int) -> Tensor:
    """Bytes [..., tiles, bytes], taken from `memory`, with so many words for each row."""
    assert x.format.block is not None and x.format.scale is not None
    *matrices, rows, depth = x.shape
    height, width = x.format.block
    span, mask = _SPAN_AND_MASK[x.format.scale]
    tiles = ceil_div(rows, tile_rows)
    shifts = height.bit_length() - 1, (width // span).bit_length() - 1
    packing = ScalePacking(rows, depth // span, *shifts, mask, tiles, tile_rows, words)
    packed = memory.empty((*matrices, tiles, WORD_SCALES * words * tile_rows), np.dtype(np.uint8))
    blocks = ceil_div(math.prod(packed.shape), WORD_SCALES * _THREADS)
    arguments = scales_of(x.scales), pointer(packed), packing, math.prod(matrices)
    program.launch(_pack_scales(program.device.arch), blocks, *arguments)
    return packed


def unpack_scales(packed: np.ndarray, format: Format, shape: tuple[int, ...], tile_rows: int) -> np.ndarray:
    """The plain scales of weights [E, N, K], without their signs. The order is that of `ptx.gemm.layout`, inverted."""
    assert format.block is not None
    experts, rows, depth = shape
    height, width = format.block
    span = scale_span(format)
    # A word's place is [row in a quarter][quarter].
    words = packed.reshape(experts, packed.shape[1], -1, tile_rows // 4, 4, WORD_SCALES).transpose(0, 1, 4, 3, 2, 5)
    # Row 8j + 2q + b of each 32 holds the weights' row 8q + 2j + b.
    row_scales = packed.shape[2] // tile_rows
    plain = words.reshape(experts, -1, 4, 4, 2, row_scales).swapaxes(2, 3).reshape(experts, -1, row_scales)
    return plain[:, :rows:height, : depth // span : width // span].copy().view(format.scale_dtype)


@device_function
def _add_scale(
    word: int, byte: int, row_address: int, first: int, live: bool, source: Scales, packing: ScalePacking
) -> int:
    address = row_address + ((first + byte) >> packing.scale_shift) * source.block_stride
    return word | (load_byte_if(0, address, live & (first + byte < packing.scales)) & packing.mask) << 8 * byte


@compiled_as_is(_THREADS, "pack_scales")
def _pack_scales(source: Scales, out: Pointer, packing: ScalePacking, matrices: int) -> None:
    """A thread makes one word."""
    let_next_kernel_start()
    number = int64(block_index()) * _THREADS + thread_index()
    piece = quotient(number, packing.tile_rows)
    tile = quotient(piece, packing.words)
    matrix = quotient(tile, packing.tiles)
    within = weight_row(row_in_atom(int32(number - piece * packing.tile_rows), packing.tile_rows))
    row = (tile - matrix * packing.tiles) * packing.tile_rows + within
    first = piece - tile * packing.words
    row_address = source.address + matrix * source.expert_stride + (row >> packing.row_shift) * source.row_stride
    live = (matrix < matrices) & (row < packing.rows)
    wait_for_previous_kernel()
    word = fold(_add_scale, int32(0), _BYTES_OF_A_WORD, row_address, first * WORD_SCALES, live, source, packing)
    store_int_if(out + 4 * number, word, matrix < matrices)
