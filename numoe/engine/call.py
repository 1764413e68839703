"""Carries one call's arrays to where its backend computes, and the results back."""

from functools import lru_cache
from typing import Any

import numpy as np

from numoe.arrays.checks import check_array
from numoe.arrays.host import HOST, host_tensor, with_dense_rows
from numoe.arrays.jobs import derived_from
from numoe.arrays.place import Place
from numoe.arrays.tensor import Encoded, Tensor
from numoe.engine.protocol import Backend


class Call:
    """`home` is where the caller's arrays live; `memory` is where the backend's do. On one GPU they are the same."""

    __slots__ = ("backend", "home", "in_place", "memory", "routed_by")

    def __init__(self, home: Place, backend: Backend) -> None:
        self.home = home
        self.backend = backend
        self.in_place = home.device == backend.device
        self.memory = home if self.in_place else memory_of(home, backend)
        self.routed_by: Any = None  # The weights that a routing function gave. They may carry its own gradients.

    def take(self, tensor: Tensor) -> Tensor:
        """The tensor where the backend computes."""
        if self.in_place:
            return tensor
        values = self.home.read(tensor)
        return host_tensor(values) if self.memory is HOST else self.memory.copy_of(values)

    def take_rows(self, tensor: Tensor) -> Tensor:
        """`take` for an array that kernels read row by row. One that is on the GPU already is never copied."""
        if not self.in_place:
            tensor = self.take(tensor)
        return with_dense_rows(tensor) if self.memory.device is None else tensor

    def take_encoded(self, encoded: Encoded) -> Encoded:
        data, scales, format, *others = encoded
        return Encoded(
            self.take_rows(data), scales and self.take(scales), format, *(t and self.take(t) for t in others)
        )

    def bring_home(self, tensor: Tensor) -> Tensor:
        if self.in_place:
            return tensor
        values = self.memory.read(tensor)
        return host_tensor(values) if self.home.device is None else self.home.copy_of(values)

    def give(self, tensor: Tensor) -> Any:
        """A backend's result as an array of the caller's kind."""
        return self._tied(self.home.wrap(self.bring_home(tensor)))

    def output(self, shape: tuple[int, ...], dtype: np.dtype, out: Tensor | None) -> Tensor:
        """What the backend is to write: the caller's `out` if that is on its GPU."""
        if out is not None and self.in_place and self.home.device is not None:
            return out
        return self.memory.empty(shape, dtype)

    def finish(self, output: Tensor, out: Tensor | None, out_array: Any) -> Any:
        """The call's result, once the backend has been given `output`."""
        if out is None:
            return self._tied(self.home.result(output)) if self.in_place else self.give(output)
        if output is not out:
            self.home.write(out, self.memory.read(output))
        tied = self._tied(out_array)
        return out_array if tied is out_array else out_array.copy_(tied)

    def _tied(self, result: Any) -> Any:
        return result if self.routed_by is None else derived_from(result, self.routed_by)


def memory_of(home: Place, backend: Backend) -> Place:
    """Where a backend gets its copies of arrays that live at `home`."""
    if home.device == backend.device:
        return home
    if backend.device is None:
        return HOST
    from numoe.arrays.driver import DriverGpu  # It needs a CUDA extra.

    return DriverGpu(backend.device)


def check_out(out: Any, shape: tuple[int, ...], dtype: np.dtype, home: Place) -> Tensor:
    place, tensor = check_array("out", out, {dtype: None}, shape, home)
    if isinstance(out, np.ndarray) and not (out.flags.writeable and tensor.owner is out):
        raise ValueError("out is read-only, misaligned or in another byte order; it must be a plain writable array")
    if hasattr(out, "is_neg") and out.is_neg():
        raise ValueError("out is a lazily negated view; it must be a plain tensor")
    if getattr(out, "requires_grad", False):
        raise ValueError("out requires a gradient that this call cannot carry; it must be a tensor that does not")
    if _overlaps_itself(shape, tensor.strides, dtype.itemsize):
        raise ValueError(f"out has strides {list(tensor.strides)}; its elements must not overlap")
    place.note_write(out)
    return tensor


@lru_cache(maxsize=4096)
def _overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    axes = sorted((abs(stride), size) for stride, size in zip(strides, shape, strict=True) if size > 1)
    covered = itemsize
    for stride, size in axes if all(shape) else ():
        if stride < covered:
            return True
        covered = stride * size
    return False
