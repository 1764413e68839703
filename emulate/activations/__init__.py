"""The function between the two GEMMs: one with a name, or a user's own."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numba
import numpy as np

from emulate.activations import elementary
from emulate.activations.formulas import Formula, Inexact
from emulate.activations.named import formula_named, ungated_formula_named, unknown_activation
from emulate.activations.tracing import name_of, trace


@dataclass(frozen=True)
class Untraced:
    """A function that has no Formula. Numba compiles it for the emulator, and kernels refuse it."""

    compiled: Callable[..., Any]  # Of two float32 arrays, or two float64 ones.
    refusal: str


ResolvedActivation = str | Formula | Untraced  # The only string is "silu".
Activation = ResolvedActivation | Callable[..., Any]

GPT_OSS = formula_named("gpt_oss")


def resolve_activation(activation: Activation) -> ResolvedActivation:
    """A function is traced or compiled now, with the values that its globals have now."""
    if isinstance(activation, Formula | Untraced):
        return activation
    if isinstance(activation, str):
        return activation if activation == "silu" else formula_named(activation)
    if not callable(activation):
        raise TypeError(unknown_activation(activation))
    try:
        return trace(activation)
    except Inexact as error:
        obstacle = str(error)
    except Exception as error:  # The user's code may raise anything; Numba then says whether it is at fault.
        obstacle = f"something that cannot be traced ({type(error).__name__}: {error})"
    refusal = f"the activation {name_of(activation)} uses {obstacle}, which a kernel cannot repeat bit for bit"
    return Untraced(_compile(activation), refusal)


def resolve_ungated(activation: Activation) -> Formula:
    """A function of one number, as a formula that ignores the gate. Each name stands for its function of the gate."""
    if isinstance(activation, str):
        return ungated_formula_named(activation)
    if not callable(activation):
        raise TypeError(unknown_activation(activation))
    try:
        return trace(activation, gated=False)
    except Exception as error:  # The user's code may raise anything.
        raise TypeError(
            f"the experts have no gate, so the activation {name_of(activation)} must be a function of one number "
            f"that can be traced ({type(error).__name__}: {error})"
        ) from error


def _maximum(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """NaN if either is, and +0 is above -0, as in PTX's max.NaN."""
    return np.where(x == y, np.where(np.signbit(x), y, x), np.maximum(x, y))


_FLOAT32: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "sqrt", "negative", "absolute")},
    "constant": lambda value: np.full(1, value, np.float32),
    "maximum": _maximum,
    "minimum": lambda x, y: -_maximum(-x, -y),
    "less": lambda x, y: (x < y).astype(np.float32),
    "less_equal": lambda x, y: (x <= y).astype(np.float32),
    "equal": lambda x, y: (x == y).astype(np.float32),
    "select": lambda condition, x, y: np.where(condition != 0, x, y),
    "fma": elementary.fma,
    "bounded_exp": elementary.exp,
    "sigmoid": elementary.sigmoid,
}


@np.errstate(all="ignore")
def apply_activation(activation: ResolvedActivation, gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    """In float32, on arrays of that type."""
    if isinstance(activation, Formula):
        return np.broadcast_to(activation.lowered.evaluate(_FLOAT32, gate, up), gate.shape)
    if isinstance(activation, Untraced):
        return activation.compiled(gate, up)
    return elementary.silu(gate, up)


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """Never cached, and for both dtypes at once: Numba freezes the globals that the function reads."""
    call = partial(function)
    try:
        plain = getattr(call.func, "py_func", call.func)
        inner = numba.njit(error_model="numpy")(plain)
        # A ufunc has only its operands, so defaults and what a partial has bound become constants.
        bound = inspect.signature(plain).bind(*call.args, "gate", "up", **call.keywords)
        bound.apply_defaults()
        before, after = call.args, tuple(bound.arguments.values())[len(call.args) + 2 :]
        ufunc = numba.vectorize(["f4(f4, f4)", "f8(f8, f8)"])
        return ufunc(lambda gate, up: inner(*(before + (gate, up) + after)))  # noqa: RUF005 (Numba takes one star.)
    except Exception as error:  # Numba's errors have no common base.
        lines = [line.strip() for line in str(error).splitlines()]
        cause = next((line for line in lines if line and not line.startswith("Failed in")), type(error).__name__)
        raise TypeError(
            f"activation {name_of(function)} must be a function of (gate, up) that Numba can compile: {cause}"
        ) from error
