"""Tensors in a number format."""

import math
from functools import cached_property, partial
from numbers import Real
from typing import Any

import ml_dtypes
import numpy as np

from emulate.formats import Format, quantizers, resolve_format, stored_forms
from numoe.arrays import checks, locate
from numoe.arrays.host import host_tensor
from numoe.arrays.place import Located, Place, kernel_dtype
from numoe.arrays.tensor import BFLOAT16, FLOAT16, FLOAT32, Encoded, Tensor, half
from numoe.engine.backends import choose_backend
from numoe.engine.call import Call
from numoe.engine.emulated import as_arrays
from numoe.engine.protocol import Backend

_PLAIN_FORMATS = {BFLOAT16: "bf16", FLOAT16: "fp16"}


class Quantized:
    """A [rows, columns] or [E, rows, columns] tensor as codes and scales. The arrays are wrapped, not copied.

    `data` holds the format's elements, or a float's bits as unsigned integers; FP4 goes two to a byte, the even column
    in the low nibble. `scales` has one entry per block, in the layout that checkpoints use, and multiplies; it is None
    for a format without scales. `global_scale` multiplies too: a number, or one per matrix or row, as the format says.
    """

    _place: Place
    _encoded: Encoded
    _halved: bool  # Whether this is gate and up together, with more scales because each half has its own.
    _uploads: dict[Any, Encoded]

    def __init__(
        self, data: Any, scales: Any, format: str | Format, *, role: str = "weight", global_scale: Any = None
    ) -> None:
        format = resolve_format(format, role)
        if format.zero_point:
            raise ValueError(f"the format {format} has zero points, which a Quantized cannot hold")
        place, codes = _check_data(data, format)
        shape, factors = format.tensor_shape(codes.shape), None
        if format.block is not None:
            format, factors = _check_scales(
                scales, stored_forms(format) if role == "weight" else [format], shape, place
            )
        elif scales is not None:
            raise ValueError(f"scales were given, but the format {format} has none; they must be None")
        outer = _check_global_scale(global_scale, format, shape, place)
        plain = format.scale_shape(shape), format.global_scale_shape(shape)
        self._set(
            place, Encoded(codes, factors, format, outer), (factors and factors.shape, outer and outer.shape) != plain
        )

    def _set(self, place: Place, encoded: Encoded, halved: bool = False) -> None:
        self._place, self._encoded, self._halved, self._uploads = place, encoded, halved, {}

    @classmethod
    def _of(cls, place: Place, encoded: Encoded) -> "Quantized":
        quantized = cls.__new__(cls)
        quantized._set(place, encoded)
        return quantized

    @classmethod
    def _from_backend(cls, call: Call, encoded: Encoded) -> "Quantized":
        return cls._of(call.home, encoded.map(call.bring_home))

    @property
    def format(self) -> Format:
        return self._encoded.format

    @property
    def shape(self) -> tuple[int, ...]:
        return self._encoded.shape

    @cached_property
    def data(self) -> Any:
        return self._place.wrap(self._encoded.data)

    @cached_property
    def scales(self) -> Any:
        return None if self._encoded.scales is None else self._place.wrap(self._encoded.scales)

    @cached_property
    def global_scale(self) -> Any:
        return None if self._encoded.global_scale is None else self._place.wrap(self._encoded.global_scale)

    def dequantize(self) -> Any:
        """The values as float32, in an array of `data`'s kind. They are computed on the host."""
        parts = [quantizers.dequantize(part._on_host()) for part in (self._halves("data") if self._halved else [self])]
        return as_array_in(self._place, np.concatenate(parts, axis=1) if self._halved else parts[0])

    def _on_host(self) -> quantizers.Encoded:
        return as_arrays(self._encoded.map(lambda tensor: host_tensor(self._place.read(tensor))))

    def _as_weights(self, backend: Backend) -> Encoded:
        """The tensor where the backend computes. A copy on a GPU is made once; one from a GPU, anew each time."""
        if self.format.gguf:
            return self._repacked(backend)
        if (key := (backend.name, backend.arch, backend.device)) in self._uploads:
            return self._uploads[key]
        call = Call(self._place, backend)
        plain = call.take_encoded(self._encoded)
        encoded = backend.arrange(call.memory, plain)
        if encoded is not plain or (self._place.device is None and backend.device is not None):
            self._uploads[key] = encoded
        return encoded

    def _repacked(self, backend: Backend) -> Encoded:
        """Only the repacked copy goes to a GPU. It is made once."""
        if repacked := self._uploads.get((backend.name, backend.device)):
            return repacked
        on_host = self._encoded.map(lambda tensor: host_tensor(self._place.read(tensor)))
        repacked = backend.repack(Call(self._place, backend).memory, on_host)
        if repacked is not on_host:
            self._uploads[backend.name, backend.device] = repacked
        return repacked

    def _halves(self, name: str) -> tuple["Quantized", "Quantized"]:
        """Views of the first and the second half of each expert's rows."""
        data, scales, format, global_scale = self._encoded
        rows = self.shape[1] // 2
        if format.block and rows % format.block[0] and scales and scales.shape == format.scale_shape(self.shape):
            raise ValueError(
                f"{name} has a scale block that straddles gate and up: each has {rows} rows, and a block of {format} "
                f"has {format.block[0]}; quantise the halves apart and pass them to Experts(gate, up, down)"
            )

        def part(index: int) -> Quantized:
            outer = global_scale
            if outer and len(outer.shape) == 2:
                outer = half(outer, index)
                if format.global_scale == "matrix":
                    outer = outer._replace(shape=outer.shape[:1], strides=outer.strides[:1])
            return self._of(self._place, Encoded(half(data, index), scales and half(scales, index), format, outer))

        return part(0), part(1)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy must not inherit addresses. FP8 goes as bytes, since pickle cannot restore torch's FP8 tensors.
        data, scales = (t and self._place.wrap(t._replace(dtype=kernel_dtype(t.dtype))) for t in self._encoded[:2])
        return partial(Quantized, global_scale=self.global_scale), (data, scales, self.format)

    def __repr__(self) -> str:
        return f"<Quantized {self.format} {checks.show(self.shape)} on {self._place}>"


