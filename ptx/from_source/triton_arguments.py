"""The parameters that Triton's launcher makes of a kernel's arguments."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from triton.runtime.jit import TensorWrapper

from ptx.from_source.memory import as_numpy, span_of
from ptx.interpreter.tensor_maps import Tiled
from ptx.tensor_map import TensorMap

_FLOATS = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32, "f32": np.float32, "fp64": np.float64}
_SWIZZLES = (0, 32, 64, 128)


class _AsTensor:
    """A NumPy array with what Triton, and the usual heuristics, ask of a tensor."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.dtype, self.shape = array, array.dtype, array.shape

    def data_ptr(self) -> int:
        return self.array.ctypes.data

    def stride(self, axis: int) -> int:
        return self.array.strides[axis] // self.array.itemsize


def for_triton(value: Any) -> Any:
    if isinstance(value, tuple):
        items = map(for_triton, value)
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if isinstance(value, np.generic):
        return value.item()
    return _AsTensor(value) if isinstance(value, np.ndarray) else value


def parameters(signature: Mapping[str, Any], args: Sequence[Any], layouts: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Each with its argument's name. `layouts` has the compiler's choice for each tensor descriptor."""
    layouts_left = iter(layouts)

    def flattened(name: str, type_: Any, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(type_, tuple):
            for index, pair in enumerate(zip(type_, value, strict=True)):
                yield from flattened(f"{name}[{index}]", *pair)
        elif type_.startswith("tensordesc"):
            yield from ((name, each) for each in _descriptor(name, value, next(layouts_left, None)))
        elif type_.startswith("*"):
            yield name, value if isinstance(value, int) else span_of(_memory(name, value))
        elif type_ != "constexpr":
            yield name, _FLOATS[type_](value).tobytes() if type_ in _FLOATS else int(value)

    for (name, type_), value in zip(signature.items(), args, strict=True):
        yield from flattened(name, type_, value)


def _memory(name: str, value: Any) -> np.ndarray:
    if isinstance(value, TensorWrapper):  # From triton.reinterpret.
        value = value.base
    return as_numpy(name, value.array if isinstance(value, _AsTensor) else value)


def _descriptor(name: str, descriptor: Any, layout: Mapping[str, Any] | None) -> list[Any]:
    span, sizes = span_of(_memory(name, descriptor.base)), [*descriptor.shape, *descriptor.strides]
    if layout is None:  # The target has no TMA, so the kernel does the same with loads.
        return [span, *sizes, descriptor.padding == "nan", *sizes]
    if descriptor.padding == "nan":
        raise ValueError(f"{name} pads with NaN; the interpreter's tensor maps pad only with zeros")
    size, padded, (*outer, row) = layout["elem_size"], layout["fp4_padded"], layout["block_size"]
    strides = tuple(stride * size for stride in descriptor.strides[-2::-1])
    box, swizzle = (row // (1 + padded), *outer[::-1]), _SWIZZLES[layout["swizzle"]]
    map = TensorMap(0, size, tuple(descriptor.shape[::-1]), strides, box, swizzle, padded)
    sizes[len(descriptor.shape) - 1] *= 1 + padded
    return [Tiled(span.data, map), *sizes]
