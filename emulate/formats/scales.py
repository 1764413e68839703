"""How a tensor's scales are chosen, and what their codes mean."""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from emulate.formats.format import Format
from emulate.formats.rounding import encode, integers_near

SMALLEST_SCALE = 2.0**-126  # Keeps an all-zero block's scale and its inverse finite.
SMALLEST_GLOBAL_SCALE = 2.0**-100  # Leaves room below it for a block's own scale.
ELEMENTS_AT_ONCE = 1 << 18
_E8M0_NAN = 0xFF
_E8M0_VALUES = np.append(np.ldexp(np.float32(1), np.arange(-127, 128)), np.float32(np.nan))


def scale_values(scales: np.ndarray, format: Format) -> np.ndarray:
    """Scales as float32. They may come as their bits."""
    if format.scale_type is None:
        return _E8M0_VALUES.take(scales.view(np.uint8))
    return format.scale_type.decode(scales.view(format.scale_dtype))


def smallest_scale(format: Format) -> float:
    """The least that the quantiser gives a block."""
    if (kind := format.scale_type) is None:
        return 2.0**-127
    floor = SMALLEST_SCALE / SMALLEST_GLOBAL_SCALE if format.global_scale else SMALLEST_SCALE
    return max(2.0 ** (kind.min_exponent - kind.mantissa_bits), floor)


def _magnitudes(values: np.ndarray) -> np.ndarray:
    """As integers, float32 magnitudes keep their order and NaN is the largest."""
    return np.abs(values).view(np.uint32)


@np.errstate(all="ignore")
def global_scales(x: np.ndarray, format: Format) -> np.ndarray:
    """One for each matrix of x [..., rows, columns], or each row."""
    largest = np.empty(x.shape[:-1], np.uint32)
    height = max(ELEMENTS_AT_ONCE // max(x.shape[-1], 1), 1)
    for matrix, start in product(np.ndindex(x.shape[:-2]), range(0, x.shape[-2], height)):
        band = (*matrix, slice(start, start + height))
        largest[band] = _magnitudes(x[band].astype(np.float32)).max(axis=1, initial=0)
    if format.global_scale == "matrix":
        largest = np.asarray(largest.max(axis=-1, initial=0))
    largest_scale = format.scale_type.largest if format.scale_type else 1
    ratio = largest.view(np.float32) / np.float32(format.top_code * largest_scale)
    return np.asarray(np.maximum(ratio, np.float32(SMALLEST_GLOBAL_SCALE)))


def block_scales(values: np.ndarray, format: Format, global_scale: Any) -> np.ndarray:
    """The scales of a float32 matrix. `global_scale` is a float32 number or column."""
    assert format.block is not None
    largest_code, rule = np.float32(format.top_code), format.scale_rule
    if callable(rule):
        return _rounded(_by_rule(values, format, rule) / global_scale, format, "nearest")
    if rule == "down" and format.scale == "e8m0":  # OCP's rule, which looks only at exponents.
        largest_code = np.ldexp(np.float32(0.5), np.frexp(largest_code)[1])
    if format.zero_point:  # Halved, since a range can overflow where its ends do not.
        above, below = _reach_above_zero(values, format.block), _reach_above_zero(-values, format.block)
        return _rounded((above / 2 + below / 2) / (largest_code / 2), format, rule)
    return _rounded(_largest_magnitudes(values, format.block) / (largest_code * global_scale), format, rule)


def block_zero_points(values: np.ndarray, format: Format, inverse_scales: np.ndarray) -> np.ndarray:
    """The code that stands for zero in each block of a float32 matrix, so that code 0 is near its least value."""
    assert format.block is not None
    steps_below_zero = integers_near(_reach_above_zero(-values, format.block) * inverse_scales, "nearest")
    return np.minimum(steps_below_zero, format.element_type.largest_code)


def _reach_above_zero(values: np.ndarray, block: tuple[int, int]) -> np.ndarray:
    return _largest_magnitudes(np.maximum(values, 0), block)


def _largest_magnitudes(values: np.ndarray, block: tuple[int, int]) -> np.ndarray:
    largest = _magnitudes(values)
    for axis in (1, 0):
        if block[axis] > 1:
            largest = np.maximum.reduceat(largest, np.arange(0, values.shape[axis], block[axis]), axis=axis)
    return largest.view(np.float32)


def _rounded(ideal: np.ndarray, format: Format, rule: Any) -> np.ndarray:
    size, kind = np.maximum(np.abs(ideal), np.float32(smallest_scale(format))), format.scale_type
    if kind is None:
        fraction, exponent = np.frexp(size)
        rises = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[rule]
        code = np.minimum(exponent + rises + 126, _E8M0_NAN - 1)
        return np.where(np.isfinite(size), code, _E8M0_NAN).astype(np.uint8).view(format.scale_dtype)
    signed = np.copysign(size, ideal)
    if format.scale == "float32":
        return signed
    signed[np.isinf(signed)] = np.nan  # Saturating would hide it.
    codes = encode(signed, kind, "nearest" if rule == "nearest" else "toward_zero")
    if rule == "up":
        codes += (kind.decode(codes.view(kind.dtype)) < size) & (codes < kind.largest_code)
    return codes.view(kind.dtype)


def _by_rule(values: np.ndarray, format: Format, rule: Callable[[np.ndarray], Any]) -> np.ndarray:
    """Calls a user's rule on the whole blocks, and on each kind of partial block."""
    assert format.block is not None
    scales = np.empty(format.scale_shape(values.shape) or (), np.float32)
    for (rows, down, height), (columns, across, width) in product(*map(_runs, values.shape, format.block)):
        part = values[rows, columns]
        blocks = (
            part.reshape(-1, height, part.shape[1] // width, width).swapaxes(1, 2).copy().reshape(-1, height * width)
        )
        finite = np.isfinite(blocks).all(axis=1)
        blocks[~finite] = 0
        chosen = np.asarray(rule(blocks))
        if chosen.shape not in ((len(blocks),), (len(blocks), 1)) or chosen.dtype.kind in "OUSc":
            raise ValueError(
                f"scale_rule returned {chosen.dtype} of shape {list(chosen.shape)} for blocks of shape "
                f"{list(blocks.shape)}; it must return one number for each block, [{len(blocks)}]"
            )
        chosen = chosen.ravel().astype(np.float32)
        if not np.isfinite(chosen[blocks.any(axis=1)]).all():
            raise ValueError("scale_rule returned NaN or infinity for a finite block; scales must be finite in float32")
        if format.scale == "e8m0" and (chosen < 0).any():
            raise ValueError("scale_rule returned a negative scale, and e8m0 has no sign")
        chosen[~np.isfinite(chosen)] = 0  # A rule may divide by a block of zeros.
        scales[down, across] = np.where(finite, chosen, np.nan).reshape(scales[down, across].shape)
    return scales


def _runs(size: int, side: int) -> list[tuple[slice, slice, int]]:
    """Along one axis: the elements, the blocks and the blocks' side, of the whole blocks and of the partial one."""
    whole, rest = divmod(size, side)
    runs = [(slice(whole * side), slice(whole), side)] if whole else []
    return runs + ([(slice(whole * side, None), slice(whole, None), rest)] if rest else [])
