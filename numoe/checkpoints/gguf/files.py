"""The keys and the tensors of a GGUF file, or of all the parts of a split one. Tensors are mapped, not read."""

import math
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from emulate.formats import Format
from emulate.formats.ggml import TYPE_NAMES
from emulate.formats.quantizers import Encoded
from numoe.arrays.checks import check_shape

_PART = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)", re.IGNORECASE | re.DOTALL)
_TYPE_NAMES = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
_FORMATS = {name.removeprefix("gguf_").upper(): Format(name) for name in TYPE_NAMES}
_LENGTH = struct.Struct("<Q")


class Stored(NamedTuple):
    name: str
    type: int
    shape: tuple[int, ...]  # Columns last.
    contents: np.ndarray  # The file from the tensor's start on.

    def mapped(self, *shape: int | str) -> Encoded:
        type_name = _TYPE_NAMES.get(self.type, f"the unknown type {self.type}")
        if type_name not in _FORMATS:
            raise ValueError(f"{self.name} is stored as {type_name}; numoe reads {', '.join(_FORMATS)}")
        check_shape(self.name, self.shape, shape)
        format = _FORMATS[type_name]
        return Encoded(np.ndarray(format.data_shape(self.shape), format.dtype, self.contents), None, format)


class _Header(gguf.GGUFReader):
    """The package's reader, but for two things. It would make arrays of each of a tokenizer's half a million strings,
    which takes many seconds; and it would give up on a whole file for one tensor of a type that it does not know.
    """

    stored: list[Stored]

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """An array's value is only its length."""
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item, length = self._get(orig_offs, np.uint32)[0], self._get(orig_offs + 4, np.uint64)
        end, contents = orig_offs + 12, self.data.data
        if item == gguf.GGUFValueType.STRING:
            for _ in range(int(length[0])):
                end += _LENGTH.size + _LENGTH.unpack_from(contents, end)[0]
        elif item == gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        else:
            end += int(length[0]) * np.dtype(self.gguf_scalar_to_np[item]).itemsize
        return end - orig_offs, [length], [0], [gguf.GGUFValueType.UINT64]

    def _build_fields(self, offs: int, count: int) -> int:
        if self.endianess != gguf.GGUFEndian.LITTLE:
            raise NotImplementedError
        return super()._build_fields(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        self.stored = []
        for field in fields:
            *_, sizes, kind, offset = field.parts
            contents = np.asarray(self.data[int(start_offs) + int(offset[0]) :])
            self.stored.append(Stored(field.name, int(kind[0]), tuple(sizes.tolist()[::-1]), contents))

    def value(self, key: str) -> Any:
        return self.fields[key].contents() if key in self.fields else None


class GgufFile:
    """Any part of a split file stands for all of them."""

    def __init__(self, path: Path) -> None:
        self.name, parts = str(path), [_open(path)]
        if isinstance(count := parts[0].value(gguf.Keys.Split.LLM_KV_SPLIT_COUNT), int) and count > 1:
            parts = [_open(_part(path, number, count)) for number in range(1, count + 1)]
        self.value = parts[0].value
        self.tensors = {tensor.name: tensor for part in parts for tensor in part.stored}
        expected = self.value(gguf.Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT) if len(parts) > 1 else None
        if len(self.tensors) != (expected or sum(len(part.stored) for part in parts)):
            raise ValueError(f"{path} has tensors twice or not at all; are its parts from different files?")


def _part(path: Path, number: int, count: int) -> Path:
    if not (match := _PART.fullmatch(path.name)):
        raise ValueError(f"{path} is one of {count} parts; they must keep names like NAME-00001-of-{count:05}.gguf")
    part = path.with_name(f"{match[1]}-{number:05}-of-{count:05}{match[2]}")
    if not part.is_file():
        raise FileNotFoundError(f"part {number} of {count} is missing: there is no file {part}")
    return part


def _open(path: Path) -> _Header:
    try:
        header = _Header(path)
    except NotImplementedError:
        raise ValueError(f"{path} is big-endian; convert it with `gguf-convert-endian FILE little`") from None
    except (ValueError, IndexError, KeyError, OverflowError, RecursionError, struct.error) as error:
        raise ValueError(f"{path} is cut off or is no GGUF file (in its header: {error}); download it again") from None
    for name, kind, shape, contents in header.stored:
        values, size = gguf.GGML_QUANT_SIZES.get(kind, (1, 0))  # type: ignore[call-overload]
        if len(contents) < math.prod(shape) * size // values:
            raise ValueError(f"{path} is cut off: it ends before the tensor {name} does; download it again")
    return header
