"""The users' arrays that numoe keeps, and how it learns that they have changed."""

from collections.abc import Iterable
from copy import deepcopy
from functools import partial
from operator import call
from typing import Any
from weakref import WeakValueDictionary

from numoe.arrays import locate
from numoe.arrays.place import Probe
from numoe.arrays.tensor import Tensor


class Source:
    """An array that is read again after the call that brought it. `tensor` is where it was last seen."""

    catch_up: Probe | None = None  # Of an array that numoe may compute anew: does so if it is due, and counts that.

    def __init__(self, name: str, array: Any) -> None:
        self.name, self.array, self.announced_writes = name, array, 0
        self.aliases: WeakValueDictionary[int, Any] | None = None  # The views of it that numoe has handed out.
        self.place, tensor = locate(name, array)
        self._settle(tensor)

    def locate(self) -> Tensor:
        """Where it is now. Torch may have moved its memory, or given it other memory."""
        if self.catch_up is not None:
            self.catch_up()
        place, tensor = locate(self.name, self.array)
        before = self.tensor
        if (place.device, tensor.shape, tensor.dtype) != (self.place.device, before.shape, before.dtype):
            raise RuntimeError(
                f"{self.name} was {before.dtype} {list(before.shape)} on {self.place} when numoe was given it, and is "
                f"{tensor.dtype} {list(tensor.shape)} on {place} now; make the layer or the experts anew"
            )
        if self.is_copy or (tensor.address, tensor.strides) != (before.address, before.strides):
            self._settle(tensor)
        return self.tensor

    def _settle(self, tensor: Tensor) -> None:
        # Even to be located, a misaligned, byte-swapped or lazily negated array is copied.
        self.is_copy = tensor.owner is not self.array and isinstance(tensor.owner, type(self.array))
        self.tensor = self.place.keep(tensor)

    def view(self, tensor: Tensor) -> Any:
        """A part of it as an array whose writes count as its own."""
        if tensor[:4] == self.tensor[:4]:
            return self.array
        if self.is_copy:
            return self.place.wrap(tensor)
        if self.aliases is None:
            self.aliases = WeakValueDictionary()
        view = self.place.view_of(self.array, tensor)
        if self.place.device is None:
            self.aliases[id(view)] = view
        return view

    def counts_writes(self) -> bool:
        return self.place.counts_writes(self.array)

    def probes(self, writes: bool) -> list[Probe]:
        probes = [*filter(None, [self.catch_up]), *self.place.address_probes(self.array)]
        if writes:
            probes += self.place.write_probes(self.array, list((self.aliases or {}).values()))
            probes.append(partial(getattr, self, "announced_writes"))
        return probes

    # A copy of what holds both the array and this source gets a source of the copied array.
    def __deepcopy__(self, memo: dict[int, Any]) -> "Source":
        return Source(self.name, deepcopy(self.array, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.name, self.place.picklable(self.array))


class Watch:
    """Tells whether some arrays have moved or, with `writes`, been written to since it was made.

    While one with `writes` exists, its NumPy arrays are read-only.
    """

    __slots__ = ("_memory", "_probes", "_seen", "writes")

    def __init__(self, sources: Iterable[Source], *, writes: bool = True) -> None:
        sources = list(sources)
        self.writes = writes
        self._memory = [source.tensor for source in sources]  # So that no other array can get their addresses.
        self._probes = [probe for source in sources for probe in source.probes(writes)]
        self._seen = list(map(call, self._probes))

    @classmethod
    def of_arrays(cls, arrays: Iterable[Any]) -> "Watch":
        return cls(Source("a weight", array) for array in arrays)

    def changed(self) -> bool:
        return list(map(call, self._probes)) != self._seen
