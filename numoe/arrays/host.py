"""NumPy arrays, and the host memory that every library's CPU arrays share."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from numoe.arrays import read_only
from numoe.arrays.place import Located, Place, Probe
from numoe.arrays.tensor import Tensor, dense_strides, has_dense_rows

_ALLOCATION_ALIGNMENT = 256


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
    """The host tensor, copied unless kernels can read its rows."""
    return tensor if has_dense_rows(tensor) else HOST.copy_of(host_array(tensor))


class _Exported:
    """Shows a tensor to NumPy, and keeps its owner alive as the view's base."""

    def __init__(self, tensor: Tensor) -> None:
        self.owner = tensor.owner
        is_read_only = isinstance(self.owner, np.ndarray) and not self.owner.flags.writeable
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.address, is_read_only),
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
        # If it can be, a view that NumPy knows as one: only such a view can be made writable again.
        owner = tensor.owner
        if (
            not isinstance(owner, np.ndarray)
            or 0 in tensor.shape
            or not (root := read_only.bases_of(owner)[-1]).flags.forc
        ):
            return host_array(tensor)
        memory = np.asarray(root).reshape(-1, order="A").view(np.uint8)
        view = np.ndarray(tensor.shape, tensor.dtype, memory, tensor.address - root.ctypes.data, tensor.strides)
        if not owner.flags.writeable:
            view.flags.writeable = False
        return view

    def write_probes(self, array: Any, aliases: Iterable[Any]) -> list[Probe]:
        return [read_only.lock(array, aliases).openings]

    def read(self, tensor: Tensor) -> np.ndarray:
        return host_array(tensor)

    def write(self, tensor: Tensor, values: np.ndarray) -> None:
        np.copyto(host_array(tensor), values, casting="no")


HOST = Host()
