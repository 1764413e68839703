"""The memory of NumPy arrays and torch tensors, whatever their strides."""

import sys
from typing import Any

import ml_dtypes  # noqa: F401 (lets NumPy find bfloat16 and the FP8 types by name)
import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from ptx.interpreter.arguments import Span


def is_array(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def as_numpy(name: str, array: Any) -> np.ndarray:
    """A view of the same memory. Elements of a type that NumPy lacks become integers of their size."""
    if isinstance(array, np.ndarray):
        if array.dtype.hasobject or not array.dtype.isnative:
            raise TypeError(f"{name} is an array of {array.dtype}; a kernel needs numbers in the machine's byte order")
        return array
    if not is_array(array):
        raise TypeError(f"{name} is a {type(array).__name__}; it must be a NumPy array or a torch tensor")
    if array.device.type != "cpu":
        raise ValueError(f"{name} is on {array.device}; the interpreter needs tensors on the CPU")
    if array.is_complex():
        return array.detach().numpy()
    bits = array.detach().view(getattr(sys.modules["torch"], f"int{8 * array.element_size()}")).numpy()
    return bits.view(np.sctypeDict.get(str(array.dtype).removeprefix("torch."), bits.dtype))


def span_of(array: np.ndarray) -> Span:
    """From the lowest element to the highest. A kernel may touch the gaps between rows, and nothing outside."""
    if not array.size:
        return Span(np.empty(0, np.uint8))
    low, high = byte_bounds(array)
    lowest = array[(*(slice(-1, None) if stride < 0 else slice(1) for stride in array.strides), None)]
    return Span(as_strided(lowest.reshape(1).view(np.uint8), (high - low,), (1,)), array.ctypes.data - low)
