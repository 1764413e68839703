"""The one cache of what is derived from stored arrays: conversions, uploads and packed layouts."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import is_dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from numoe.arrays.place import Place
from numoe.arrays.sources import Source, Watch
from numoe.arrays.tensor import Tensor

Value = TypeVar("Value")


class _Entry(NamedTuple):
    value: Any
    watch: Watch
    blocks: list[Tensor]  # The allocations that the value lies in.


class Copies:
    """Holds one value for each layout and device, until the sources move, are written to, or an optimiser steps."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self._entries: dict[tuple[Hashable, int | None], _Entry] = {}

    def get(self, layout: Hashable, memory: Place, make: Callable[[Place], Value], *, remake: bool = False) -> Value:
        """`make(memory)` gives tensors, alone or in tuples. They may be views of the sources, which cost nothing.

        A new copy gets the memory of the one that it replaces, so prepared launches and captured graphs read it too.
        """
        key = layout, memory.device
        entry = self._entries.get(key)
        if entry is not None and not remake and not entry.watch.changed():
            return entry.value
        recycling = _Recycling(memory, entry.blocks if entry else [])
        if recycling.spare and any(source.place.device != memory.device for source in self._sources):
            memory.synchronize()  # Nothing has ordered a write on the host after the calls that are still queued.
        value = make(recycling)
        if (watch := watch_for(value, self._sources, memory)) is not None:
            owners = {id(tensor.owner) for tensor in tensors_in(value)}
            blocks = [block for block in recycling.given if id(block.owner) in owners]
            if blocks and memory.device is not None:  # Waits, so that any stream may use the copy.
                memory.read(blocks[-1]._replace(shape=tuple(min(size, 1) for size in blocks[-1].shape)))
            self._entries[key] = _Entry(value, watch, blocks)
        return value


def watch_for(value: Any, sources: Sequence[Source], memory: Place) -> Watch | None:
    """What tells when a value that was just derived from some sources is stale; None if it must not be kept."""
    in_place = {id(source.tensor.owner) for source in sources if not source.is_copy}
    if all(id(tensor.owner) in in_place for tensor in tensors_in(value)):
        return Watch(sources, writes=False)
    if memory.device is None:  # Beside the work of the host's backends a copy is cheap, so none is kept at any risk.
        keep = all(source.place.device is None and source.counts_writes() for source in sources)
    else:
        keep = not memory.is_capturing()  # A captured copy is only made when the graph is replayed.
    return Watch(sources) if keep else None


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple) or is_dataclass(value):
        for part in value if isinstance(value, tuple) else getattr(value, "__dict__", {}).values():
            yield from tensors_in(part)


class _Recycling(Place):
    """A place that hands out some spare allocations before it makes new ones."""

    def __init__(self, place: Place, spare: list[Tensor]) -> None:
        self._place, self.library, self.device = place, place.library, place.device
        self.spare, self.given = list(spare), list[Tensor]()

    @property
    def stream(self) -> int:
        return self._place.stream

    def is_capturing(self) -> bool:
        return self._place.is_capturing()

    def synchronize(self) -> None:
        self._place.synchronize()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        fitting = [index for index, block in enumerate(self.spare) if (block.shape, block.dtype) == (shape, dtype)]
        self.given.append(self.spare.pop(fitting[0]) if fitting else self._place.empty(shape, dtype))
        return self.given[-1]

    def wrap(self, tensor: Tensor) -> Any:
        return self._place.wrap(tensor)

    def read(self, tensor: Tensor) -> np.ndarray:
        return self._place.read(tensor)

    def write(self, tensor: Tensor, values: np.ndarray) -> None:
        self._place.write(tensor, values)

    def assign(self, target: Tensor, source: Tensor) -> None:
        self._place.assign(target, source)
