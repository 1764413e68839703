"""Arrays as a backend sees them, whichever library they came from."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import ml_dtypes
import numpy as np

from emulate.formats import Format

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT16 = np.dtype(np.float16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)

_ROW_ALIGNMENT = 16
_WIDEST_ROW = 2**30  # Kernels hold the distance between rows in 32 bits.


class Tensor(NamedTuple):
    """A strided array in host or GPU memory."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.
    dtype: np.dtype
    owner: Any  # Keeps the memory alive.


class Encoded(NamedTuple):
    """A tensor in a format: its codes and, if the format has them, its scales, both in the plain layout."""

    data: Tensor
    scales: Tensor | None
    format: Format
    global_scale: Tensor | None = None  # float32, one for each matrix or each row. Its strides may be 0.
    zero_points: Tensor | None = None  # One code for each scale, never packed.

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the values. FP4's `data` has half as many columns."""
        return self.format.tensor_shape(self.data.shape)

    def map(self, move: Callable[[Tensor], Any]) -> "Encoded":
        """With a function applied to each of its arrays."""
        data, scales, format, *others = self
        return Encoded(move(data), scales and move(scales), format, *(part and move(part) for part in others))


class Memory(Protocol):
    """Where one call takes its results and scratch from."""

    @property
    def stream(self) -> int:
        """The CUDA stream that the call runs on; 0 on the host."""

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        """A dense, unwritten array on a multiple of 256 bytes. It may be dropped once the work is queued."""


@lru_cache(maxsize=4096)
def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """The strides of a row-major array without gaps."""
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(size, 1)
    return tuple(reversed(strides))


def has_dense_rows(tensor: Tensor) -> bool:
    """Whether kernels can read its rows in 16-byte pieces."""
    *outer, inner = tensor.strides
    aligned = tensor.address % _ROW_ALIGNMENT == 0 and all(step > 0 and step % _ROW_ALIGNMENT == 0 for step in outer)
    return aligned and inner == tensor.dtype.itemsize and outer[-1] <= _WIDEST_ROW


def as_integers(tensor: Tensor) -> Tensor:
    """The same memory as plain integers, which every library can copy."""
    return tensor._replace(dtype=np.dtype(f"i{tensor.dtype.itemsize}"))


def narrow(tensor: Tensor, axis: int, start: int, length: int) -> Tensor:
    """A view of `length` indices of one axis."""
    shape = (*tensor.shape[:axis], length, *tensor.shape[axis + 1 :])
    return tensor._replace(address=tensor.address + start * tensor.strides[axis], shape=shape)


def half(tensor: Tensor, index: int) -> Tensor:
    """A view of the first (0) or the second (1) half of axis 1."""
    return narrow(tensor, 1, index * tensor.shape[1] // 2, tensor.shape[1] // 2)


def reach(tensor: Tensor) -> tuple[int, int]:
    """How many bytes a tensor's elements cover before its address, and from its address on."""
    ends = [(size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True)]
    return -sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends) + tensor.dtype.itemsize


def may_overlap(first: Tensor, second: Tensor) -> bool:
    """Whether the stretches of memory that they span meet."""
    (before_first, first_bytes), (before_second, second_bytes) = reach(first), reach(second)
    start = max(first.address - before_first, second.address - before_second)
    return 0 not in first.shape + second.shape and start < min(
        first.address + first_bytes, second.address + second_bytes
    )
