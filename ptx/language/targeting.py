"""Operations that only some targets have, in device functions that all targets share."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils

from ptx.language.operations import WORD, Emit, Operation
from ptx.targets import TARGETS, Target


def only_where(has_it: Callable[[Target], bool], operation: Operation, otherwise: Operation | None = None) -> Operation:
    """An operation that gives way to another on any target whose record lacks it. One without a result needs none."""
    capabilities = [target.capability for target in TARGETS.values() if has_it(target)]

    def resolve(*given: Any) -> tuple[Any, Emit]:
        result, emit_operation = operation.resolve(*given)

        def emit(context: Any, builder: ir.IRBuilder, values: Sequence[ir.Value]) -> ir.Value:
            arch = _cuda_arch(builder)
            matches = [builder.icmp_signed("==", arch, WORD(100 * major + 10 * minor)) for major, minor in capabilities]
            if otherwise is None:
                with builder.if_then(reduce(builder.or_, matches)):
                    emit_operation(context, builder, values)
                return context.get_dummy_value()
            other_result, emit_other = otherwise.resolve(*given)
            value = cgutils.alloca_once(builder, context.get_value_type(result))
            with builder.if_else(reduce(builder.or_, matches)) as (has, lacks):
                with has:
                    builder.store(emit_operation(context, builder, values), value)
                with lacks:
                    builder.store(
                        context.cast(builder, emit_other(context, builder, values), other_result, result), value
                    )
            return builder.load(value)

        return result, emit

    return Operation(operation.__name__, resolve)


def _cuda_arch(builder: ir.IRBuilder) -> ir.Value:
    """CUDA's `__CUDA_ARCH__`. NVVM makes it a constant once the kernel's target is known."""
    name = "__CUDA_ARCH"
    text = builder.module.globals.get(name) or cgutils.global_constant(
        builder.module, name, cgutils.make_bytearray(name.encode() + b"\0")
    )
    pointer = text.gep([WORD(0), WORD(0)])
    reflect = cgutils.get_or_insert_function(builder.module, ir.FunctionType(WORD, [pointer.type]), "__nvvm_reflect")
    return builder.call(reflect, [pointer])
