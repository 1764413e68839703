"""CuPy arrays."""

import math
from functools import cache
from typing import Any

import cupy
import numpy as np

from numoe.arrays.place import Located, Place, kernel_dtype
from numoe.arrays.tensor import Tensor, as_integers, dense_strides
from ptx.runtime.cuda import pending


def locate(name: str, array: Any) -> Located:
    return _gpu(array.data.device_id), _describe(array)


def _describe(array: Any) -> Tensor:
    return Tensor(array.data.ptr, array.shape, array.strides, array.dtype, array.data)


class CuPyGpu(Place):
    """Memory comes from CuPy's pool, which keeps a free list per stream. A tensor's owner is a `MemoryPointer`."""

    library = "CuPy"
    device: int

    def __init__(self, ordinal: int) -> None:
        self.device = ordinal
        self._made_current = cupy.cuda.Device(ordinal)

    @property
    def stream(self) -> int:
        return cupy.cuda.get_current_stream(self.device).ptr

    @property
    def stream_owner(self) -> object:
        return cupy.cuda.get_current_stream(self.device)

    def is_capturing(self) -> bool:
        stream = cupy.cuda.get_current_stream(self.device)
        return bool(stream.ptr) and stream.is_capturing()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        with self._made_current:
            block = cupy.cuda.alloc(math.prod(shape) * dtype.itemsize)
        if self.is_capturing():  # The pool would give the block to another array, which each replay would overwrite.
            pending.hold(block, [pending.end_of_graph(self.device, self.stream)])
        return Tensor(block.ptr, shape, dense_strides(shape, dtype.itemsize), dtype, block)

    def wrap(self, tensor: Tensor) -> Any:
        memory = tensor.owner.mem
        pointer = cupy.cuda.MemoryPointer(memory, tensor.address - memory.ptr if memory.ptr else 0)
        return cupy.ndarray(tensor.shape, kernel_dtype(tensor.dtype), pointer, tensor.strides)

    def read(self, tensor: Tensor) -> np.ndarray:
        with self._made_current:
            return self.wrap(as_integers(tensor)).get().view(tensor.dtype)

    def write(self, tensor: Tensor, values: np.ndarray) -> None:
        integers = as_integers(tensor)
        with self._made_current:
            cupy.copyto(self.wrap(integers), cupy.asarray(np.ascontiguousarray(values).view(integers.dtype)))

    def assign(self, target: Tensor, source: Tensor) -> None:
        if target.dtype == source.dtype:
            target, source = as_integers(target), as_integers(source)
        with self._made_current:
            cupy.copyto(self.wrap(target), self.wrap(source), casting="unsafe")


_gpu = cache(CuPyGpu)
