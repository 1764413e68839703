"""From float32 values to an element type's codes."""

from typing import Any

import numpy as np

from emulate.formats.elements import Element, Table, element_named
from emulate.formats.format import ROUNDINGS
from emulate.jit import compiled, helper

_NEAREST, _STOCHASTIC = ROUNDINGS.index("nearest"), ROUNDINGS.index("stochastic")
NO_NOISE = np.zeros((0, 0))


def noise_for(values: np.ndarray, seed: int) -> np.ndarray:
    """What stochastic rounding of a dense float32 matrix draws on."""
    noise = np.empty(values.shape)
    _draw_noise(values.view(np.uint32), np.uint64(seed), noise)
    return noise


def encode(values: np.ndarray, element: Element, rounding: str, noise: np.ndarray = NO_NOISE) -> np.ndarray:
    """The bits of each float32 value's code in a signed type, as unsigned integers."""
    codes = np.empty(values.shape, np.uint32)
    arrays = values.ravel(), noise.ravel(), codes.ravel(), ROUNDINGS.index(rounding)
    if isinstance(element, Table):
        rising, code_of = np.unique(element.values, return_index=True)
        _look_up(*arrays, rising, code_of.astype(np.uint32))
    else:
        # An integer is a float whose values are all subnormal.
        min_exponent = element.mantissa_bits if element.is_integer else element.min_exponent
        sign_bit = 0 if element.is_integer else 1 << (element.bits - 1)
        special = element.largest_code, element.largest_code + element.has_infinity, max(sign_bit - 1, 0)
        _encode(*arrays, element.mantissa_bits, min_exponent, *special, sign_bit)
    return codes.astype(element.raw_dtype)


def integers_near(values: np.ndarray, rounding: str, noise: np.ndarray = NO_NOISE) -> np.ndarray:
    """float32 values as int32, saturating at 24 bits. NaN becomes 0."""
    return encode(values, element_named("int24"), rounding, noise).view(np.int32)


@compiled
def _look_up(
    values: np.ndarray, noise: np.ndarray, codes: np.ndarray, rounding: int, rising: np.ndarray, code_of: np.ndarray
) -> None:
    for i in range(len(values)):
        value = np.float64(values[i]) if values[i] == values[i] else 0.0
        low, size = 0, len(rising)
        while size > 1:  # The last entry that is not above the value, or else the first.
            half = size >> 1
            low += half * (rising[np.uintp(low + half)] <= value)
            size -= half
        high = min(low + 1, len(rising) - 1)
        below, above = rising[low], rising[high]
        if rounding == _NEAREST:
            middle = (below + above) / 2
            rises = (value > middle) | ((value == middle) & (low & 1 == 1))
        elif rounding == _STOCHASTIC:
            rises = noise[i] * (above - below) < value - below
        else:
            rises = (value > below) & (abs(above) < abs(below))
        codes[i] = code_of[high if rises else low]


@compiled
def _encode(
    values: np.ndarray,
    noise: np.ndarray,
    codes: np.ndarray,
    rounding: int,
    mantissa_bits: int,
    min_exponent: int,
    largest_code: int,
    infinity_code: int,
    nan_code: int,
    sign_bit: int,
) -> None:
    """With no sign bit, negative codes are in two's complement."""
    for i in range(len(values)):
        bits = np.float64(values[i]).view(np.int64)
        magnitude = abs(np.float64(values[i]))
        exponent: Any = min(max(((bits >> 52) & 0x7FF) - 1023, min_exponent), 128)
        per_unit = np.int64((1023 + mantissa_bits - exponent) << 52).view(np.float64)
        # Codes rise with magnitude, so the value has an exact place between two of them.
        place = ((exponent - min_exponent) << mantissa_bits) + magnitude * per_unit
        whole = np.rint(place) if rounding == _NEAREST else np.floor(place)
        if rounding == _STOCHASTIC and noise[i] < place - whole:
            whole += 1
        code = np.int64(whole if whole < largest_code else largest_code)
        if magnitude == np.inf:
            code = np.int64(infinity_code)
        if bits < 0:
            code = code | sign_bit if sign_bit else -code
        codes[i] = code if magnitude == magnitude else nan_code


@helper
def _mix(x: Any) -> Any:
    """SplitMix64's output function."""
    x += np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@compiled
def _draw_noise(bits: np.ndarray, seed: np.uint64, noise: np.ndarray) -> None:
    """Uniform numbers in [0, 1) that depend on the seed, the row's float32 bits and the column, not on other rows."""
    for row in range(bits.shape[0]):
        key = _mix(seed)
        for column in range(bits.shape[1]):
            word = bits[row, column]
            is_nan = word & 0x7FFFFFFF > 0x7F800000  # Payloads differ between machines.
            key += _mix((np.uint64(column) << np.uint64(32)) | np.uint64(0x7FFFFFFF if is_nan else word))
        key = _mix(key)
        for column in range(bits.shape[1]):
            noise[row, column] = (_mix(key + np.uint64(column)) >> np.uint64(32)) * 2.0**-32
