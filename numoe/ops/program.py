"""A call's launches, written down once for its shapes and then run with any call's addresses."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from emulate.integers import round_up
from numoe.arrays.tensor import Memory, Tensor, dense_strides, reach
from numoe.ops.missing_kernels import begin_together
from ptx.device import Buffer, Device, Kernel, Launch
from ptx.runtime.pending_kernels import finished

_SCRATCH = 0
_ALIGNMENT = 256
_BYTE = np.dtype(np.uint8)


class _Base(NamedTuple):
    """The owner of a tensor whose address counts from one that only a run knows."""

    number: int


class Program:
    """Collects launches. Its own tensors are scratch: they share one allocation, made anew for each run."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._launches: list[Launch] = []
        self.scratch_bytes = 0
        self._inputs = 0

    def placeholder(self, tensor: Tensor) -> Tensor:
        """Stands for the next tensor that each run is given, which must be like this one but for its address."""
        self._inputs += 1
        return tensor._replace(address=0, owner=_Base(self._inputs))

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        tensor = Tensor(self.scratch_bytes, shape, dense_strides(shape, dtype.itemsize), dtype, _Base(_SCRATCH))
        self.scratch_bytes += round_up(math.prod(shape) * dtype.itemsize, _ALIGNMENT)
        return tensor

    def launch(self, kernel: Kernel, blocks: int, *arguments: Any, shared_bytes: int = 0) -> None:
        self._launches.append(Launch(kernel, blocks, arguments, shared_bytes))

    @property
    def launches(self) -> list[Launch]:
        """Compiles the kernels that are missing, even those with no blocks to run."""
        # The more shared memory, the larger the tile, and the longer its kernel takes to compile.
        begin_together(launch.kernel for launch in sorted(self._launches, key=lambda launch: -launch.shared_bytes))
        ready = [launch._replace(kernel=finished(launch.kernel)) for launch in self._launches]
        return [launch for launch in ready if launch.blocks]

    def finish(self) -> "Prepared":
        return Prepared(self)


class Prepared:
    def __init__(self, program: Program) -> None:
        self._run = program.device.prepare(program.launches)
        self._scratch_shape = (program.scratch_bytes,)

    def run(self, memory: Memory, inputs: Sequence[Tensor | None] = ()) -> None:
        self.run_at(memory, [tensor.address for tensor in inputs if tensor])

    def run_at(self, memory: Memory, addresses: Sequence[int]) -> None:
        scratch = memory.empty(self._scratch_shape, _BYTE)
        self._run([scratch.address, *addresses], memory.stream)


def pointer(tensor: Tensor | None, offset: int = 0) -> Any:
    """A kernel's argument for the address `offset` bytes into a tensor; 0 for None."""
    if tensor is None:
        return 0
    before, after = (0, 0) if 0 in tensor.shape else reach(tensor)
    base = tensor.owner.number if isinstance(tensor.owner, _Base) else None
    return moved(Buffer(tensor.address, range(-before, after), base), offset)


def moved(buffer: Buffer, offset: int) -> Buffer:
    return Buffer(
        buffer.address + offset, range(buffer.extent.start - offset, buffer.extent.stop - offset), buffer.base
    )
