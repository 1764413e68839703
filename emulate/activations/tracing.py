"""From a user's Python function to a Formula, by calling it on Values along each of its paths.

`math.exp` and its like take only real floats, so a copy of the function is called whose globals are stand-ins.
"""

import builtins
import math
from collections.abc import Callable
from functools import partial, reduce
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np

from emulate.activations.formulas import Formula, Inexact, Sheet, Undecided, Value

_MOST_BRANCHES = 200


def trace(function: Callable[..., Any], *, gated: bool = True) -> Formula:
    """Raises Inexact, naming the operation, if the function has no Formula."""
    formula = _trace(function, gated)
    if formula != _trace(function, gated):
        raise Inexact("a value that changes from call to call")
    return formula


def _trace(function: Callable[..., Any], gated: bool) -> Formula:
    sheet, branches = Sheet(), 0
    copy = _stand_in(function)

    def follow(decided: dict[int, bool]) -> Any:
        nonlocal branches
        sheet.decided = decided
        try:
            return copy(*sheet.inputs) if gated else copy(sheet.inputs[1])
        except Undecided as undecided:
            (condition,) = undecided.args
        if (branches := branches + 1) > _MOST_BRANCHES:
            raise Inexact(f"more than {_MOST_BRANCHES} branches, or a loop whose length depends on gate or up")
        return sheet.apply("select", condition, *(follow(decided | {condition.index: on}) for on in (True, False)))

    return sheet.formula(follow({}), name_of(function))


def name_of(function: Any) -> str:
    return getattr(function, "__name__", repr(function))


def _applying(name: str) -> Callable[..., Value]:
    return lambda sheet, *operands: sheet.apply(name, *operands)


def _folding(name: str) -> Callable[..., Value]:
    return lambda sheet, first, second, *more: reduce(partial(sheet.apply, name), (first, second, *more))


def _clip(sheet: Sheet, x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """With both of NumPy's names for each bound."""
    for name, bound in (("maximum", a_min), ("maximum", min), ("minimum", a_max), ("minimum", max)):
        x = x if bound is None else sheet.apply(name, x, bound)
    return x


_MEANINGS: dict[tuple[Any, ...], Callable[..., Any]] = {
    (math.exp, np.exp): _applying("exp"),
    (math.tanh, np.tanh): _applying("tanh"),
    (math.erf,): _applying("erf"),
    (math.sqrt, np.sqrt): _applying("sqrt"),
    (abs, math.fabs, np.abs, np.fabs): _applying("absolute"),
    (min, np.minimum): _folding("minimum"),
    (max, np.maximum): _folding("maximum"),
    (np.where,): _applying("select"),
    (np.clip,): _clip,
    (pow, math.pow, np.power): lambda sheet, x, exponent: x**exponent,
    (np.square,): lambda sheet, x: x * x,
    (math.isnan, np.isnan): lambda sheet, x: x != x,
    (float, np.float32, numba.float32): lambda sheet, x: x,
}
_MEANING_OF = {id(function): meaning for functions, meaning in _MEANINGS.items() for function in functions}


def _stand_in(thing: Any) -> Any:
    """What the traced function sees in place of a global."""
    if isinstance(thing, ModuleType):
        return _Module(thing)
    if not callable(thing) or (isinstance(thing, type) and id(thing) not in _MEANING_OF):
        return thing
    if isinstance(thing, partial):
        return partial(_stand_in(thing.func), *thing.args, **thing.keywords)
    function = getattr(thing, "py_func", thing)  # A function that Numba has wrapped.
    if isinstance(function, FunctionType):
        return lambda *arguments, **keywords: _with_stand_ins(function)(*arguments, **keywords)
    return partial(_call, function)


def _call(function: Any, *arguments: Any, **keywords: Any) -> Any:
    values = [argument for argument in (*arguments, *keywords.values()) if isinstance(argument, Value)]
    if not values:
        return function(*arguments, **keywords)
    if (keywords and function is not np.clip) or id(function) not in _MEANING_OF:
        raise Inexact(f"{name_of(function)}()")
    return _MEANING_OF[id(function)](values[0].sheet, *arguments, **keywords)


def _with_stand_ins(function: FunctionType) -> FunctionType:
    known = {name: getattr(builtins, name) for name in ("abs", "min", "max", "pow", "float")} | function.__globals__
    names = {name: _stand_in(known[name]) for name in _names_in(function.__code__) if name in known}
    cells = tuple(CellType(_stand_in(cell.cell_contents)) for cell in function.__closure__ or ())
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


class _Module:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return _stand_in(getattr(self._module, name))
