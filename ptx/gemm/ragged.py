"""What a group is on each ragged axis: some of the rows and all of K, or all the rows and some of K."""

from collections.abc import Callable
from typing import NamedTuple

from ptx.gemm.arguments import Groups, Tokens
from ptx.gemm.scheduler import Tile
from ptx.gemm.spec import GemmSpec
from ptx.instructions.arithmetic import larger, smaller
from ptx.instructions.memory import load_int_if
from ptx.language import device_function, int32, int64, select


class RaggedAxis(NamedTuple):
    row_groups: Callable[[Groups], Groups]  # What the scheduler cuts into tiles.
    with_k_range: Callable[[Tile, Tokens, Groups], Tile]
    with_k_length: Callable[[Tile, Tokens, Groups], Tile]  # For an announced tile, whose start does not matter.


def ragged_axis(spec: GemmSpec) -> RaggedAxis:
    element_bytes = spec.token_bits // 8
    split_bytes = spec.split_k * element_bytes

    @device_function
    def one_split(tile: Tile, tokens: Tokens, groups: Groups) -> Tile:
        start = int32(tile.group * split_bytes)
        return Tile(*tile[:-2], start, smaller((tile.group + 1) * split_bytes, tokens.k_bytes))

    @device_function
    def between_offsets(tile: Tile, tokens: Tokens, groups: Groups) -> Tile:
        address = groups.offsets + tile.group * groups.offset_stride
        depth = int32(tokens.k_bytes // element_bytes)
        start = smaller(larger(load_int_if(0, address, groups.offsets != 0), 0), depth)
        end = smaller(load_int_if(depth, address + groups.offset_stride, groups.offsets != 0), depth)
        # A tile needs a stage to be announced in. An empty group gets the place before the first, which loads as zero.
        empty = end <= start
        start = select(empty, int32(-1), start)
        end = select(empty, int32(0), end)
        start, end = int32(start * element_bytes), int32(end * element_bytes)
        # No weights are an expert's on this axis, so that field can spare the consumers these loads.
        return Tile(*tile[:3], int32(end - start), *tile[4:-2], start, end)

    if spec.ragged == "K":
        return RaggedAxis(_without_offsets, between_offsets, _as_announced)
    with_k_range = one_split if spec.split_k else _all_of_k
    return RaggedAxis(_as_they_are, with_k_range, with_k_range)


@device_function
def _as_announced(tile: Tile, tokens: Tokens, groups: Groups) -> Tile:
    return Tile(*tile[:-2], int32(0), tile.expert)


@device_function
def _all_of_k(tile: Tile, tokens: Tokens, groups: Groups) -> Tile:
    return Tile(*tile[:-2], int32(0), tokens.k_bytes)


@device_function
def _as_they_are(groups: Groups) -> Groups:
    return groups


@device_function
def _without_offsets(groups: Groups) -> Groups:
    return Groups(groups.total, groups.rows, int64(0), *groups[3:])
