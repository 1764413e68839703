"""The activation in a kernel: SiLU, or a Formula's operations one for one, as `emulate.activations` applies them."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from emulate.activations import ResolvedActivation
from emulate.activations.formulas import Formula
from numoe.ops import elementary
from ptx.instructions import arithmetic
from ptx.language import Operation, device_function, f32, instruction, pred, select

_BY_NAME = ("add", "subtract", "multiply", "divide", "fma", "negative", "absolute", "minimum", "maximum")


def _comparison(relation: str) -> Operation:
    holds = instruction(f"setp.{relation}.f32 $0, $1, $2;", pred, f32, f32, pure=True)

    @device_function
    def compare(x: float, y: float) -> float:
        return select(holds(x, y), np.float32(1), np.float32(0))

    return compare


@device_function
def _select(condition: float, x: float, y: float) -> float:
    return select(condition != 0, x, y)


_OPERATIONS: dict[str, Operation] = {
    **{name: getattr(arithmetic, name) for name in _BY_NAME},
    "sqrt": instruction("sqrt.rn.f32 $0, $1;", f32, f32, pure=True),
    "less": _comparison("lt"),
    "less_equal": _comparison("le"),
    "equal": _comparison("eq"),
    "select": _select,
    "bounded_exp": elementary.exp,
    "sigmoid": elementary.sigmoid,
}


@cache
def activation_function(activation: ResolvedActivation, bf16_sigmoid: Operation | None = None) -> Operation:
    """`function(gate, up)` of two float32 values. The activation's repr identifies the code, for the compile cache.

    `bf16_sigmoid` is a faster way to the sigmoid of a bf16 number that is no NaN. It suits a formula that takes no
    other, and that a NaN also reaches by another way.
    """
    if not isinstance(activation, Formula):
        assert activation == "silu" and bf16_sigmoid is None
        return elementary.swiglu

    def emit(context: Any, builder: Any, values: Sequence[Any]) -> Any:
        def emitter(operation: Operation) -> Any:
            return lambda *operands: operation.resolve(*[f32] * len(operands))[1](context, builder, operands)

        def constant(value: float) -> Any:
            with np.errstate(over="ignore"):
                return context.get_constant(f32, float(np.float32(value)))

        operations = {name: emitter(operation) for name, operation in _OPERATIONS.items()}
        if bf16_sigmoid:
            operations["sigmoid"] = emitter(bf16_sigmoid)
        return activation.lowered.evaluate(operations | {"constant": constant}, *values)

    return Operation("activation", lambda gate, up: (f32, emit))
