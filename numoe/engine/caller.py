"""Warnings that point at the user's line, however deep in numoe they arise."""

import inspect
import traceback
import warnings
from itertools import takewhile


def warn_caller(message: str) -> None:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    inside = sum(1 for _ in takewhile(lambda module: module.startswith("numoe."), modules))
    warnings.warn(message, RuntimeWarning, stacklevel=inside + 1)
