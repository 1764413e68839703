"""The interface that the GPU and the interpreter share, and the arguments that pass through it."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, NewType, Protocol, TypeAlias, TypeVar

from ptx.tensor_map import TensorMap

# Picks the order in which an interpreted device runs blocks and warps.
interpreter_seed: ContextVar[int] = ContextVar("interpreter_seed", default=0)

# What a kernel's parameters, and the fields of NamedTuples among them, may be annotated with, beside `int` (32 bits),
# `float` (32 bits) and `TensorMap`. In the kernel a pointer or tensor map is an integer address.
if TYPE_CHECKING:
    Pointer: TypeAlias = Any  # A Buffer on the host.
    Stride: TypeAlias = int
else:
    Pointer, Stride = NewType("Pointer", object), NewType("Stride", int)


@dataclass(frozen=True, slots=True)
class Buffer:
    """A pointer, and the bytes around it that a kernel may touch."""

    address: int  # Counted from the run's `bases[base]`, if there is a base.
    extent: range  # Counted from the pointer; negative strides reach below it.
    base: int | None = None


_Placed = TypeVar("_Placed", bound=Buffer | TensorMap)


@dataclass(frozen=True, eq=False)
class Kernel:
    """A compiled kernel."""

    name: str
    ptx: str
    cubin: bytes
    threads: int


class Launch(NamedTuple):
    """A kernel on a grid. Each launch of a run but the first may start early, and must wait for the one before."""

    kernel: Kernel
    blocks: int
    arguments: tuple[Any, ...]
    shared_bytes: int = 0


Run = Callable[[Sequence[int], int], None]
"""`run(bases, stream)` queues prepared launches."""


class Device(Protocol):
    name: str
    arch: str
    multiprocessors: int

    def load(self, kernel: Kernel) -> object:
        """Does whatever a first launch would have to wait for."""

    def prepare(self, launches: Sequence[Launch]) -> Run:
        """Encodes tensor maps and packs arguments, once for any number of runs."""


def parameters(arguments: tuple[Any, ...]) -> Iterator[int | float | Buffer | TensorMap]:
    """Arguments as a kernel receives them: NamedTuples travel field by field."""
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from parameters(argument)
        else:
            yield argument


def located(value: _Placed, bases: Sequence[int]) -> _Placed:
    """With the address that it has in a run."""
    return value if value.base is None else replace(value, address=bases[value.base] + value.address, base=None)


def pack(value: int | float | Buffer | TensorMap, encode: Callable[[TensorMap], bytes]) -> bytes:
    """A parameter's bytes. Numbers fill eight, of which a 32-bit parameter is the first four."""
    if isinstance(value, TensorMap):
        return encode(value)
    if isinstance(value, float):
        return struct.pack("<f4x", value)
    return struct.pack("<q", value.address if isinstance(value, Buffer) else value)
