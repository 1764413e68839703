"""The arguments of the GGUF kernels, and the shapes that the kernels are built in."""

from typing import NamedTuple

from numoe.ops.operands import Table
from ptx.device import Pointer, Stride
from ptx.gemm.arguments import Indices
from ptx.instructions.threads import WARP


class Matrix(NamedTuple):
    """Repacked weights [E, N, K], and their bias [E, N] unless its address is 0."""

    address: Pointer
    expert_stride: Stride
    tile_stride: Stride
    bias: Table


class GateAndUp(NamedTuple):
    gate: Matrix
    up: Matrix


class Sizes(NamedTuple):
    tiles: int  # N / 32
    columns: int  # K
    distance: int  # How many strips ahead of its loads a warp asks L2 for weights.


class Slots(NamedTuple):
    """What a token's sum is made of. With no address for `ids` each slot is expert 0, and with none for `weights` 1."""

    ids: Indices
    weights: Table
    shared: Table  # The shared expert's float32 output, if it has an address.
    shared_logits: Table  # Its weight is their sigmoid, or else 1.


class Team(NamedTuple):
    """How a block works. None of this changes a bit of the result."""

    warps: int
    resident: int  # Blocks on a multiprocessor, which limits the registers.
    tiles: int = 1  # That a warp takes at once, of each matrix.
    tokens: int = 1  # Requests that one decoding of a strip serves.
    ahead: bool = False  # Whether a strip is loaded while the last one is summed.

    @property
    def threads(self) -> int:
        return WARP * self.warps
