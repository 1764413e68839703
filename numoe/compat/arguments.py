"""Checks that name an argument as its own project does. They hold under torch.compile."""

from typing import Any

import torch

from numoe.arrays.checks import Shape, show

Dtypes = tuple[torch.dtype, ...]
CODES = (torch.float8_e4m3fn,)
VALUES = (torch.bfloat16, torch.float16, torch.float32)
FLOATS = (*VALUES, torch.float64)
WEIGHT_SCALES = (*FLOATS, torch.float8_e8m0fnu)
IDS = (torch.int32, torch.int64)


def refuse(name: str, value: Any, *allowed: Any) -> None:
    """Raises unless an option has one of the values that numoe supports."""
    if isinstance(value, torch.Tensor):
        raise ValueError(f"{name} was given, and numoe lacks that option; it must be {allowed[0]!r}")
    if value not in allowed:
        raise ValueError(f"{name} is {value!r}, which numoe lacks; it must be {' or '.join(map(repr, allowed))}")


def check_tensors(**tensors: tuple[Any, Shape, Dtypes]) -> None:
    """Each keyword is a tensor, its shape and the dtypes that it may have. Axes of one name must be equally long."""
    lengths: dict[str, int] = {}
    for name, (tensor, shape, dtypes) in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a torch tensor")
        needed = [lengths.get(axis, axis) if isinstance(axis, str) else axis for axis in shape]
        pairs = list(zip(needed, tensor.shape, strict=False))
        if tensor.ndim != len(shape) or any(not isinstance(axis, str) and axis != size for axis, size in pairs):
            raise ValueError(f"{name} has shape {show(tensor.shape)}; it must be {show(needed)}")
        if tensor.dtype not in dtypes:
            raise TypeError(f"{name} has dtype {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}")
        lengths.update({axis: size for axis, size in pairs if isinstance(axis, str)})
