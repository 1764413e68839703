"""The arguments of a grouped GEMM, the same for every architecture and tile."""

from typing import NamedTuple

from ptx.device import Pointer, Stride
from ptx.tensor_map import TensorMap

NO_COUNTER = Pointer(0)


class Indices(NamedTuple):
    """A strided table [tokens, width] of int32 or int64, read by flat position. Values outside [0, limit) mean none."""

    address: Pointer
    token_stride: Stride
    slot_stride: Stride
    width: int
    itemsize: int
    limit: int


class Groups(NamedTuple):
    """Which rows meet which expert's weights.

    With `offsets`, group g is rows `offsets[g]` to `offsets[g + 1]`, and expert g. Without, group g is row g alone,
    and expert `ids[g]`, so that a few tokens need no sort. With neither, each group is all the rows, and expert 0.
    """

    total: int
    rows: int
    offsets: Pointer
    offset_stride: Stride
    ids: Indices
    settled: int  # Whether the tables are complete before the previous kernel ends, so weights can be fetched early.
    counter: Pointer = NO_COUNTER  # A zero that is this launch's own, with which its blocks deal out the tiles.


class Scales(NamedTuple):
    """A scale for each block."""

    address: Pointer
    expert_stride: Stride
    row_stride: Stride
    block_stride: Stride


class Tokens(NamedTuple):
    """The left operand. Row r is token `sources[r]`, or token `r // repeats` where there are no sources."""

    address: Pointer
    stride: int
    row_bytes: int
    scales: Scales
    global_scales: Pointer
    global_stride: Stride
    sources: Pointer
    repeats: int
    mapped: int  # Whether rows are tokens in order, and `map` has them.
    map: TensorMap


class PerRow(NamedTuple):
    """A float32 for each row of each expert's matrix, if there is an address."""

    address: Pointer
    expert_stride: Stride
    row_stride: Stride


class Matrix(NamedTuple):
    """What goes with a matrix's codes. Each sum is multiplied by its global scale, and its bias added, in one FMA."""

    scales: Scales
    global_scales: PerRow
    biases: PerRow


class Weights(NamedTuple):
    """The right operand, beside its two tensor maps. If `gated` there are two matrices, whose panels alternate."""

    columns: int  # N, of one matrix.
    gated: int
    expert_pitch: int  # From one expert to the next, on the map's last axis.
    scale_row_bits: int  # A scale serves 2 ** this many rows,
    scale_depth_bits: int  # and 2 ** this much of K.
    first: Matrix
    second: Matrix


class Results(NamedTuple):
    """Where an epilogue writes."""

    address: Pointer
    row_stride: Stride
    part_stride: Stride  # To the second matrix's columns, or to the next segment of K.
    scales: Scales
