"""An activation as a list of float32 operations: the one definition that the emulator and the kernels both follow."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from emulate.activations.elementary import EXP_LIMIT

Step = tuple[Any, ...]  # An operation's name and the indices of the earlier steps that it takes, or ("constant", hex).
_INPUTS = (("gate",), ("up",))
_HIGHEST_POWER = 16
_SERIES_LIMIT = 0.5  # Below this tanh and erf come from their Taylor series, since the other forms cancel.
_TANH_SERIES = (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925, 21844 / 6081075)
_ERF_SERIES = tuple(2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6))
# Abramowitz and Stegun, 7.1.26.
_ERF_SLOPE, _ERF_TAIL = 0.3275911, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


class Inexact(Exception):
    """A function does something that a CPU and a GPU cannot be made to agree on. The message names it."""


@dataclass(frozen=True)
class Formula:
    """Steps that start from gate and up; the last is the result. Its repr says all that it computes."""

    steps: tuple[Step, ...]
    name: str = field(default="", compare=False, repr=False)

    def evaluate(self, operations: Mapping[str, Callable[..., Any]], gate: Any, up: Any) -> Any:
        """`operations` has a function for each operation's name, and "constant" takes a Python float."""
        values = [gate, up]
        for name, *operands in self.steps[len(_INPUTS) :]:
            arguments = map(float.fromhex, operands) if name == "constant" else (values[i] for i in operands)
            values.append(operations[name](*arguments))
        return values[-1]

    @cached_property
    def lowered(self) -> "Formula":
        """The same with exp, tanh and erf spelled out in the other operations."""
        sheet = Sheet()
        operations: dict[str, Any] = {name: partial(sheet.apply, name) for name, *_ in self.steps}
        operations |= {"constant": sheet.value_of, "exp": _exp, "tanh": _tanh, "erf": _erf}
        return sheet.formula(self.evaluate(operations, *sheet.inputs), self.name)


class Sheet:
    """Records the operations on its Values, each distinct one once."""

    def __init__(self) -> None:
        self._indices: dict[Step, int] = {}
        self.inputs = [self._record(step) for step in _INPUTS]
        self.decided: dict[int, bool] = {}  # What the conditions on the path being followed are taken to be.

    def _record(self, step: Step) -> "Value":
        return Value(self, self._indices.setdefault(step, len(self._indices)))

    def value_of(self, operand: Any) -> "Value":
        if isinstance(operand, Value):
            return operand
        if not isinstance(operand, Real | np.bool_):
            raise Inexact(f"a {type(operand).__name__} in place of a number")
        return self._record(("constant", float(operand).hex()))

    def apply(self, name: str, *operands: Any) -> "Value":
        return self._record((name, *(self.value_of(operand).index for operand in operands)))

    def formula(self, result: Any, name: str) -> Formula:
        """Of the steps that the result needs."""
        result = self.value_of(result)
        if result.index < len(_INPUTS):
            result = result * 1
        steps, needed = list(self._indices), {*range(len(_INPUTS)), result.index}
        for index in range(result.index, 0, -1):
            if index in needed and steps[index][0] != "constant":
                needed.update(steps[index][1:])
        moved = {old: new for new, old in enumerate(sorted(needed))}
        return Formula(tuple(tuple(moved.get(part, part) for part in steps[old]) for old in moved), name)


class Undecided(BaseException):
    """Python asked for the truth of a Value that the path being followed has not settled."""


def _operator(name: str, *, swapped: bool = False) -> Callable[..., "Value"]:
    return lambda *operands: operands[0].sheet.apply(name, *operands[:: -1 if swapped else 1])


def _refused(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any) -> NoReturn:
        raise Inexact(name)

    return refuse


class Value:
    """Stands for a float32. A comparison gives 1 or 0."""

    __array_ufunc__ = None  # NumPy's scalars then leave their operators to this class.

    def __init__(self, sheet: Sheet, index: int) -> None:
        self.sheet, self.index = sheet, index

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    __neg__, __abs__ = _operator("negative"), _operator("absolute")
    __and__ = __rand__ = _operator("minimum")  # Python has these two for conditions, and not for floats.
    __or__ = __ror__ = _operator("maximum")
    __floordiv__ = __rfloordiv__ = _refused("the operator //")
    __mod__ = __rmod__ = _refused("the operator %")
    __rpow__ = _refused("** with an exponent that is no constant")
    __int__ = __index__ = __round__ = _refused("a conversion to an integer")
    __float__ = _refused("a conversion to float64")

    def __eq__(self, other: Any) -> Any:
        return self.sheet.apply("equal", self, other)

    def __ne__(self, other: Any) -> Any:
        return 1 - (self == other)

    def __invert__(self) -> "Value":
        return self == 0

    def __pos__(self) -> "Value":
        return self

    def __pow__(self, exponent: Any) -> "Value":
        if isinstance(exponent, Value):
            raise Inexact("** with an exponent that is no constant")
        if exponent == 0.5:
            return self.sheet.apply("sqrt", self)
        if exponent not in range(-_HIGHEST_POWER, _HIGHEST_POWER + 1):
            raise Inexact(f"** {exponent}")
        power = reduce(Value.__mul__, [self] * int(abs(exponent)) or [self.sheet.value_of(1)])
        return 1 / power if exponent < 0 else power

    def __bool__(self) -> bool:
        if self.index not in self.sheet.decided:
            raise Undecided(self)
        return self.sheet.decided[self.index]


def _polynomial(x: Value, coefficients: tuple[float, ...]) -> Any:
    """The lowest power comes first."""
    first, *others = coefficients
    return x.sheet.apply("fma", _polynomial(x, tuple(others)), x, first) if others else first


def _exp(x: Value) -> Value:
    return x.sheet.apply("select", x > EXP_LIMIT, math.inf, x.sheet.apply("bounded_exp", x))


def _odd(x: Value, series: tuple[float, ...], beyond: Value) -> Value:
    """An odd function, from its series in x * x and its value at a larger |x|."""
    signed = x.sheet.apply("select", x < 0, -beyond, beyond)
    return x.sheet.apply("select", abs(x) < _SERIES_LIMIT, x * _polynomial(x * x, series), signed)


def _tanh(x: Value) -> Value:
    power = x.sheet.apply("bounded_exp", -2 * abs(x))
    return _odd(x, _TANH_SERIES, (1 - power) / (1 + power))


def _erf(x: Value) -> Value:
    t = 1 / (1 + _ERF_SLOPE * abs(x))
    return _odd(x, _ERF_SERIES, 1 - t * _polynomial(t, _ERF_TAIL) * x.sheet.apply("bounded_exp", -(x * x)))
