"""Room for tensors in a format."""

from emulate.formats import Format
from emulate.integers import round_up
from numoe.arrays.tensor import FLOAT32, Encoded, Memory, narrow
from numoe.ops.block_scales import has_byte_scales
from numoe.ops.program import Program
from ptx.gemm.config import WORD_SCALES


def empty_encoded(memory: Memory | Program, shape: tuple[int, ...], format: Format) -> Encoded:
    """In the plain layout."""
    scale_shape = format.scale_shape(shape)
    global_shape = format.global_scale_shape(shape)
    scales = None if scale_shape is None else memory.empty(scale_shape, format.scale_dtype)
    global_scales = None if global_shape is None else memory.empty(global_shape, FLOAT32)
    zero_points = memory.empty(scale_shape, format.element_type.dtype) if scale_shape and format.zero_point else None
    return Encoded(memory.empty(format.data_shape(shape), format.dtype), scales, format, global_scales, zero_points)


def empty_tokens(program: Program, shape: tuple[int, ...], format: Format) -> Encoded:
    """For a GEMM, which copies scales that are bytes by the word, and so needs each row of them to start on one."""
    tokens = empty_encoded(program, shape, format)
    if tokens.scales is None or not has_byte_scales(format):
        return tokens
    rows, count = tokens.scales.shape
    padded = program.empty((rows, round_up(count, WORD_SCALES)), format.scale_dtype)
    return tokens._replace(scales=narrow(padded, 1, 0, count))
