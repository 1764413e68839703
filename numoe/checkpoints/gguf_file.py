"""The keys and the tensors of a GGUF file, or of all the parts of a split one.

The header is read here, because the `gguf` package's reader maps the file, takes many seconds over a tokenizer's
strings, and gives up on a whole file for one tensor of a type that it does not know.
"""

import math
import os
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import gguf
from gguf import GGUFValueType

from emulate.formats import Format
from emulate.formats.ggml import TYPE_NAMES
from emulate.formats.quantizers import QuantizedArray
from emulate.integers import round_up
from numoe.arrays.checks import check_shape
from numoe.checkpoints.gguf_sources import PART, GgufSource
from numoe.checkpoints.sources import Span

_TYPE_NAMES = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
_FORMATS = {name.removeprefix("gguf_").upper(): Format(name) for name in TYPE_NAMES}
_VERSIONS = (2, 3)
_LONGEST_KEPT = 4096  # Enough for any array with an entry for each layer.
_STRUCT_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class LongArray:
    """Stands for an array such as a tokenizer's, whose entries are skipped."""

    length: int

    def __len__(self) -> int:
        return self.length


class GgufTensor(NamedTuple):
    """A tensor that has not been read yet."""

    name: str
    type: int
    shape: tuple[int, ...]  # Columns last.
    file: GgufSource
    start: int

    @property
    def format(self) -> Format:
        type_name = _TYPE_NAMES.get(self.type, f"the unknown type {self.type}")
        if type_name not in _FORMATS:
            raise ValueError(f"{self.name} is stored as {type_name}; numoe reads {', '.join(_FORMATS)}")
        return _FORMATS[type_name]

    @property
    def size(self) -> int:
        """In bytes; 0 for an unknown type."""
        values, size = gguf.GGML_QUANT_SIZES.get(self.type, (1, 0))  # type: ignore[call-overload]
        return math.prod(self.shape) * size // values

    def checked(self, *shape: int | str) -> "GgufTensor":
        check_shape(self.name, self.shape, shape)
        self.format.data_shape(self.shape)
        return self

    def part(self, indices: range) -> "GgufTensor":
        """What some consecutive indices of the first axis select."""
        start = self.start + indices.start * self.size // self.shape[0]
        return self._replace(shape=(len(indices), *self.shape[1:]), start=start)

    @property
    def span(self) -> Span:
        return Span(self.file.file, self.start, self.size)

    def read(self) -> QuantizedArray:
        data = self.file.source.read(self.span).view(self.format.dtype)
        return QuantizedArray(data.reshape(self.format.data_shape(self.shape)), None, self.format)


class GgufFile:
    """Any part of a split file stands for all of them."""

    def __init__(self, path: GgufSource) -> None:
        self.name, parts = str(path), [_read_header(path)]
        count = parts[0].values.get(gguf.Keys.Split.LLM_KV_SPLIT_COUNT, 1)
        if type(count) is not int:
            raise ValueError(f"{gguf.Keys.Split.LLM_KV_SPLIT_COUNT} in {path} is {count!r}; it must be an integer")
        if count > 1:
            parts = [_read_part(path, number, count) for number in range(1, count + 1)]
        self.values = parts[0].values
        self.tensors = {tensor.name: tensor for part in parts for tensor in part.tensors}
        expected = self.values.get(gguf.Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT) if len(parts) > 1 else None
        if len(self.tensors) != (expected or sum(len(part.tensors) for part in parts)):
            raise ValueError(f"{path} has tensors twice or not at all; are its parts from different files?")


class _GgufHeader(NamedTuple):
    values: dict[str, Any]
    tensors: list[GgufTensor]


def _read_part(path: GgufSource, number: int, count: int) -> _GgufHeader:
    if not (match := PART.fullmatch(path.file)):
        raise ValueError(f"{path} is one of {count} parts; they must keep names like NAME-00001-of-{count:05}.gguf")
    try:
        return _read_header(path._replace(file=f"{match[1]}-{number:05}-of-{count:05}{match[2]}"))
    except FileNotFoundError as error:
        raise FileNotFoundError(f"part {number} of {count} is missing: {error}") from None


def _read_header(path: GgufSource) -> _GgufHeader:
    size = path.source.size_of(path.file)
    with path.source.stream(path.file) as stream:
        if stream.read(8) in [b"GGUF" + version.to_bytes(4, "big") for version in _VERSIONS]:
            raise ValueError(f"{path} is big-endian; convert it with `gguf-convert-endian FILE little`")
        stream.seek(0)
        try:
            header = _HeaderReader(stream, path, size).header()
        except (ValueError, OverflowError, RecursionError, struct.error) as error:
            cause = f"in its header: {error}"
            raise ValueError(f"{path} is cut off or is no GGUF file ({cause}); download it again") from None
    for tensor in header.tensors:
        if tensor.start + tensor.size > size:
            raise ValueError(f"{path} is cut off: it ends before the tensor {tensor.name} does; download it again")
    return header


class _HeaderReader:
    def __init__(self, stream: BinaryIO, file: GgufSource, size: int) -> None:
        self._stream, self._file, self._size = stream, file, size

    def header(self) -> _GgufHeader:
        magic, version, tensor_count, key_count = self._numbers("IIQQ")
        if magic != gguf.GGUF_MAGIC:
            raise ValueError("it does not begin with GGUF")
        if version not in _VERSIONS:
            raise ValueError(f"its version is {version}")
        values = {self._name(): self._value(*self._numbers("I")) for _ in range(self._bounded(key_count))}
        if len(values) < key_count:
            raise ValueError("a key is there twice")
        tensors = [self._tensor() for _ in range(self._bounded(tensor_count))]
        alignment = values.get(gguf.Keys.General.ALIGNMENT, gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise ValueError(f"its alignment is {alignment!r}")
        data_start = round_up(self._stream.tell(), alignment)
        return _GgufHeader(values, [tensor._replace(start=data_start + tensor.start) for tensor in tensors])

    def _tensor(self) -> GgufTensor:
        name = self._name()
        (rank,) = self._numbers("I")
        *sizes, kind, offset = self._numbers(f"{rank}QIQ")
        return GgufTensor(name, kind, tuple(reversed(sizes)), self._file, offset)

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._string().decode(errors="replace")
        if kind == GGUFValueType.ARRAY:
            return self._array(*self._numbers("IQ"))
        return self._numbers(_STRUCT_CODES[GGUFValueType(kind)])[0]

    def _array(self, kind: int, length: int) -> list[Any] | LongArray:
        if self._bounded(length) <= _LONGEST_KEPT or kind == GGUFValueType.ARRAY:
            return [self._value(kind) for _ in range(length)]
        if kind == GGUFValueType.STRING:
            for _ in range(length):
                self._stream.seek(_LENGTH.unpack(self._stream.read(_LENGTH.size))[0], os.SEEK_CUR)
        else:
            self._stream.seek(length * struct.calcsize(f"<{_STRUCT_CODES[GGUFValueType(kind)]}"), os.SEEK_CUR)
        return LongArray(length)

    def _name(self) -> str:
        return self._string().decode()

    def _string(self) -> bytes:
        return self._stream.read(self._bounded(*self._numbers("Q")))

    def _numbers(self, codes: str) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{codes}")
        return layout.unpack(self._stream.read(self._bounded(layout.size)))

    def _bounded(self, count: int) -> int:
        """A count of things that take at least a byte each."""
        if count > self._size - self._stream.tell():
            raise ValueError("it ends too early")
        return count
