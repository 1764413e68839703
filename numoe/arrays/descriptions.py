"""A torch op takes only tensors and plain values, so the rest of a call travels as text: a nest of tagged tuples."""

import ast
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode  # Torch has no public way to ask this.

from numoe.arrays.composites import Composite, Constant, Referable, referred_to

Description = tuple[Any, ...]

parse = lru_cache(maxsize=1024)(ast.literal_eval)
_traced_constants: dict[Any, Constant] = {}  # They stay for as long as a traced graph may ask for them.


def is_traced() -> bool:
    return is_in_torch_dispatch_mode() or torch.jit.is_tracing()


def is_plain(value: Any) -> bool:
    """Whether a compiled graph can hold its description."""
    return isinstance(value, (torch.Tensor, Referable)) or _is_literal(value)


def _is_literal(value: Any) -> bool:
    return value is None or type(value) in (bool, int, str)


def describe(value: Any, tensors: list[torch.Tensor], constants: list[Constant]) -> Description:
    """Adds its tensors to `tensors`. The description is good while `constants` and the value live."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return ("tensor",)
    if isinstance(value, Referable):
        tensors.extend(value.tensors)
        return "referable", value.handle, len(value.tensors)
    if isinstance(value, Composite):
        return "composite", describe(value.taken_apart(), tensors, constants)
    if _is_literal(value):
        return "literal", value
    if type(value) is tuple:
        return "tuple", *[describe(part, tensors, constants) for part in value]
    if type(value) is dict:
        return "dict", describe(tuple(value.items()), tensors, constants)
    constants.append(_constant(value))
    return describe(constants[-1], tensors, constants)


def _constant(value: Any) -> Constant:
    if not is_traced():
        return Constant(value)
    try:
        return _traced_constants.setdefault((type(value), value), Constant(value))
    except TypeError:
        return _traced_constants.setdefault(id(value), Constant(value))


def _as_it_is(found: Referable, tensors: list[torch.Tensor]) -> Referable:
    return found


def _over(found: Referable, tensors: list[torch.Tensor]) -> Referable:
    return found.over(tensors)


def assemble(
    description: Description,
    tensors: Iterator[torch.Tensor],
    join: Callable[[Referable, list[torch.Tensor]], Referable] = _over,
) -> Any:
    """`join` gives an object its tensors."""
    match description:
        case ("tensor",):
            return next(tensors)
        case ("referable", handle, length):
            found = referred_to(handle)
            return found.value if isinstance(found, Constant) else join(found, [next(tensors) for _ in range(length)])
        case ("composite", parts):
            make, arguments = assemble(parts, tensors, join)
            return make(*arguments)
        case ("tuple", *parts):
            return tuple(assemble(part, tensors, join) for part in parts)
        case ("dict", items):
            return dict(assemble(items, tensors, join))
    return description[1]


def assemble_fake(description: Description, tensors: list[torch.Tensor]) -> Any:
    """For tensors that have only shapes. Objects keep their own."""
    return assemble(description, iter(tensors), _as_it_is)


def objects_in(description: Description) -> Iterator[Referable]:
    if description[0] == "referable":
        yield referred_to(description[1])
    elif description[0] != "literal":
        for part in description[1:]:
            yield from objects_in(part)
