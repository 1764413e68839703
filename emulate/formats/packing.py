"""Codes of 1, 2 or 4 bits, several to a byte, with the first column in the lowest bits."""

from functools import cache

import numpy as np

from emulate.formats.elements import Element, element_named

_FP4 = element_named("e2m1")


def pack(codes: np.ndarray, bits: int = _FP4.bits) -> np.ndarray:
    """uint8, from codes that take a byte each."""
    fields, count = codes.view(np.uint8) & (1 << bits) - 1, 8 // bits
    data = fields[..., ::count].copy()
    for place in range(1, count):
        data |= fields[..., place::count] << place * bits
    return data


def unpack(data: np.ndarray, element: Element = _FP4) -> np.ndarray:
    """The inverse of `pack`, in the element's own dtype."""
    spare = 8 - element.bits
    at_top = np.stack([data << shift for shift in range(spare, -1, -element.bits)], axis=-1)
    codes = at_top.view(np.int8) >> spare if element.dtype == np.int8 else at_top >> spare  # The first extends a sign.
    return codes.reshape(*data.shape[:-1], data.shape[-1] * codes.shape[-1]).view(element.dtype)


def packed_values(data: np.ndarray, element: Element) -> np.ndarray:
    """What packed codes stand for, in a new dense float32 array."""
    return _values_of_each_byte(element).take(data, mode="wrap").view(np.float32)


@cache
def _values_of_each_byte(element: Element) -> np.ndarray:
    """Each item is all of a byte's float32 values, so that one look-up fetches them."""
    values = element.decode(unpack(np.arange(256, dtype=np.uint8), element))
    return values.view(f"V{values.nbytes // 256}")
