"""Objects made of arrays, in the two ways that they can be an argument of a torch op."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self
from weakref import WeakValueDictionary

from numoe.arrays.sources import Source

Replacements = dict[Source, Source]

_by_handle: WeakValueDictionary[str, "Referable"] = WeakValueDictionary()


class Composite:
    """An op gets its parts, and puts it together again."""

    tensors: Sequence[Any] = ()  # The torch tensors that its values come from.

    def taken_apart(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """A function, and the arguments from which that makes an equal object."""
        raise NotImplementedError


class Referable(Composite):
    """An op gets its handle and its tensors. The handle keeps nothing alive."""

    def __init__(self, sources: Iterable[Source] = (), handle: str | None = None) -> None:
        self.torch_sources = torch_sources(sources)
        self.tensors = [source.array for source in self.torch_sources]
        # Not a count: a graph that was saved must not find another process's object.
        self.handle = handle or os.urandom(8).hex()
        _by_handle[self.handle] = self

    def over(self, tensors: Sequence[Any]) -> Self:
        """The object with these in place of its own tensors. A compiled graph edits copies of its inputs."""
        replacements = {
            source: Source(source.name, tensor)
            for source, tensor in zip(self.torch_sources, tensors, strict=True)
            if tensor is not source.array and _memory_of(tensor) != _memory_of(source.array)
        }
        return self.rebuilt(replacements) if replacements else self

    def rebuilt(self, replacements: Replacements) -> Self:
        raise NotImplementedError


class Constant(Referable):
    """Any value, as an op's argument. The job gets the value itself."""

    def __init__(self, value: Any) -> None:
        super().__init__()
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self.value,)


def torch_sources(sources: Iterable[Source]) -> list[Source]:
    """Each once, since gate and up may be views of one."""
    return [source for source in dict.fromkeys(sources) if source.place.library == "torch" and source.array is not None]


def referred_to(handle: str) -> Referable:
    if (found := _by_handle.get(handle)) is None:
        raise RuntimeError("the numoe layer that this graph calls is gone; keep it alive, in the same process")
    return found


def _memory_of(tensor: Any) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.stride()


def constructed(kind: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    """For `__reduce__`. A `partial` would not do, since `deepcopy` copies only what follows the function."""
    return kind(*arguments, **options)
