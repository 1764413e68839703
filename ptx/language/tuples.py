"""Tuples of registers, and unrolled loops over them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.cuda import types

from ptx.language.operations import Emit, Operation, is_plain_tuple, leaf_types, leaves_of

Floats = tuple[float, ...]
Words = tuple[int, ...]


def _common_length(given: Sequence[Any]) -> int:
    lengths = sorted({len(kind) for kind in given if is_plain_tuple(kind)})
    if len(lengths) != 1:
        raise TypeError(f"each and fold need tuples of one length; the lengths are {lengths}")
    return lengths[0]


def _each(function: Any, *given: Any) -> tuple[Any, Emit]:
    length = _common_length(given)
    item, emit_item = function.typing_key.resolve(*(kind[0] if is_plain_tuple(kind) else kind for kind in given))
    result = types.UniTuple(item, length)

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[ir.Value]) -> ir.Value:
        pairs = list(zip(values[1:], given, strict=True))
        items = [
            emit_item(context, builder, [builder.extract_value(v, i) if is_plain_tuple(t) else v for v, t in pairs])
            for i in range(length)
        ]
        return context.make_tuple(builder, result, items)

    return result, emit


def _fold(function: Any, start: Any, *given: Any) -> tuple[Any, Emit]:
    length = _common_length(given)
    item, emit_item = function.typing_key.resolve(start, *(t[0] if is_plain_tuple(t) else t for t in given))

    def emit(context: Any, builder: ir.IRBuilder, values: Sequence[ir.Value]) -> ir.Value:
        total, pairs = values[1], list(zip(values[2:], given, strict=True))
        for i in range(length):
            items = [builder.extract_value(v, i) if is_plain_tuple(t) else v for v, t in pairs]
            total = context.cast(builder, emit_item(context, builder, [total, *items]), item, start)
        return total

    return start, emit


class Whole(NamedTuple):
    """A tuple that `each` and `fold` pass on whole."""

    items: Any


each: Operation = Operation("each", _each)
"""`each(f, a, b)` is `(f(a[0], b[0]), f(a[1], b[1]), ...)`, unrolled. What is no plain tuple is repeated."""

fold: Operation = Operation("fold", _fold)
"""`fold(f, start, a)` is `f(... f(f(start, a[0]), a[1]) ...)`, unrolled. Further arguments go as in `each`."""


def arrangement(pattern: Any) -> Operation:
    """Regroups registers at no cost.

    `pattern` is nested lists of indices into the flattened arguments, or a function from their number to those lists.
    """

    def resolve(*given: Any) -> tuple[Any, Emit]:
        kinds = [leaf for kind in given for leaf in leaf_types(kind)]
        indices = pattern(len(kinds)) if callable(pattern) else pattern

        def kind_of(part: Any) -> Any:
            return kinds[part] if isinstance(part, int) else types.UniTuple(kind_of(part[0]), len(part))

        def emit(context: Any, builder: ir.IRBuilder, values: Sequence[ir.Value]) -> ir.Value:
            leaves = [
                leaf for value, kind in zip(values, given, strict=True) for leaf in leaves_of(builder, value, kind)
            ]

            def build(part: Any) -> ir.Value:
                if isinstance(part, int):
                    return leaves[part]
                return context.make_tuple(builder, kind_of(part), [build(item) for item in part])

            return build(indices)

        return kind_of(indices), emit

    return Operation("arrangement", resolve)


flatten = arrangement(lambda count: range(count))
"""All the registers of its arguments, in order."""

only_value = arrangement(0)
"""The register of a tuple that has just one."""

evens = arrangement(lambda count: range(0, count, 2))
odds = arrangement(lambda count: range(1, count, 2))


def in_groups_of(size: int) -> Operation:
    return arrangement(lambda count: [range(first, first + size) for first in range(0, count, size)])


def repeated(*shape: int) -> Operation:
    """Makes nested tuples of one value."""
    pattern: Any = 0
    for length in reversed(shape):
        pattern = [pattern] * length
    return arrangement(pattern)


def stretched(times: int) -> Operation:
    """Repeats each register so many times in its place."""
    return arrangement(lambda count: [index // times for index in range(count * times)])
