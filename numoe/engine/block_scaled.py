"""MX and NV operands as Blackwell's GEMMs read them. Codes stay in place wherever they can."""

import math

import numpy as np

from numoe.arrays.place import Place
from numoe.arrays.tensor import Encoded, Memory, Tensor, narrow
from numoe.engine.gemms import PRESET_OF, fits_wide_tiles
from numoe.ops import catalog, repack
from numoe.ops.arguments import check_rows, scales_of, settled_strides
from numoe.ops.block_scales import has_byte_scales
from numoe.ops.program import Program, pointer
from numoe.tactics.tactic import tactics_for
from ptx.blackwell.product import PRODUCTS, WORD_SCALES
from ptx.blackwell.tiling import BlackwellTiling
from ptx.device import Device

_BYTE, _SIGN = np.dtype(np.uint8), 0x80
_DEEPEST_STAGE = 256  # Of K.
_PADDED_ROW_BYTES, _PADDED_ALIGNMENT = 64, 32  # What TMA needs of FP4 that it is to spread over bytes.


def arrange_weights(device: Device, memory: Place, weights: Encoded) -> Encoded:
    """With scales [E, strips, bytes]. It waits for the copies, so that any stream may use them."""
    preset = PRESET_OF[weights.format]
    tiling = tactics_for(device.arch, preset)["wide"].tiling
    if weights.scales is None or not isinstance(tiling, BlackwellTiling) or not tiling.product.block_scaled:
        return weights
    check_rows("a weight", weights.data)
    program, data = Program(device), weights.data
    is_signed = weights.format.scale == "e4m3" and memory.read(weights.scales).view(_BYTE).max() >= _SIGN
    if is_signed or not fits_wide_tiles(data) or (tiling.padded and not _can_be_spread(data)):
        data = _copied_codes(program, memory, weights, _PADDED_ROW_BYTES)
    words = math.ceil(weights.shape[2] / _DEEPEST_STAGE) * _DEEPEST_STAGE // (WORD_SCALES * tiling.product.span)
    scales = _packed_scales(program, memory, weights, tiling.strip_rows, words)
    program.finish().run(memory)
    memory.read(scales._replace(shape=(1, 1, 1)))
    return weights._replace(data=data, scales=scales)


def arrange_tokens(program: Program, x: Encoded) -> Encoded:
    """Tokens in the plain layout, as `layouts.empty_tokens` would hold them. Nothing waits to look at their signs."""
    if x.scales is None or not has_byte_scales(x.format):
        return x
    data = _copied_codes(program, program, x, 16) if x.format.scale == "e4m3" else x.data
    scales = _packed_scales(program, program, x, 1, math.ceil(x.scales.shape[1] / WORD_SCALES))
    return x._replace(data=data, scales=scales)


def _can_be_spread(data: Tensor) -> bool:
    aligned = not any(each % _PADDED_ALIGNMENT for each in (data.address, *settled_strides(data)[:-1]))
    return aligned and data.shape[-1] % _PADDED_ROW_BYTES == 0


def _copied_codes(program: Program, memory: Memory | Program, x: Encoded, multiple: int) -> Tensor:
    """Dense but for zeros that pad each row to a multiple of bytes, and with the signs of any E4M3 scales."""
    *outer, row_bytes = x.data.shape
    copy, rows = memory.empty((*outer, math.ceil(row_bytes / multiple) * multiple), x.data.dtype), math.prod(outer)
    matrix_stride, row_stride, _ = (0, *settled_strides(x.data))[-3:]
    source = repack.Codes(pointer(x.data), matrix_stride, row_stride, outer[-1], row_bytes)
    arguments = source, scales_of(x.scales if x.format.scale == "e4m3" else None), pointer(copy), copy.shape[-1], rows
    program.launch(catalog.copy_codes(program.device.arch), math.ceil(rows / repack.WARPS), *arguments)
    return narrow(copy, len(outer), 0, row_bytes)


def _packed_scales(program: Program, memory: Memory | Program, x: Encoded, strip_rows: int, words: int) -> Tensor:
    assert x.format.block is not None
    (*matrices, rows, depth), (height, width) = x.shape, x.format.block
    span, mask = (PRODUCTS["nvfp4"].span, _SIGN - 1) if x.format.scale == "e4m3" else (PRODUCTS["mxfp8"].span, 0xFF)
    strips, shifts = math.ceil(rows / strip_rows), (height.bit_length() - 1, (width // span).bit_length() - 1)
    packed = memory.empty((*matrices, strips, WORD_SCALES * words * strip_rows), _BYTE)
    packing = repack.Packing(rows, depth // span, *shifts, mask, strips, strip_rows, words)
    blocks = math.ceil(math.prod(packed.shape) / (WORD_SCALES * repack.THREADS))
    arguments = scales_of(x.scales), pointer(packed), packing, math.prod(matrices)
    program.launch(catalog.pack_scales(program.device.arch), blocks, *arguments)
    return packed
