"""Comparing and digesting arrays by their bits. All NaNs count as one value."""

import hashlib
from typing import Any

import numpy as np

from numoe.arrays import to_numpy
from numoe.quantized import on_host


def canonical_bits(array: np.ndarray) -> np.ndarray:
    """The elements' bits as unsigned integers, with all ones for every NaN."""
    bits = np.ascontiguousarray(array).view(f"u{array.dtype.itemsize}").reshape(array.shape)
    with np.errstate(invalid="ignore"):  # Signalling NaNs.
        return np.where(array != array, np.iinfo(bits.dtype).max, bits)


def digest(array: Any) -> str:
    """Sixteen hexadecimal digits that stand for an array's dtype, shape and bits on any platform."""
    values = to_numpy(array)
    bits = canonical_bits(values)
    hasher = hashlib.sha256(f"{values.dtype.name} {list(values.shape)}\n".encode())
    hasher.update(bits.astype(bits.dtype.newbyteorder("<"), copy=False).tobytes())
    return hasher.hexdigest()[:16]


_PARTS = {"global scales": "global_scale", "scales": "scales", "zero points": "zero_points", "codes": "data"}


def assert_same_bits(actual: Any, expected: Any) -> None:
    """Raises AssertionError unless two arrays, or two `Quantized`, have the same shape, dtype and bits.

    NaNs must be in the same places, whatever their sign and payload; -0 differs from +0.
    """
    __tracebackhide__ = True
    if not (hasattr(actual, "scales") and hasattr(expected, "scales")):
        return _compare("elements", to_numpy(actual, "actual"), to_numpy(expected, "expected"))
    if actual.format != expected.format:
        raise AssertionError(f"the formats differ: {actual.format}, expected {expected.format}")
    ours, theirs = on_host(actual), on_host(expected)
    for name, part in _PARTS.items():
        if getattr(ours, part) is not None:
            _compare(name, getattr(ours, part), getattr(theirs, part))


def _compare(what: str, actual: np.ndarray, expected: np.ndarray) -> None:
    __tracebackhide__ = True
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        raise AssertionError(f"got {actual.dtype} {actual.shape}, expected {expected.dtype} {expected.shape}")
    actual_bits, expected_bits = canonical_bits(actual), canonical_bits(expected)
    differing = actual_bits != expected_bits
    if differing.any():
        first = np.unravel_index(differing.argmax(), differing.shape)
        raise AssertionError(
            f"{differing.sum()} of {differing.size} {what} differ; the first is at {[int(i) for i in first]}: "
            f"{actual[first]} ({actual_bits[first]:#x}), expected {expected[first]} ({expected_bits[first]:#x})"
        )
