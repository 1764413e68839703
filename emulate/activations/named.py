"""The activations that models have, by names such as "gelu" and "silu(limit=10)". A name can be saved."""

import math
import re
from collections.abc import Callable
from functools import cache, partial
from inspect import signature

from emulate.activations.elementary import EXP_LIMIT
from emulate.activations.formulas import Formula, Sheet, Value
from emulate.checks import one_of

_CALL = re.compile(r"(\w+)(?:\((.*)\))?")
_GPT_OSS_ALPHA, _GPT_OSS_LIMIT = 1.702, 7
_GELU_FLOOR = -10  # Here the sigmoid of GELU's tanh form stops falling.
_LARGEST_PARAMETER = 1e30  # It and its reciprocal are normal in float32.


def _at_least(x: Value, lowest: float) -> Value:
    return x.sheet.apply("maximum", x, lowest)


def _at_most(x: Value, highest: float | None) -> Value:
    return x if highest is None else x.sheet.apply("minimum", x, highest)


def _within(x: Value, limit: float | None) -> Value:
    return x if limit is None else _at_most(_at_least(x, -limit), limit)


def _silu(gate: Value) -> Value:
    gate = _at_least(gate, -EXP_LIMIT)  # Below this the sigmoid stops falling, so the product would grow again.
    return gate * gate.sheet.apply("sigmoid", gate)


def _gelu(gate: Value) -> Value:
    gate = _at_least(gate, _GELU_FLOOR)
    return (0.5 * gate) * (1 + gate.sheet.apply("erf", gate * math.sqrt(0.5)))


def _gelu_tanh(gate: Value) -> Value:
    """(1 + tanh(x)) / 2 is sigmoid(2 x), which does not cancel."""
    gate = _at_least(gate, _GELU_FLOOR)
    return gate * gate.sheet.apply("sigmoid", math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3))


def _gated(
    function: Callable[[Value], Value],
    gate: Value,
    up: Value,
    *,
    limit: float | None = None,
    limit_after: float | None = None,
) -> Value:
    """Both limits clamp up. One clamps the gate before the function, and the other after it."""
    return _at_most(function(_at_most(gate, limit)), limit_after) * _within(_within(up, limit), limit_after)


def _gpt_oss(gate: Value, up: Value, *, alpha: float = _GPT_OSS_ALPHA, limit: float = _GPT_OSS_LIMIT) -> Value:
    lowest = -(EXP_LIMIT // alpha or EXP_LIMIT / alpha)  # For the same reason as SiLU's.
    gate, up = _at_most(_at_least(gate, lowest), limit), _within(up, limit)
    return (gate * gate.sheet.apply("sigmoid", alpha * gate)) * (up + 1)


def _softcapped(gate: Value, up: Value, *, gate_cap: float = 4, up_cap: float = 25) -> Value:
    """Inkling's SwiGLU, whose sigmoid takes the gate as it is."""
    capped_gate, capped_up = (x.sheet.apply("tanh", x / cap) * cap for x, cap in ((gate, gate_cap), (up, up_cap)))
    return (capped_gate * gate.sheet.apply("sigmoid", gate)) * capped_up


_OF_ONE_NUMBER: dict[str, Callable[[Value], Value]] = {
    "silu": _silu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "relu": lambda x: _at_least(x, 0),
    "relu2": lambda x: _at_least(x, 0) ** 2,
}
# The keyword-only parameters of each are those that its name may give.
_KINDS: dict[str, Callable[..., Value]] = {
    **{name: partial(_gated, function) for name, function in _OF_ONE_NUMBER.items()},
    "gpt_oss": _gpt_oss,
    "softcapped": _softcapped,
}


def activation_name(kind: str, **parameters: float | None) -> str:
    """Parameters that are None are left out. torch.compile can trace this."""
    if kind == "gpt_oss" and (parameters.get("alpha"), parameters.get("limit")) == (_GPT_OSS_ALPHA, _GPT_OSS_LIMIT):
        return kind
    given = [f"{key}={float(value)}" for key, value in parameters.items() if value is not None]
    return f"{kind}({', '.join(given)})" if given else kind


def unknown_activation(activation: object) -> str:
    return f"activation is {activation!r}; it must be {', '.join(map(repr, _KINDS))} or a function of (gate, up)"


@cache
def formula_named(name: str) -> Formula:
    match = _CALL.fullmatch(name)
    if match is None or match[1] not in _KINDS:
        raise ValueError(unknown_activation(name))
    function, sheet = _KINDS[match[1]], Sheet()
    known = [
        key for key, parameter in signature(function).parameters.items() if parameter.kind is parameter.KEYWORD_ONLY
    ]
    parameters: dict[str, float] = {}
    for item in () if match[2] is None else match[2].split(","):
        key, _, text = (part.strip() for part in item.partition("="))
        if key not in known or key in parameters:
            raise ValueError(f"activation is {name!r}; {match[1]} takes {' and '.join(known)}, each at most once")
        parameters[key] = _positive(name, key, text)
    return sheet.formula(function(*sheet.inputs, **parameters), name)


@cache
def ungated_formula_named(name: str) -> Formula:
    one_of("for experts with no gate, activation", name, _OF_ONE_NUMBER, otherwise="a function of one number")
    sheet = Sheet()
    return sheet.formula(_OF_ONE_NUMBER[name](sheet.inputs[1]), name)


def _positive(name: str, key: str, text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 1 / _LARGEST_PARAMETER <= value <= _LARGEST_PARAMETER:
        raise ValueError(f"activation is {name!r}; its {key} must be a number from 1e-30 to 1e30")
    return value
