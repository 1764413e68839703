"""Copies MN-major operands of 16-bit types. A stage holds each as a series of squares, as `wgmma` takes them."""

from collections.abc import Callable

from ptx.gemm.layout import swizzled
from ptx.gemm.loaders.tokens import LANES_TO_A_ROW
from ptx.instructions.memory import copy_16_bytes
from ptx.instructions.threads import lane_index
from ptx.instructions.wgmma import SQUARE_BYTES, SQUARE_SIDE
from ptx.language import device_function, each, int32


def line_copier(width: int) -> Callable[[int, int, int, int, int], None]:
    """`copy(tile, line, source, first, limit)`: eight lanes copy `width` elements of one place in K, from `first` on.

    Elements from `limit` on, which is a multiple of 8, become zeros.
    """
    squares = tuple(range(width // SQUARE_SIDE))

    @device_function
    def copy_square(square: int, target: int, source: int, elements_left: int) -> None:
        offset = square * SQUARE_SIDE
        copy_16_bytes(target + square * SQUARE_BYTES, source + 2 * offset, offset >= elements_left)

    @device_function
    def copy(tile: int, line: int, source: int, first: int, limit: int) -> None:
        within = int32(lane_index() % LANES_TO_A_ROW * 16)
        element = int32(first + (within >> 1))
        each(copy_square, squares, int32(tile + swizzled(line, within)), source + 2 * element, int32(limit - element))

    return copy
