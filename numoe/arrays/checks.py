"""The checks that every public call makes before a backend sees its arguments."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from emulate.routing import MAX_EXPERTS, MAX_TOP_K
from numoe.arrays import locate
from numoe.arrays.place import Located, Place
from numoe.arrays.stored import StoredArray, store
from numoe.arrays.tensor import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, INT64

MAX_SLOTS = 2**31 - 1
SIZE_MULTIPLE = 32

# Sets of dtypes, as dicts because those keep their order for messages.
Dtypes = dict[np.dtype, None]
FLOATS: Dtypes = dict.fromkeys([BFLOAT16, FLOAT16, FLOAT32])
INTEGERS: Dtypes = dict.fromkeys([INT32, INT64])
ANY_FLOATS: Dtypes = dict.fromkeys([*FLOATS, FLOAT64])

Shape = tuple[int | str, ...]  # A string names an axis of any length.


def check_array(name: str, array: Any, dtypes: Dtypes, shape: Shape | None, beside: Place | None = None) -> Located:
    """Locates an array and checks it. `beside` is where the call's first array lives."""
    located = place, tensor = locate(name, array)
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must be {_either(dtypes)}")
    if shape is not None and not _fits(tensor.shape, shape):
        check_shape(name, tensor.shape, shape)
    if beside is not None and place is not beside:
        _check_beside(name, place, beside)
    return located


def check_floats(name: str, array: Any, shape: Shape | None, beside: Place | None = None) -> Located:
    """`check_array` for values that are computed with in float32, so that float64 can be rounded at once."""
    located = place, tensor = check_array(name, array, ANY_FLOATS, shape, beside)
    return (place, place.convert(tensor, FLOAT32)) if tensor.dtype.itemsize == FLOAT64.itemsize else located


def check_float32(name: str, array: Any, shape: Shape | None, beside: Place | None = None) -> Located:
    """`check_array` for scales and biases, which backends take only as float32."""
    located = place, tensor = check_array(name, array, ANY_FLOATS, shape, beside)
    return located if tensor.dtype == FLOAT32 else (place, place.convert(tensor, FLOAT32))


def check_stored(name: str, array: Any, shape: Shape | None, beside: Place | None = None) -> StoredArray:
    """`check_floats` for an array that later calls read again."""
    _, tensor = check_array(name, array, ANY_FLOATS, shape, beside)
    stored = store(name, array)
    return stored.read_as(FLOAT32) if tensor.dtype == FLOAT64 else stored


def check_bias(name: str, bias: Any, shape: Shape, beside: Place) -> StoredArray | None:
    """An optional array that later calls read as float32."""
    return None if bias is None else check_stored(name, bias, shape, beside).read_as(FLOAT32)


def check_float_dtype(name: str, dtype: Any) -> np.dtype:
    """A NumPy or torch dtype, or its name."""
    try:
        found = np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
    except TypeError:
        found = None
    if found is None or found not in FLOATS:
        raise TypeError(f"{name} is {dtype!r}; it must be {_either(FLOATS)}")
    return found


def check_shape(name: str, actual: tuple[int, ...], needed: Shape) -> None:
    if not _fits(actual, needed):
        raise ValueError(f"{name} has shape {show(actual)}; it must be {show(needed)}")


@lru_cache(maxsize=4096)
def _fits(actual: tuple[int, ...], needed: Shape) -> bool:
    return len(actual) == len(needed) and all(a == b or type(b) is not int for a, b in zip(actual, needed, strict=True))


def _check_beside(name: str, place: Place, first: Place) -> None:
    if place.device != first.device:
        raise ValueError(f"{name} is on {place}; it must be on {first}, with the call's first array")
    if place.device is not None and type(place) is not type(first):
        raise TypeError(f"{name} is a {place.library} array; it must be a {first.library} one, like the call's first")


def check_slots(name: str, shape: tuple[int, ...]) -> None:
    """The limits on an array of shape [T, k]."""
    tokens, top_k = shape
    if not 1 <= top_k <= MAX_TOP_K:
        raise ValueError(f"{name} has {top_k} slots per token; it must have 1 to {MAX_TOP_K}")
    if tokens * top_k > MAX_SLOTS:
        raise ValueError(f"{name} has {tokens} tokens of {top_k} slots; a call takes fewer than 2^31 slots")


def check_expert_count(name: str, count: int) -> None:
    if not 1 <= count <= MAX_EXPERTS:
        raise ValueError(f"{name} has {count} experts; it must have 1 to {MAX_EXPERTS}")


def check_width(name: str, axis: str, size: int) -> None:
    if size <= 0 or size % SIZE_MULTIPLE:
        raise ValueError(f"{name} has {axis} = {size}; it must be a positive multiple of {SIZE_MULTIPLE}")


def check_instance(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a numoe.{kind.__name__}")


def show(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _either(choices: Dtypes) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
