"""What the float32 sum of a token's slots is made of. The scatter has such a sum, and so has the last GEMV by token."""

from typing import NamedTuple

from numoe.arrays.tensor import Tensor
from numoe.ops.arguments import StridedMatrix, strided_matrix
from numoe.ops.elementary import sigmoid
from numoe.ops.values import read_float, read_value
from ptx.gemm.arguments import Indices
from ptx.gemm.tables import read_index
from ptx.instructions.arithmetic import fma
from ptx.instructions.threads import lane_index
from ptx.language import device_function, float32, int32


class SharedOutput(NamedTuple):
    """The shared expert's outputs [T, H], if there are any. A token's weight for them is 1 unless it is given."""

    rows: Tensor | None = None
    weights: Tensor | None = None  # [T, 1], for 16-bit rows.
    logits: Tensor | None = None  # [T, 1], for float32 rows. The weights are their sigmoids.


NO_SHARED_OUTPUT = SharedOutput()


class TokenSlots(NamedTuple):
    """With no address for `ids` each slot is expert 0, and with none for `weights` its weight is 1."""

    ids: Indices
    weights: StridedMatrix
    shared: StridedMatrix
    shared_logits: StridedMatrix


def token_slots(ids: Indices, weights: Tensor | None, shared: SharedOutput) -> TokenSlots:
    assert shared.weights is None
    return TokenSlots(ids, strided_matrix(weights), strided_matrix(shared.rows), strided_matrix(shared.logits))


@device_function
def expert_of(ids: Indices, token: int, slot: int) -> int:
    return read_index(ids, token, slot) if ids.address != 0 else int32(0)


@device_function
def read_slots(slots: TokenSlots, token: int) -> tuple[int, float]:
    """Each lane's slot of a token: its index, or -1 for none, and its weight."""
    index = int32(-1)
    weight = float32(1)
    if lane_index() < slots.ids.width:
        index = expert_of(slots.ids, token, lane_index())
        if slots.weights.address != 0:
            weight = read_value(slots.weights, token, lane_index())
    return index, weight


@device_function
def with_shared(total: float, slots: TokenSlots, token: int, column: int) -> float:
    if slots.shared.address == 0:
        return total
    weight = sigmoid(read_float(slots.shared_logits, token, 0)) if slots.shared_logits.address != 0 else float32(1)
    return fma(weight, read_float(slots.shared, token, column), total)
