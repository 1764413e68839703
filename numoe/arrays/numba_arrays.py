"""Numba's device arrays. Numba has no current stream and no stream-ordered allocator: each array names its stream."""

import ctypes
from typing import Any

from numba.cuda.cudadrv.devicearray import DeviceNDArray
from numba.cuda.cudadrv.driver import MemoryPointer

from numoe.arrays.driver import DriverGpu
from numoe.arrays.place import Located, kernel_dtype
from numoe.arrays.tensor import Tensor, reach


def locate(name: str, array: Any) -> Located:
    tensor = Tensor(
        array.device_ctypes_pointer.value or 0, tuple(array.shape), tuple(array.strides), array.dtype, array
    )
    return NumbaGpu(array.gpu_data.context, array.stream), tensor


class NumbaGpu(DriverGpu):
    library = "Numba"

    def __init__(self, context: Any, stream: Any) -> None:
        super().__init__(context.device.id, stream)
        self._context = context

    def result(self, tensor: Tensor) -> Any:
        if self.is_capturing():  # The graph would own it, and refuse a second launch.
            raise ValueError("a captured call on Numba's arrays cannot allocate its result; pass out=")
        return self.wrap(tensor)

    def wrap(self, tensor: Tensor) -> Any:
        pointer = None
        if 0 not in tensor.shape:
            pointer = MemoryPointer(self._context, ctypes.c_void_p(tensor.address), sum(reach(tensor)), [tensor.owner])
        return DeviceNDArray(tensor.shape, tensor.strides, kernel_dtype(tensor.dtype), self._stream, pointer)
