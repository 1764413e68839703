"""What the GEMV kernels take, and the shapes of their blocks."""

from typing import NamedTuple

from emulate.formats.ggml import FLOAT_TYPES
from numoe.arrays.tensor import Encoded, Tensor
from numoe.ops.arguments import StridedMatrix, packed_bytes, strided_matrix
from numoe.ops.fma.layout import TILE
from numoe.ops.program import pointer
from numoe.ops.values import read_float
from ptx.device import Pointer, Stride
from ptx.instructions.arithmetic import add
from ptx.instructions.threads import WARP
from ptx.language import device_function


class GemvMatrix(NamedTuple):
    """Repacked weights [E, N, K], and their bias [E, N] unless its address is 0."""

    address: Pointer
    expert_stride: Stride
    tile_stride: Stride
    bias: StridedMatrix


@device_function
def biased(total: float, matrix: GemvMatrix, expert: int, row: int) -> float:
    return add(total, read_float(matrix.bias, expert, row)) if matrix.bias.address != 0 else total


class GateAndUp(NamedTuple):
    gate: GemvMatrix
    up: GemvMatrix


class GemvSizes(NamedTuple):
    tiles: int  # N / 32
    columns: int  # K
    distance: int  # How many chunks ahead of its loads a warp asks L2 for weights.


def prefetch_distance(type_name: str) -> int:
    """More in flight only lengthens the queues."""
    return 1 if type_name in FLOAT_TYPES else 2


class GemvWeights(NamedTuple):
    """A matrix as the launchers take it: in the order that `layout.pack` gives, and with a bias [E, N]."""

    weights: Encoded
    bias: Tensor | None = None

    @property
    def type_name(self) -> str:
        return self.weights.format.element

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weights.shape

    @property
    def matrix(self) -> GemvMatrix:
        data = packed_bytes(self.weights.data)
        expert_stride, row_stride, _ = data.strides
        return GemvMatrix(pointer(data), Stride(expert_stride), Stride(TILE * row_stride), strided_matrix(self.bias))

    @property
    def sizes(self) -> GemvSizes:
        _, rows, columns = self.shape
        return GemvSizes(rows // TILE, columns, prefetch_distance(self.type_name))


class GemvBlock(NamedTuple):
    """The shape of a thread block's work. None of this changes a bit of the result.

    The shapes in use come from timings on an H100.
    """

    warps: int
    blocks_per_sm: int  # Limits the registers.
    tiles: int = 1  # That a warp takes at once, of each matrix.
    tokens: int = 1  # Requests that one decoding of a chunk serves.
    double_buffered: bool = False  # Whether a chunk is loaded while the last one is summed.

    @property
    def threads(self) -> int:
        return WARP * self.warps
