"""Where a job's backward pass writes the gradients of its op's tensors."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from numoe.arrays import locate
from numoe.arrays.composites import Referable
from numoe.arrays.stored import StoredArray
from numoe.arrays.tensor import Tensor


class Destinations:
    def __init__(self, tensors: Sequence[torch.Tensor], wanted: Sequence[bool]) -> None:
        self._tensors, self._wanted = tensors, wanted
        self._index = {id(tensor): index for index, tensor in enumerate(tensors)}  # And of the sources that hold them.
        self._names: dict[int, str] = {}
        self._terms: defaultdict[int, list[torch.Tensor]] = defaultdict(list)

    def join(self, found: Referable, tensors: list[torch.Tensor]) -> Referable:
        joined = found.over(tensors)
        for source, tensor in zip(joined.torch_sources, tensors, strict=True):
            index = self._index[id(source)] = self._index[id(tensor)]
            self._names[index] = source.name
        return joined

    def of(self, arrays: Sequence[Any]) -> list[Tensor | None]:
        """Room for the gradient of each tensor or `StoredArray`, all of which must be written. None if unwanted."""
        places: defaultdict[int, list[int]] = defaultdict(list)
        for place, array in enumerate(arrays):
            if (index := self._index_of(array)) is not None and self._wanted[index]:
                places[index].append(place)
        rooms: list[Tensor | None] = [None] * len(arrays)
        for index, own in places.items():
            whole = self._new(index, torch.empty)
            views = [_view(arrays[place], whole) for place in own]
            is_covered = sum(math.prod(view.shape) for view in views) == whole.numel()
            if not is_covered or len({view.address for view in views}) < len(views):
                self._terms[index].pop()
                views = [_view(arrays[place], self._new(index, torch.zeros)) for place in own]
            for place, view in zip(own, views, strict=True):
                rooms[place] = view
        return rooms

    def without_effect(self, array: Any) -> None:
        """Its gradient is zero."""
        if (index := self._index_of(array)) is not None and self._wanted[index]:
            self._new(index, torch.zeros)

    def results(self) -> list[torch.Tensor]:
        """One for each wanted tensor."""
        indices = [index for index, is_wanted in enumerate(self._wanted) if is_wanted]
        for index in indices:
            if not self._terms[index]:
                tensor = self._tensors[index]
                raise RuntimeError(
                    f"{self._names.get(index, 'a tensor')} ({tensor.dtype} {list(tensor.shape)}) requires a gradient, "
                    "but codes and scales have none; freeze it, or train float weights with format="
                )
        return [reduce(torch.add, self._terms[index]) for index in indices]

    def _index_of(self, array: Any) -> int | None:
        if isinstance(array, StoredArray):
            return self._index.get(id(array.source), self._index.get(id(array.source.array)))
        return self._index.get(id(array))

    def _new(self, index: int, make: Any) -> torch.Tensor:
        like = self._tensors[index]
        self._terms[index].append(make(like.shape, dtype=like.dtype, device=like.device))
        return self._terms[index][-1]


def _view(array: Any, whole: torch.Tensor) -> Tensor:
    tensor = locate("a gradient", whole)[1]
    return array.view_of(tensor) if isinstance(array, StoredArray) else tensor
