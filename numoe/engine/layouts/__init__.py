"""The orders in which kernels read a matrix of weights. This file needs no CUDA extra."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

from numoe.arrays.host import host_tensor
from numoe.arrays.place import Place
from numoe.arrays.stored import StoredMatrix
from numoe.arrays.tensor import Encoded


class Usage(NamedTuple):
    backward: bool = False
    changes_often: bool = False  # If so, packing on the host would make every step wait.


SERVING = Usage()


class WeightLayout(ABC):
    """Layouts are frozen dataclasses, and equal ones share a copy. Packing keeps a matrix's shape and its values."""

    packs_from_host: ClassVar[bool] = False  # If so, only the packed copy goes to a GPU.

    @abstractmethod
    def pack(self, plain: Encoded, memory: Place) -> Encoded:
        """Takes any copies from `memory`. The plain matrix is there too, unless this layout packs from the host."""

    @abstractmethod
    def unpack(self, packed: Encoded, memory: Place) -> Encoded:
        """The same values in the plain layout, on the host."""

    def of(self, matrix: StoredMatrix, memory: Place) -> Encoded:
        """The matrix as it is now. It keeps one copy for each layout and device."""
        if self.packs_from_host:
            return matrix.derived(self, memory, lambda memory: self.pack(matrix.on_host(), memory))
        return matrix.derived(self, memory, partial(self.pack, matrix.on(memory)))


@dataclass(frozen=True)
class AsStored(WeightLayout):
    """The plain layout, which checkpoints have."""

    def pack(self, plain: Encoded, memory: Place) -> Encoded:
        return plain

    def unpack(self, packed: Encoded, memory: Place) -> Encoded:
        return packed.map(lambda tensor: host_tensor(memory.read(tensor)))


AS_STORED = AsStored()
