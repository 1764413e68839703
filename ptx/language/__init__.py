"""What kernels are written with: inline PTX, device functions, and tuples of registers.

All of numoe's use of llvmlite and of Numba's extension interface is in this file.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from llvmlite import ir
from numba.cuda import types
from numba.cuda.compiler import compile_cuda
from numba.cuda.core.imputils import lower_builtin
from numba.cuda.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, signature

pred, b16, b32, b64, f32 = types.boolean, types.uint16, types.int32, types.int64, types.float32
_CONSTRAINTS = {pred: "r", b16: "h", b32: "r", b64: "l", f32: "f"}
_SHARED_SPACE = 3
_WORD = ir.IntType(32)

Emit = Callable[[Any, ir.IRBuilder, Sequence[ir.Value]], ir.Value]
Resolve = Callable[..., tuple[Any, Emit]]


class Operation:
    """Something that a kernel can call. `resolve` takes argument types to a result type and a code generator."""

    def __init__(self, name: str, resolve: Resolve) -> None:
        self.__name__ = name
        self.resolve = cache(resolve)
        self._numba_type_ = types.Function(self.template())
        lower_builtin(self, types.VarArg(types.Any))(
            lambda context, builder, call, values: self.resolve(*call.args)[1](context, builder, values)
        )

    def template(self, *bound: Any) -> type:
        def generic(_: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            if keywords:
                raise TypeError(f"{self.__name__} takes no keyword arguments in a kernel")
            arguments = tuple(map(types.unliteral, arguments))
            return signature(self.resolve(*bound, *arguments)[0], *arguments, recvr=bound[0] if bound else None)

        return type(self.__name__, (AbstractTemplate,), {"key": self, "generic": generic})

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError(f"{self.__name__} can only be called in a kernel")


def registers(element: Any, count: int) -> Any:
    """The type of `count` registers that one operand names together."""
    return types.UniTuple(element, count)


def instruction(text: str, result: Any = None, *operands: Any, pure: bool = False, in_place: bool = False) -> Operation:
    """Inline PTX. `$0` is the result if there is one; the operands follow, and arguments are converted to their types.

    A `pure` instruction may be moved, merged or dropped. With `in_place` the first argument is the result's old value.
    """
    outputs = [] if result is None else _leaf_types(result)
    constraints = [f"={_CONSTRAINTS[leaf]}" for leaf in outputs]
    constraints += [_CONSTRAINTS[leaf] for operand in operands for leaf in _leaf_types(operand)]
    constraints += [str(index) for index in range(len(outputs) * in_place)] + ["~{memory}"] * (not pure)
    expanded = _number_operands(text, result, operands)
    expected = ([result] if in_place else []) + list(operands)

    def resolve(*given: Any) -> tuple[Any, Emit]:
        if len(given) != len(expected):
            raise TypeError(f"`{text}` takes {len(expected)} arguments, not {len(given)}")
        for source, target in zip(given, expected, strict=True):
            if len(_leaf_types(source)) != len(_leaf_types(target)):
                raise TypeError(f"`{text}` takes {target}, not {source}")

        def emit(context: Any, builder: ir.IRBuilder, values: Sequence[ir.Value]) -> ir.Value:
            converted = [
                _leaves(builder, context.cast(builder, value, source, target), target)
                for value, source, target in zip(values, given, expected, strict=True)
            ]
            inputs = [leaf for group in converted[in_place:] + converted[:in_place] for leaf in group]
            inputs = [builder.zext(leaf, _WORD) if leaf.type == ir.IntType(1) else leaf for leaf in inputs]
            returned = [_WORD if leaf == pred else context.get_value_type(leaf) for leaf in outputs] or [ir.VoidType()]
            many = len(returned) > 1
            kind = ir.FunctionType(ir.LiteralStructType(returned) if many else returned[0], [v.type for v in inputs])
            assembly = ir.InlineAsm(kind, expanded, ",".join(constraints), side_effect=not pure)
            call = builder.call(assembly, inputs, attrs=("readnone" if pure else "convergent", "nounwind"))
            if isinstance(result, types.BaseTuple):
                leaves = [builder.extract_value(call, index) for index in range(len(outputs))] if many else [call]
                return context.make_tuple(builder, result, leaves)
            if result == pred:
                return builder.icmp_signed("!=", call, _WORD(0))
            return context.get_dummy_value() if result is None else call

        return types.none if result is None else result, emit

    return Operation("instruction", resolve)


def _number_operands(text: str, result: Any, operands: tuple[Any, ...]) -> str:
    """Gives each register its own `$n`. NVVM passes no predicates, so those cross as integers."""
    names, before, after, first = [], "", "", 0
    for position, operand in enumerate(operands if result is None else (result, *operands)):
        count = len(_leaf_types(operand))
        listed = ", ".join(f"${first + index}" for index in range(count))
        first += count
        if operand != pred:
            names.append(f"{{{listed}}}" if _is_plain_tuple(operand) else listed)
            continue
        names.append(f"flag{position}")
        before += f".reg .pred {names[-1]};\n"
        if position == 0 and result is not None:
            after = f"\nselp.b32 {listed}, 1, 0, {names[-1]};"
        else:
            before += f"setp.ne.b32 {names[-1]}, {listed}, 0;\n"
    text = re.sub(r"\$(\d+)", lambda match: names[int(match[1])], text)
    return f"{{\n{before}{text}{after}\n}}" if before else text


def device_function(function: Callable[..., Any]) -> Operation:
    """Compiles a Python function into its callers. Unlike `cuda.jit`'s device functions, it needs no GPU for that."""

    def resolve(*given: Any) -> tuple[Any, Emit]:
        compiled = compile_cuda(function, None, given, lineinfo=True, forceinline=True, cc=(8, 0))
        _forget_variables(compiled.library.modules[0])

        def emit(context: Any, builder: ir.IRBuilder, values: Sequence[ir.Value]) -> ir.Value:
            context.add_linking_libs([compiled.library])
            return context.call_internal(builder, compiled.fndesc, compiled.signature, values)

        return compiled.signature.return_type, emit

    return Operation(function.__name__, resolve)


