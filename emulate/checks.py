"""Checks on the fields of the classes that users fill in."""

from collections.abc import Collection
from numbers import Integral
from typing import Any

import numpy as np


def integer(name: str, value: Any, lowest: int, highest: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} is {value!r}; it must be an integer")
    if int(value) < lowest or (highest is not None and int(value) > highest):
        allowed = f"at least {lowest}" if highest is None else f"from {lowest} to {highest}"
        raise ValueError(f"{name} is {value}; it must be {allowed}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    """Truthiness will not do: the string "False" is true."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {value!r}; it must be True or False")
    return bool(value)


def one_of(name: str, value: Any, choices: Collection[str], *, otherwise: str = "") -> None:
    """`otherwise` is for the message: what the argument takes besides a name."""
    if not isinstance(value, str) or value not in choices:
        allowed = ", ".join(map(repr, choices)) + (otherwise and f", or {otherwise}")
        raise ValueError(f"{name} is {value!r}; it must be one of {allowed}")
