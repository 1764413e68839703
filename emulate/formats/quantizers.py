"""From floats to a format's codes and scales, and back."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from emulate.formats import Format
from emulate.formats.elements import element_named
from emulate.formats.rounding import NO_NOISE, encode, noise_for
from emulate.formats.scales import ELEMENTS_AT_ONCE, SMALLEST_SCALE, block_scales, global_scales, scale_values
from emulate.jit import run_jobs

__all__ = ["SMALLEST_SCALE", "Encoded", "code_values", "dequantize", "pack", "quantize", "scale_values", "unpack"]


class Encoded(NamedTuple):
    """A [..., rows, columns] tensor in a format: its codes and, if the format has them, its scales."""

    data: np.ndarray
    scales: np.ndarray | None
    format: Format
    global_scale: np.ndarray | None = None  # float32, one for each matrix or each row.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.format.tensor_shape(self.data.shape)

    def matrix(self, index: Any) -> "Encoded":
        """A view of one matrix."""
        parts = (self.data, self.scales, self.global_scale)
        data, scales, global_scale = (None if part is None else part[(*np.index_exp[index], ...)] for part in parts)
        return Encoded(data, scales, self.format, global_scale)  # type: ignore[arg-type]

    def rows(self, start: int, stop: int) -> "Encoded":
        """A view of some rows of a matrix, from the start of a block on."""
        format, scales, global_scale = self.format, self.scales, self.global_scale
        if scales is not None and format.block is not None:
            scales = scales[start // format.block[0] : -(-stop // format.block[0])]
        if global_scale is not None and format.global_scale == "row":
            global_scale = global_scale[start:stop]
        return Encoded(self.data[start:stop], scales, format, global_scale)


def pack(codes: np.ndarray) -> np.ndarray:
    """FP4 codes, from one to a byte to two."""
    nibbles = codes.view(np.uint8)
    return nibbles[..., 0::2] & 0xF | nibbles[..., 1::2] << 4


def unpack(data: np.ndarray) -> np.ndarray:
    """The inverse of `pack`, as ml_dtypes' FP4."""
    nibbles = np.stack([data & 0xF, data >> 4], axis=-1)
    return nibbles.reshape(*data.shape[:-1], 2 * data.shape[-1]).view(element_named("e2m1").dtype)


_FP4_PAIRS = element_named("e2m1").decode(unpack(np.arange(256, dtype=np.uint8))).view(np.uint64)


def code_values(data: np.ndarray, format: Format) -> np.ndarray:
    """What stored codes mean before any scale, in a new dense float32 array."""
    if format.block_type:
        return format.block_type.decode(data)
    return _FP4_PAIRS.take(data, mode="wrap").view(np.float32) if format.packed else format.element_type.decode(data)


def quantize(x: np.ndarray, format: Format) -> Encoded:
    """Quantises [..., rows, columns]. Blocks start anew in each matrix."""
    scale_shape = format.scale_shape(x.shape)
    result = Encoded(
        np.empty(format.data_shape(x.shape), format.dtype),
        None if scale_shape is None else np.empty(scale_shape, format.scale_dtype),
        format,
        global_scales(x, format) if format.global_scale else None,
    )
    if x.size:
        run_jobs([partial(_quantize_band, x[rows], band) for rows, band in _bands(result)], work=32 * x.size)
    return result


@np.errstate(all="ignore")
def dequantize(encoded: Encoded, dtype: Any = np.float32) -> np.ndarray:
    """Each code times its scale, times the global scale. In float64 if that is the dtype, else in float32."""
    values = np.empty(encoded.shape, dtype)
    for rows, band in _bands(encoded):
        decoded = code_values(band.data, band.format).astype(
            np.float64 if values.itemsize == 8 else np.float32, copy=False
        )
        if band.scales is not None:
            decoded = decoded * _spread(scale_values(band.scales, band.format), band.format, decoded.shape)
        values[rows] = decoded if band.global_scale is None else decoded * band.global_scale[..., None]
    return values


def _bands(encoded: Encoded) -> Iterator[tuple[tuple[Any, ...], Encoded]]:
    """Bands of whole blocks, small enough to stay in the CPU's cache, each with its index into the tensor."""
    *matrices, rows, columns = encoded.shape
    side = encoded.format.block[0] if encoded.format.block else 1
    height = side * max(1, ELEMENTS_AT_ONCE // (side * max(1, columns)))
    for index in np.ndindex(*matrices):
        matrix = encoded.matrix(index)
        for start in range(0, rows, height):
            yield (*index, slice(start, start + height)), matrix.rows(start, start + height)


def _spread(per_block: np.ndarray, format: Format, shape: tuple[int, ...]) -> np.ndarray:
    assert format.block is not None
    (height, width), (rows, columns) = format.block, shape
    return per_block.repeat(min(width, columns), axis=1)[:, :columns].repeat(min(height, rows), axis=0)[:rows]


@np.errstate(all="ignore")
def _quantize_band(x: np.ndarray, target: Encoded) -> None:
    values, format = np.array(x, np.float32, order="C"), target.format
    if format.block_type:
        target.data[...] = format.block_type.encode(values)
        return
    noise = noise_for(values, format.seed) if format.rounding == "stochastic" else NO_NOISE
    if target.scales is not None:
        global_scale = np.float32(1) if target.global_scale is None else target.global_scale[..., None]
        target.scales[...] = block_scales(values, format, global_scale)
        values *= _spread(1 / (scale_values(target.scales, format) * global_scale), format, values.shape)
    codes = encode(values, format.element_type, format.rounding, noise)
    target.data.view(codes.dtype)[...] = pack(codes) if format.packed else codes