def quantize(
    x: Any, format: str | Format, *, role: str = "weight", backend: str = "auto", arch: str | None = None
) -> Quantized:
    """Quantises a [rows, columns] or [E, rows, columns] array. One that has the format's type already is wrapped."""
    place, tensor = checks.check_floats("x", x, None)
    _check_rank("x", tensor.shape)
    return quantize_tensor(place, tensor, resolve_format(format, role), backend, arch)


def quantize_tensor(place: Place, tensor: Tensor, format: Format, backend: str, arch: str | None) -> Quantized:
    def refusal(candidate: Backend) -> str | None:
        if candidate.name != "emulate" and tensor.shape[-1] % checks.SIZE_MULTIPLE:
            return f"there are {tensor.shape[-1]} columns, and kernels need a multiple of {checks.SIZE_MULTIPLE}"
        return candidate.quantize_refusal(format)

    call = Call(place, choose_backend(backend, arch, place.device, refusal))
    if format.block is None and tensor.dtype == format.dtype:
        return Quantized._of(place, Encoded(place.keep(tensor), None, format))
    return Quantized._from_backend(call, call.backend.quantize(call.memory, call.take_rows(tensor), format))


def check_quantized(name: str, value: Any, shape: checks.Shape, *, fused: bool = False) -> Quantized:
    """An operand that needs no quantising: a `Quantized`, or a 16-bit array, which is its own format."""
    if not isinstance(value, Quantized):
        _, tensor = locate(name, value)
        if tensor.dtype not in _PLAIN_FORMATS:
            raise TypeError(f"{name} is an array of {tensor.dtype}; it must be a Quantized, or bfloat16 or float16")
        checks.check_shape(name, tensor.shape, shape)
        return Quantized(value, None, _PLAIN_FORMATS[tensor.dtype])
    checks.check_shape(name, value.shape, shape)
    if value._halved and not fused:
        raise ValueError(f"{name} has the scales of a fused gate and up; only Experts.from_fused takes those")
    return value


def check_tokens(name: str, x: Any, shape: checks.Shape) -> tuple[Place, Tensor | Encoded, int]:
    """Rows that may be quantised already: where they live, what they are, and how many."""
    if isinstance(x, Quantized):
        checks.check_shape(name, x.shape, shape)
        return x._place, x._encoded, x.shape[0]
    place, tensor = checks.check_array(name, x, checks.FLOATS, shape)
    return place, tensor, tensor.shape[0]


