"""The arguments of a grouped GEMM, the same for every architecture and tile."""

from typing import Any, NamedTuple, TypeAlias

from ptx.device import Pointer, Stride
from ptx.tensor_map import TensorMap

NO_COUNTER = Pointer(0)
# For `Groups.settled`. A GEMM with NOTHING lets the next kernel start only once all earlier ones have ended.
NOTHING, TABLES, ALL_INPUTS = range(3)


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
    Where K is the ragged axis, each group is all the rows too, and the offsets cut K.
    """

    total: int
    rows: int
    offsets: Pointer
    offset_stride: Stride
    ids: Indices
    settled: int  # What is complete before the previous kernel ends, and so can be fetched early.
    counter: Pointer = NO_COUNTER  # A zero that is this launch's own, with which its blocks deal out the tiles.
    least_rows: int = 0  # Groups between offsets are left out if they have fewer rows than this, or more than the next.
    most_rows: int = 2**31 - 1


class Scales(NamedTuple):
    """A scale for each block."""

    address: Pointer
    expert_stride: Stride
    row_stride: Stride
    block_stride: Stride


class Tokens(NamedTuple):
    """The left operand. Place r of the ragged axis is token `sources[r]`, or else token `r // repeats`."""

    address: Pointer
    stride: int  # From one token to the next.
    k_bytes: int  # K, times the size of an element.
    scales: Scales
    global_scales: Pointer
    global_stride: Stride
    sources: Pointer
    repeats: int


class PerRow(NamedTuple):
    """A float32 for each row of each expert's matrix, if there is an address."""

    address: Pointer
    expert_stride: Stride
    row_stride: Stride


class MatrixTerms(NamedTuple):
    """What goes with a matrix's codes. Each sum is multiplied by its global scale, and its bias added, in one FMA."""

    scales: Scales  # Or, for packed weights, the address of their decoder's table.
    global_scales: PerRow
    biases: PerRow


class Weights(NamedTuple):
    """The right operand, but for its codes. If `gated` there are two matrices, whose panels alternate."""

    columns: int  # N, of one matrix.
    gated: int
    expert_pitch: int  # From one expert to the next, on a tensor map's last axis.
    first: MatrixTerms
    second: MatrixTerms


class MappedOperands(NamedTuple):
    """For a kernel that loads by TMA."""

    first: TensorMap
    second: TensorMap
    weights: Weights
    tokens: Tokens
    tokens_are_mapped: int  # Whether rows are tokens in order, and `token_map` has them.
    token_map: TensorMap


class StridedCodes(NamedTuple):
    """The codes of weights [E, N, K]. One of the last two axes is dense, and `stride` is the other's."""

    address: Pointer
    expert_stride: Stride
    stride: Stride


class StridedOperands(NamedTuple):
    """For a kernel that needs no tensor map."""

    first: StridedCodes
    second: StridedCodes
    weights: Weights
    tokens: Tokens


class MappedSquares(NamedTuple):
    """As `MappedOperands`, for MN-major weights. A second matrix takes over at a byte of the tokens."""

    first: TensorMap
    second: TensorMap
    weights: Weights
    tokens: Tokens
    tokens_are_mapped: int
    token_map: TensorMap
    second_from: int


class StridedSquares(NamedTuple):
    """As `MappedSquares`, with no tensor map. Each matrix has `depth` of K, and is followed by zeros."""

    first: StridedCodes
    second: StridedCodes
    weights: Weights
    tokens: Tokens
    second_from: int
    depth: int


class RaggedOperands(NamedTuple):
    """Where groups cut K, both operands have a row for each place in K. The tokens' sources gather one of the two."""

    address: Pointer  # Of the weights.
    stride: int
    gathers_weights: int
    weights: Weights
    tokens: Tokens


class MappedRagged(NamedTuple):
    """As `RaggedOperands`, with tensor maps for the operands that are not gathered. The tokens are the left one."""

    address: Pointer
    stride: int
    gathers_weights: int
    weights: Weights
    tokens: Tokens
    left_is_mapped: int
    right_is_mapped: int
    left_map: TensorMap
    right_map: TensorMap


Mapped = MappedOperands | MappedSquares
Operands = Mapped | StridedOperands | StridedSquares | RaggedOperands | MappedRagged


class Results(NamedTuple):
    """Where an epilogue writes."""

    address: Pointer
    row_stride: Stride
    part_stride: Stride  # To the second matrix's columns, or to the next group's sums where groups cut K.
    scales: Scales


class MappedResults(NamedTuple):
    """For stores by TMA. The map's axes are a row's bytes, the rows and the parts."""

    results: Results
    tensor_map: TensorMap


Outputs: TypeAlias = Any
"""A kernel's last parameter, which only its epilogue reads: `Results`, or a NamedTuple of the epilogue's own."""