def _forget_variables(module: ir.Module) -> None:
    """Numba records variables along with lines. In a large kernel, NVVM can fail on those records with "Symbol name
    with unsupported characters".
    """
    records = [function for function in module.functions if function.name.startswith("llvm.dbg.")]
    for block in (block for function in module.functions for block in function.blocks):
        block.instructions = [item for item in block.instructions if getattr(item, "callee", None) not in records]


@device_function
def nothing() -> None:
    pass  # Stands in for a step that a kernel does without.


@infer_getattr
class _Methods(AttributeTemplate):
    """Lets kernels call the device functions of a NamedTuple class as methods."""

    key = types.BaseNamedTuple

    def generic_resolve(self, record: Any, name: str) -> Any:
        method = getattr(record.instance_class, name, None)
        return types.BoundFunction(method.template(record), record) if isinstance(method, Operation) else None


def _is_plain_tuple(kind: Any) -> bool:
    return isinstance(kind, types.BaseAnonymousTuple)


def _leaf_types(kind: Any) -> list[Any]:
    return [leaf for item in kind for leaf in _leaf_types(item)] if _is_plain_tuple(kind) else [kind]


def _leaves(builder: ir.IRBuilder, value: ir.Value, kind: Any) -> list[ir.Value]:
    if not _is_plain_tuple(kind):
        return [value]
    return [leaf for i, item in enumerate(kind) for leaf in _leaves(builder, builder.extract_value(value, i), item)]


def _common_length(given: Sequence[Any]) -> int:
    lengths = sorted({len(kind) for kind in given if _is_plain_tuple(kind)})
    if len(lengths) != 1:
        raise TypeError(f"each and fold need tuples of one length; the lengths are {lengths}")
    return lengths[0]


def _each(function: Any, *given: Any) -> tuple[Any, Emit]:
    length = _common_length(given)
    item, emit_item = function.typing_key.resolve(*(kind[0] if _is_plain_tuple(kind) else kind for kind in given))
    result = types.UniTuple(item, length)

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[ir.Value]) -> ir.Value:
        pairs = list(zip(values[1:], given, strict=True))
        items = [
            emit_item(context, builder, [builder.extract_value(v, i) if _is_plain_tuple(t) else v for v, t in pairs])
            for i in range(length)
        ]
        return context.make_tuple(builder, result, items)

    return result, emit


def _fold(function: Any, start: Any, *given: Any) -> tuple[Any, Emit]:
    length = _common_length(given)
    item, emit_item = function.typing_key.resolve(start, *(t[0] if _is_plain_tuple(t) else t for t in given))

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[ir.Value]) -> ir.Value:
        total, pairs = values[1], list(zip(values[2:], given, strict=True))
        for i in range(length):
            items = [builder.extract_value(v, i) if _is_plain_tuple(t) else v for v, t in pairs]
            total = context.cast(builder, emit_item(context, builder, [total, *items]), item, start)
        return total

    return start, emit


class Whole(NamedTuple):
    """A tuple that `each` and `fold` pass on whole."""

    items: Any


each = Operation("each", _each)
"""`each(f, a, b)` is `(f(a[0], b[0]), f(a[1], b[1]), ...)`, unrolled. What is no plain tuple is repeated."""

fold = Operation("fold", _fold)
"""`fold(f, start, a)` is `f(... f(f(start, a[0]), a[1]) ...)`, unrolled. Further arguments go as in `each`."""


def arrangement(pattern: Any) -> Operation:
    """Regroups registers at no cost: `pattern` is nested lists of indices into the flattened arguments."""

    def resolve(*given: Any) -> tuple[Any, Emit]:
        leaf_types = [leaf for kind in given for leaf in _leaf_types(kind)]

        def kind_of(part: Any) -> Any:
            return leaf_types[part] if isinstance(part, int) else types.UniTuple(kind_of(part[0]), len(part))

        def emit(context: Any, builder: ir.IRBuilder, values: Sequence[ir.Value]) -> ir.Value:
            leaves = [leaf for value, kind in zip(values, given, strict=True) for leaf in _leaves(builder, value, kind)]

            def build(part: Any) -> ir.Value:
                if isinstance(part, int):
                    return leaves[part]
                return context.make_tuple(builder, kind_of(part), [build(item) for item in part])

            return build(pattern)

        return kind_of(pattern), emit

    return Operation("arrangement", resolve)


def _select(condition: Any, chosen: Any, otherwise: Any) -> tuple[Any, Emit]:
    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[ir.Value]) -> ir.Value:
        flag = context.cast(builder, values[0], condition, pred)
        return builder.select(flag, values[1], context.cast(builder, values[2], otherwise, chosen))

    return chosen, emit


select = Operation("select", _select)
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
    return builder.ptrtoint(variable, _WORD)


shared_memory = Operation("shared_memory", lambda: (b32, _shared_memory))
"""The shared-space address of the block's dynamic shared memory."""
