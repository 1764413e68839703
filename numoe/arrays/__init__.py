"""Users' arrays: which library and device each belongs to, and what it looks like as a `Tensor`."""

from collections.abc import Callable, Hashable
from importlib import import_module
from typing import Any

import numpy as np

from numoe.arrays.place import Located

# By the package and the name of an array's base class. No library is imported before one of its arrays arrives.
_LIBRARIES = {
    ("numpy", "ndarray"): "numoe.arrays.host",
    ("torch", "Tensor"): "numoe.arrays.torch_tensors",
    ("cupy", "ndarray"): "numoe.arrays.cupy_arrays",
    ("numba", "DeviceNDArrayBase"): "numoe.arrays.numba_arrays",
    ("numoe", "StoredArray"): "numoe.arrays.stored",
}
# For the kinds of array that have a `data_ptr`: all that `locate` and the checks read of one, but for its address.
SIGNATURES: dict[type, Callable[[Any], Hashable]] = {}
_locators: dict[type, Callable[[str, Any], Located]] = {}


def locate(name: str, array: Any) -> Located:
    """Where the argument `name` lives, and a view of it."""
    kind = type(array)
    if kind not in _locators:
        _locators[kind] = _find_locator(name, kind)
    return _locators[kind](name, array)


def to_numpy(array: Any, name: str = "array") -> np.ndarray:
    """A NumPy, torch, CuPy or Numba array's values on the host."""
    place, tensor = locate(name, array)
    return place.read(tensor)


def _find_locator(name: str, kind: type) -> Callable[[str, Any], Located]:
    for base in kind.__mro__:
        if module := _LIBRARIES.get((base.__module__.partition(".")[0], base.__name__)):
            return import_module(module).locate
    raise TypeError(f"{name} is a {kind.__name__}; it must be a NumPy, torch, CuPy or Numba array")
