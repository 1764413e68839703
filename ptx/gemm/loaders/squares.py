"""Copies MN-major operands of 16-bit types. A stage holds each as a series of squares, as `wgmma` takes them."""

from collections.abc import Callable
from typing import NamedTuple

from ptx.gemm.layout import swizzled
from ptx.gemm.loaders.tokens import LANES_TO_A_ROW
from ptx.instructions.memory import copy_16_bytes, element_address
from ptx.instructions.operand_types import SWIZZLE_BYTES
from ptx.instructions.threads import lane_index
from ptx.instructions.wgmma import SQUARE_BYTES, SQUARE_SIDE
from ptx.language import Words, device_function, each, int32


class Lines(NamedTuple):
    """An operand with a line for each place in K, from the first element that a thread copies."""

    address: int
    stride: int
    elements_left: int


@device_function
def lines_from(address: int, stride: int, first: int, limit: int) -> Lines:
    """Eight lanes share a line. Its elements from `limit` on, which is a multiple of 8, become zeros."""
    element = int32(first + 8 * (lane_index() % LANES_TO_A_ROW))
    return Lines(address + 2 * element, int32(stride), int32(limit - element))


@device_function
def in_order(offset: int, first: int) -> int:
    return int32(first + offset)


def line_copier(width: int, offsets: tuple[int, ...]) -> Callable[[int, int, Lines, Words, int], None]:
    """`copy(tile, line, lines, numbers, lines_left)` fills the tile's lines at these offsets from `line`.

    `numbers` say which of the operand's lines those are. Offsets from `lines_left` on get zeros.
    """
    squares = tuple(range(width // SQUARE_SIDE))

    @device_function
    def copy_square(square: int, target: int, source: int, is_past_end: bool, elements_left: int) -> None:
        is_missing = is_past_end | (square * SQUARE_SIDE >= elements_left)
        copy_16_bytes(target + square * SQUARE_BYTES, source + square * SWIZZLE_BYTES, is_missing)

    @device_function
    def copy_line(offset: int, number: int, tile: int, line: int, lines: Lines, lines_left: int) -> None:
        within = int32(swizzled(line + (offset & 7), lane_index() % LANES_TO_A_ROW * 16))
        target = int32(tile + within + (offset & -8) * SWIZZLE_BYTES)
        source = element_address(lines.address, number, lines.stride)
        each(copy_square, squares, target, source, offset >= lines_left, lines.elements_left)

    @device_function
    def copy(tile: int, line: int, lines: Lines, numbers: Words, lines_left: int) -> None:
        each(copy_line, offsets, numbers, tile, line, lines, lines_left)

    return copy
