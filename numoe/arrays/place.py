"""One array library on one device."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from numoe.arrays.tensor import Tensor


class Place(ABC):
    """Makes, copies and hands out one library's arrays on one device. It is a backend's `Memory` too."""

    library = "NumPy"
    device: int | None = None  # The GPU's ordinal, or None on the host.

    @property
    def stream(self) -> int:
        """The caller's current CUDA stream."""
        return 0

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        """See `Memory.empty`."""

    @abstractmethod
    def wrap(self, tensor: Tensor) -> Any:
        """The tensor as an array of this library, without a copy. Types that the library lacks come as uint8."""

    def result(self, tensor: Tensor) -> Any:
        """`wrap` for a tensor just as `empty` made it, which some libraries can do faster."""
        return self.wrap(tensor)

    @abstractmethod
    def read(self, tensor: Tensor) -> np.ndarray:
        """The tensor's values on the host: a view if they are there, else a copy, for which this waits."""

    @abstractmethod
    def write(self, tensor: Tensor, values: np.ndarray) -> None:
        """Fills the tensor from a host array of its shape and dtype."""

    def keep(self, tensor: Tensor) -> Tensor:
        """The tensor with an owner that holds on to this very memory, for use after the call has returned."""
        return tensor

    def copy_of(self, values: np.ndarray) -> Tensor:
        tensor = self.empty(values.shape, values.dtype)
        self.write(tensor, values)
        return tensor

    def convert(self, tensor: Tensor, dtype: np.dtype) -> Tensor:
        """A copy of the tensor's values in another dtype."""
        return self.copy_of(self.read(tensor).astype(dtype))

    def __str__(self) -> str:
        return "the host" if self.device is None else f"GPU {self.device}"


Located = tuple[Place, Tensor]


def kernel_dtype(dtype: np.dtype) -> np.dtype:
    """CuPy's and Numba's kernels take floats of 8 bits or fewer only as bytes."""
    return np.dtype(np.uint8) if dtype.itemsize == 1 and dtype.kind not in "biu" else dtype
