"""NumPy arrays, and the host memory that every library's CPU arrays share."""

import math
from typing import Any

import numpy as np

from numoe.arrays.place import Located, Place
from numoe.arrays.tensor import Tensor, dense_strides

_ALLOCATION_ALIGNMENT = 256
_ROW_ALIGNMENT = 16
_WIDEST_ROW = 2**30  # Kernels hold the distance between rows in 32 bits.


def locate(name: str, array: np.ndarray) -> Located:
    if hasattr(array, "mask"):
        raise TypeError(f"{name} is a masked array; it must be a plain one")
    if not (array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return HOST, host_tensor(array)


def host_tensor(array: np.ndarray) -> Tensor:
    return Tensor(array.ctypes.data, array.shape, array.strides, array.dtype, array)


def host_array(tensor: Tensor) -> np.ndarray:
    """A NumPy view of a tensor in host memory."""
    if 0 in tensor.shape:
        return np.empty(tensor.shape, tensor.dtype)
    return np.asarray(_Exported(tensor)).view(tensor.dtype)


def with_dense_rows(tensor: Tensor) -> Tensor:
    """The host tensor, copied unless kernels can read its rows in 16-byte pieces."""
    *outer, inner = tensor.strides
    aligned = tensor.address % _ROW_ALIGNMENT == 0 and all(step > 0 and step % _ROW_ALIGNMENT == 0 for step in outer)
    readable = aligned and inner == tensor.dtype.itemsize and outer[-1] <= _WIDEST_ROW
    return tensor if readable else HOST.copy_of(host_array(tensor))


class _Exported:
    """Shows a tensor to NumPy, and keeps its owner alive as the view's base."""

    def __init__(self, tensor: Tensor) -> None:
        self.owner = tensor.owner
        read_only = isinstance(self.owner, np.ndarray) and not self.owner.flags.writeable
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.address, read_only),
            "shape": tensor.shape,
            "strides": tensor.strides,
            "typestr": np.dtype(f"u{tensor.dtype.itemsize}").str,  # The interface has no name for ml_dtypes' types.
        }


class Host(Place):
    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        buffer = np.empty(math.prod(shape) * dtype.itemsize + _ALLOCATION_ALIGNMENT, np.uint8)
        start = buffer.ctypes.data
        return Tensor(
            start + -start % _ALLOCATION_ALIGNMENT, shape, dense_strides(shape, dtype.itemsize), dtype, buffer
        )

    def wrap(self, tensor: Tensor) -> Any:
        return host_array(tensor)

    def read(self, tensor: Tensor) -> np.ndarray:
        return host_array(tensor)

    def write(self, tensor: Tensor, values: np.ndarray) -> None:
        np.copyto(host_array(tensor), values, casting="no")


HOST = Host()
