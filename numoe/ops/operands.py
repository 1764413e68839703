"""The arguments that these kernels share."""

from typing import NamedTuple

from ptx.device import Pointer, Stride
from ptx.gemm.arguments import Scales

FLOAT32, BFLOAT16, FLOAT16, E4M3, CODES = range(5)  # The last is any type whose scales are bytes.
KINDS = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16, "float8_e4m3fn": E4M3}
BLOCK = 128  # Columns to an FP8 scale.


class Table(NamedTuple):
    """A matrix of floats with any strides. Its type is an argument, so a new dtype needs no compiling."""

    address: Pointer
    row_stride: Stride
    column_stride: Stride
    kind: int


class Rows(NamedTuple):
    """A matrix whose rows are dense and aligned to 16 bytes, with scales if it is FP8."""

    address: Pointer
    stride: Stride
    kind: int
    scales: Scales


class Choice(NamedTuple):
    """A `Routing`, and where its results go."""

    experts: int
    top_k: int
    sigmoid: int
    renormalize: int
    groups: int
    top_groups: int
    scale: float
    ids: Pointer
    weights: Pointer


class Logits(NamedTuple):
    """Logits that are the sum of one table for each segment of K, and then of a bias if it has an address."""

    first: Table
    segments: int
    segment_stride: Stride
    bias: Table


class LastSlot(NamedTuple):
    """The shared expert's outputs, if they have an address, and each token's weight for them, which is 1 if absent."""

    rows: Rows
    weights: Pointer
