"""MX and NV operands as Blackwell's GEMMs read them. Codes stay in place wherever they can."""

import math

import numpy as np

from numoe.arrays.place import Place
from numoe.arrays.tensor import Encoded, Tensor
from numoe.ops.arguments import check_rows, settled_strides
from numoe.ops.block_scales import has_byte_scales
from numoe.ops.copy_codes import copy_codes
from numoe.ops.gemm import fits_wide_tiles
from numoe.ops.pack_scales import pack_scales
from numoe.ops.program import Program
from numoe.tactics.table import gemm_kernels
from ptx.device import Device
from ptx.gemm.config import WORD_SCALES

_BYTE, _SIGN = np.dtype(np.uint8), 0x80
_DEEPEST_STAGE = 256  # Of K.
_PADDED_ROW_BYTES, _PADDED_ALIGNMENT = 64, 32  # What TMA needs of FP4 that it is to spread over bytes.


def arrange_weights(device: Device, memory: Place, weights: Encoded) -> Encoded:
    """With scales [E, atoms, bytes]. It waits for the copies, so that any stream may use them."""
    config = gemm_kernels(device.arch, weights.format).tactics["wide"].config
    if weights.scales is None or not config.spec.block_scaled:
        return weights
    check_rows("a weight", weights.data)
    program, data = Program(device), weights.data
    is_signed = weights.format.scale == "e4m3" and memory.read(weights.scales).view(_BYTE).max() >= _SIGN
    if is_signed or not fits_wide_tiles(data) or (config.spec.padded and not _can_be_spread(data)):
        data = copy_codes(program, memory, weights, _PADDED_ROW_BYTES)
    words = math.ceil(weights.shape[2] / _DEEPEST_STAGE) * _DEEPEST_STAGE // (WORD_SCALES * config.spec.block)
    scales = pack_scales(program, memory, weights, config.atom_rows, words)
    program.finish().run(memory)
    memory.read(scales._replace(shape=(1, 1, 1)))
    return weights._replace(data=data, scales=scales)


def arrange_tokens(program: Program, x: Encoded) -> Encoded:
    """Tokens in the plain layout, as `layouts.empty_tokens` would hold them. Nothing waits to look at their signs."""
    if x.scales is None or not has_byte_scales(x.format):
        return x
    data = copy_codes(program, program, x, 16) if x.format.scale == "e4m3" else x.data
    scales = pack_scales(program, program, x, 1, math.ceil(x.scales.shape[1] / WORD_SCALES))
    return x._replace(data=data, scales=scales)


def _can_be_spread(data: Tensor) -> bool:
    aligned = not any(each % _PADDED_ALIGNMENT for each in (data.address, *settled_strides(data)[:-1]))
    return aligned and data.shape[-1] % _PADDED_ROW_BYTES == 0