def take_tokens(call: Call, name: str, x: Tensor | Encoded, format: Format) -> Tensor | Encoded:
    if isinstance(x, Tensor):
        return call.take_rows(x)
    if x.format != format:
        raise ValueError(
            f"{name} is quantised as {x.format.describe()}; it must be {format.describe()}: "
            "quantise it with role='activation', or ask for its format with recipe=Recipe(activations=...)"
        )
    return call.take_encoded(x)


def as_array_in(place: Place, values: np.ndarray) -> Any:
    """Host values as an array of a place's kind."""
    return place.wrap(host_tensor(values) if place.device is None else place.copy_of(values))


def _check_data(data: Any, format: Format) -> Located:
    is_fp4 = isinstance(data, np.ndarray) and data.dtype == ml_dtypes.float4_e2m1fn
    if is_fp4 and format.packed and data.dtype == format.element_type.dtype:  # No other dtype says "not yet packed".
        _check_rank("data", data.shape)
        format.data_shape(data.shape)
        data = quantizers.pack(data)
    if format.element_type.is_integer:  # Unsigned ones usually have a zero point, which would be misread as a sign.
        place, codes = checks.check_array("data", data, {format.dtype: None}, None)
    else:
        place, codes = _check_codes("data", data, format.dtype)
    _check_rank("data", codes.shape)
    return place, place.keep(codes)


def _check_scales(scales: Any, formats: list[Format], shape: tuple[int, ...], beside: Place) -> tuple[Format, Tensor]:
    """The first of the formats that the scales fit, and the scales."""
    dtype = formats[0].scale_dtype
    if dtype == FLOAT32:
        place, factors = checks.check_float32("scales", scales, None, beside)
    else:
        place, factors = _check_codes("scales", scales, dtype, beside)
    for format in formats:
        if factors.shape in (format.scale_shape(shape), _halved_scale_shape(format, shape)):
            return format, place.keep(factors)
    needed = " or ".join(dict.fromkeys(checks.show(format.scale_shape(shape) or ()) for format in formats))
    per_byte = formats[0].codes_per_byte
    packing = f", since data holds {shape[-1]} columns, {per_byte} to a byte" if per_byte > 1 else ""
    raise ValueError(f"scales has shape {checks.show(factors.shape)}; it must be {needed}{packing}")


def _check_global_scale(value: Any, format: Format, shape: tuple[int, ...], beside: Place) -> Tensor | None:
    needed = format.global_scale_shape(shape)
    if needed is None:
        if value is not None:
            raise ValueError(f"global_scale was given, but the format {format} has none; it must be None")
        return None
    wanted = f"a number or have shape {checks.show(needed)}, one for each {format.global_scale}"
    if value is None:
        raise ValueError(f"the format {format} needs global_scale; it must be {wanted}")
    if isinstance(value, Real | np.generic):
        return beside.copy_of(np.full(needed, value, FLOAT32))
    place, tensor = checks.check_float32("global_scale", value, None, beside)
    tensor, rank = place.keep(tensor), len(needed)
    if math.prod(tensor.shape) == 1:
        return tensor._replace(shape=needed, strides=(0,) * rank)
    if tensor.shape[:rank] == needed and math.prod(tensor.shape[rank:]) == 1:
        return tensor._replace(shape=needed, strides=tensor.strides[:rank])
    if rank == 1 and tensor.shape == (*needed, 2) and _halved_scale_shape(format, shape):  # Gate's and up's.
        return tensor
    raise ValueError(f"global_scale has shape {checks.show(tensor.shape)}; it must be {wanted}")


def _check_codes(name: str, array: Any, dtype: Any, beside: Place | None = None) -> Located:
    """An array of a type, or of its bits."""
    place, tensor = checks.check_array(
        name, array, dict.fromkeys([dtype, np.dtype(f"u{dtype.itemsize}")]), None, beside
    )
    return place, tensor._replace(dtype=dtype)


def _check_rank(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) not in (2, 3):
        raise ValueError(f"{name} has shape {checks.show(shape)}; it must be [rows, columns] or [E, rows, columns]")


def _halved_scale_shape(format: Format, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    if len(shape) != 3 or shape[1] % 2:
        return None
    experts, rows, columns = format.scale_shape((shape[0], shape[1] // 2, shape[2])) or shape
    return experts, 2 * rows, columns
