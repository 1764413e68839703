"""The arguments that several kernels take, how tensors become those, and the layouts that the kernels refuse."""

from typing import NamedTuple

import numpy as np

from numoe.arrays.tensor import Encoded, Tensor
from numoe.ops.program import pointer
from ptx.device import Pointer, Stride
from ptx.gemm.arguments import NOTHING, Groups, Indices, PerRow, Scales

# A tensor's type is an argument, so that another dtype needs no compiling.
FLOAT32_KIND, BFLOAT16_KIND, FLOAT16_KIND, E4M3_KIND, OTHER_CODES_KIND = range(5)
_KINDS = {"float32": FLOAT32_KIND, "bfloat16": BFLOAT16_KIND, "float16": FLOAT16_KIND, "float8_e4m3fn": E4M3_KIND}
ALIGNMENT = 16
_LONGEST_STRIDE = 2**31 - 16
NO_INDICES = Indices(0, 0, 0, 1, 4, 0)


class StridedMatrix(NamedTuple):
    """A matrix of floats with any strides."""

    address: Pointer
    row_stride: Stride
    column_stride: Stride
    kind: int


class DenseRows(NamedTuple):
    """A matrix whose rows are dense and aligned to 16 bytes, with its scales if it has any."""

    address: Pointer
    stride: Stride
    kind: int
    scales: Scales


class Matrices(NamedTuple):
    """One matrix or several, whose rows are counted through."""

    first: DenseRows
    stride: Stride
    rows: int  # Of each.


def check_rows(name: str, tensor: Tensor) -> None:
    """Kernels read and write rows 16 bytes at a time."""
    *outer, inner = (stride if size > 1 else None for size, stride in zip(tensor.shape, tensor.strides, strict=True))
    if 0 in tensor.shape:
        return
    if inner not in (None, tensor.dtype.itemsize) or any(s is not None and (s <= 0 or s % ALIGNMENT) for s in outer):
        raise ValueError(
            f"{name} has strides of {list(tensor.strides)} bytes; on a GPU its last axis must be dense, and the other "
            f"strides positive multiples of {ALIGNMENT}. Pass a contiguous copy"
        )
    if (outer[-1] or 0) > _LONGEST_STRIDE:
        raise ValueError(f"{name} has rows {outer[-1]} bytes apart; on a GPU they must be under 2 GiB apart")
    check_address(name, tensor)


def check_address(name: str, tensor: Tensor) -> None:
    if tensor.address % ALIGNMENT:
        raise ValueError(f"{name} starts at an address that is no multiple of {ALIGNMENT} bytes. Pass a copy")


def settled_strides(tensor: Tensor) -> tuple[int, ...]:
    """An axis of one element may have any stride; this gives it the one that it would have in a dense tensor."""
    strides = [tensor.dtype.itemsize]
    for axis in range(len(tensor.shape) - 2, -1, -1):
        strides.insert(0, tensor.strides[axis] if tensor.shape[axis] > 1 else strides[0] * tensor.shape[axis + 1])
    return tuple(strides)


def packed_bytes(data: Tensor) -> Tensor:
    """All the bytes of a packed matrix, whose tensor has the shape and the type of the stored one."""
    expert_stride, row_stride, _ = data.strides
    shape = *data.shape[:2], row_stride
    return data._replace(shape=shape, strides=(expert_stride, row_stride, 1), dtype=np.dtype(np.uint8))


def scales_of(scales: Tensor | None) -> Scales:
    expert_stride, row_stride, block_stride = (0, 0, 0) if scales is None else (0, *scales.strides)[-3:]
    return Scales(pointer(scales), expert_stride, row_stride, block_stride)


def per_row(tensor: Tensor | None) -> PerRow:
    """From [E, N], or from [E] for all of a matrix's rows."""
    expert_stride, row_stride = (0, 0) if tensor is None else (*tensor.strides, 0)[:2]
    return PerRow(pointer(tensor), expert_stride, row_stride)


def matrices_of(x: Tensor) -> Matrices:
    return Matrices(dense_rows(x), settled_strides(x)[0], max(x.shape[-2], 1))


def dense_rows(rows: Tensor | Encoded | None) -> DenseRows:
    if rows is None:
        return DenseRows(0, 0, 0, scales_of(None))
    data, scales = (rows.data, rows.scales) if isinstance(rows, Encoded) else (rows, None)
    is_coded = isinstance(rows, Encoded) and rows.format.has_scales and rows.format.scale != "float32"
    kind = OTHER_CODES_KIND if is_coded else _KINDS[data.dtype.name]
    return DenseRows(pointer(data), settled_strides(data)[-2], kind, scales_of(scales))


def strided_matrix(tensor: Tensor | None) -> StridedMatrix:
    if tensor is None:
        return StridedMatrix(0, 0, 0, 0)
    row_stride, column_stride = (0, *tensor.strides)[-2:]
    return StridedMatrix(pointer(tensor), row_stride, column_stride, _KINDS[tensor.dtype.name])


def indices_of(tensor: Tensor, limit: int) -> Indices:
    token_stride, slot_stride = tensor.strides
    return Indices(pointer(tensor), token_stride, slot_stride, tensor.shape[1], tensor.dtype.itemsize, limit)


def sorted_groups(offsets: Tensor, rows: int) -> Groups:
    return Groups(offsets.shape[0] - 1, rows, pointer(offsets), offsets.strides[0], NO_INDICES, settled=NOTHING)


def slot_groups(ids: Tensor, experts: int) -> Groups:
    slots = ids.shape[0] * ids.shape[1]
    return Groups(slots, slots, 0, 0, indices_of(ids, experts), settled=NOTHING)


def whole_groups(groups: int, rows: int) -> Groups:
    return Groups(groups, rows, 0, 0, NO_INDICES, settled=NOTHING)
