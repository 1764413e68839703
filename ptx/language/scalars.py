"""Single values: choosing between two, narrowing, and the address of shared memory."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from ptx.language.operations import WORD, Emit, Operation, b32, b64, f32, pred

_SHARED_SPACE = 3


def _select(condition: Any, chosen: Any, otherwise: Any) -> tuple[Any, Emit]:
    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[ir.Value]) -> ir.Value:
        flag = context.cast(builder, values[0], condition, pred)
        return builder.select(flag, values[1], context.cast(builder, values[2], otherwise, chosen))

    return chosen, emit


select: Operation = Operation("select", _select)
"""`select(condition, a, b)` is `a if condition else b` without a branch, in the type of `a`."""


def _reinterpretation(name: str, source: Any, target: Any) -> Operation:
    def resolve(given: Any) -> tuple[Any, Emit]:
        return target, lambda context, builder, values: builder.bitcast(
            context.cast(builder, values[0], given, source), context.get_value_type(target)
        )

    return Operation(name, resolve)


# Numba widens integer arithmetic to 64 bits and literals to float64. These narrow them again, and compile quickly.
int32 = _reinterpretation("int32", b32, b32)
int64 = _reinterpretation("int64", b64, b64)
float32 = _reinterpretation("float32", f32, f32)
bits_of = _reinterpretation("bits_of", f32, b32)
from_bits = _reinterpretation("from_bits", b32, f32)


def _shared_memory(context: Any, builder: ir.IRBuilder, values: Sequence[ir.Value]) -> ir.Value:
    variable = builder.module.globals.get("shared_memory")
    if variable is None:
        variable = ir.GlobalVariable(builder.module, ir.ArrayType(ir.IntType(8), 0), "shared_memory", _SHARED_SPACE)
        variable.linkage, variable.align = "external", 1024  # The 128-byte swizzle repeats every 1024 bytes.
    return builder.ptrtoint(variable, WORD)


shared_memory: Operation = Operation("shared_memory", lambda: (b32, _shared_memory))
"""The shared-space address of the block's dynamic shared memory."""
