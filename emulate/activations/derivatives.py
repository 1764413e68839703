"""An activation's partial derivatives, as formulas that follow from its own step by step."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from emulate.activations import ResolvedActivation, Untraced
from emulate.activations.elementary import EXP_LIMIT
from emulate.activations.formulas import Formula, Sheet, Value

_Slope = Value | int  # The integers 0 and 1 are known to be exactly that, and cost no operation.


class Derivatives(NamedTuple):
    value: Formula
    by_gate: Formula
    by_up: Formula


class _Dual(NamedTuple):
    value: Value
    slope: _Slope


@cache
def derivatives_of(activation: ResolvedActivation) -> Derivatives:
    if isinstance(activation, Untraced):
        raise ValueError(f"no gradient can be computed: {activation.refusal}, and which has no formula to derive")
    formula = activation if isinstance(activation, Formula) else _silu()
    return Derivatives(formula, _derivative(formula, (1, 0)), _derivative(formula, (0, 1)))


def _silu() -> Formula:
    """It has the bits of `elementary.silu`."""
    sheet = Sheet()
    gate, up = sheet.inputs
    gate = sheet.apply("maximum", gate, -EXP_LIMIT)
    return sheet.formula((gate * sheet.apply("sigmoid", gate)) * up, "silu")


def _derivative(formula: Formula, slopes: tuple[int, int]) -> Formula:
    sheet = Sheet()

    def apply(name: str, *operands: _Dual) -> _Dual:
        result = sheet.apply(name, *(operand.value for operand in operands))
        is_constant = all(_is(0, operand.slope) for operand in operands)
        return _Dual(result, 0 if is_constant else _RULES[name](result, *operands))

    operations: dict[str, Any] = {name: partial(apply, name) for name, *_ in formula.steps}
    operations["constant"] = lambda number: _Dual(sheet.value_of(number), 0)
    return sheet.formula(formula.evaluate(operations, *map(_Dual, sheet.inputs, slopes)).slope, formula.name)


def _is(number: int, slope: _Slope) -> bool:
    return isinstance(slope, int) and slope == number


def _times(factor: Value, slope: _Slope) -> _Slope:
    return 0 if _is(0, slope) else factor if _is(1, slope) else factor * slope


def _plus(first: _Slope, second: _Slope) -> _Slope:
    return second if _is(0, first) else first if _is(0, second) else first + second


def _either(condition: Value, first: _Slope, second: _Slope) -> _Slope:
    return 0 if _is(0, first) and _is(0, second) else condition.sheet.apply("select", condition, first, second)


def _flat(*_: Any) -> _Slope:
    return 0


# From a step's result and its operands to the result's slope. A tie goes to the first operand, as in torch's clamp.
_RULES: dict[str, Callable[..., _Slope]] = {
    "add": lambda _, x, y: _plus(x.slope, y.slope),
    "subtract": lambda _, x, y: _plus(x.slope, -y.slope),
    "multiply": lambda _, x, y: _plus(_times(y.value, x.slope), _times(x.value, y.slope)),
    "divide": lambda result, x, y: _plus(x.slope, -_times(result, y.slope)) / y.value,
    "sqrt": lambda result, x: x.slope / (2 * result),
    "negative": lambda _, x: -x.slope,
    "absolute": lambda _, x: _times((x.value > 0) - (x.value < 0), x.slope),
    "maximum": lambda _, x, y: _either(x.value >= y.value, x.slope, y.slope),
    "minimum": lambda _, x, y: _either(x.value <= y.value, x.slope, y.slope),
    "select": lambda _, condition, x, y: _either(condition.value, x.slope, y.slope),
    "less": _flat,
    "less_equal": _flat,
    "equal": _flat,
    "exp": lambda result, x: _times(result, x.slope),
    "sigmoid": lambda result, x: _times(result * (1 - result), x.slope),
    "tanh": lambda result, x: _times(1 - result * result, x.slope),
    "erf": lambda _, x: _times(2 / math.sqrt(math.pi) * x.value.sheet.apply("exp", -(x.value * x.value)), x.slope),
}
