"""Weights as the values that a tensor core multiplies, where it cannot take their codes and scales as they are."""

import numpy as np

from emulate.formats.elements import Element, element_named
from emulate.formats.quantizers import QuantizedArray, in_runs

_BF16 = element_named("bf16")


@np.errstate(all="ignore")
def decode_to_bf16(matrix: QuantizedArray, start: int, stop: int) -> np.ndarray:
    """Rows as (code - zero point) * block scale, rounded once to the nearest bf16, in a float32 array."""
    format, element = matrix.format, matrix.format.element_type
    values = matrix.unscaled_rows(start, stop)
    if format.block is None:
        return _nearest(values, _BF16)
    runs, scales = in_runs(values, matrix.row_scales(start, stop), format)
    smallest_code = 2.0 ** (element.min_exponent - element.mantissa_bits)
    if format.fits_bf16 and not (np.abs(scales) < 2.0**_BF16.min_exponent / smallest_code).any():
        runs *= scales  # Nothing needs rounding.
        return values
    return _nearest(runs * scales.astype(np.float64), _BF16).reshape(values.shape)


def _nearest(exact: np.ndarray, element: Element) -> np.ndarray:
    """A cast from float64 would go through float32, and round twice."""
    last_place = np.maximum(np.frexp(exact)[1] - 1, element.min_exponent) - element.mantissa_bits
    return np.ldexp(np.rint(np.ldexp(exact, -last_place)), last_place).astype(np.float32)
