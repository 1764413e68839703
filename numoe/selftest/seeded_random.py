"""Random inputs that no version of NumPy and no platform can change, so that recorded results stay good."""

import hashlib
import math
from typing import Any

import numpy as np

from emulate.formats.elements import Element


class SeededRandom:
    def __init__(self, seed: object) -> None:
        self._seed, self._draws = seed, 0

    def integers(self, shape: tuple[int, ...], low: int, high: int) -> np.ndarray:
        """From low to high, both included."""
        self._draws += 1
        stream = hashlib.shake_128(f"{self._seed} {self._draws}".encode()).digest(4 * math.prod(shape))
        return (np.frombuffer(stream, "<u4").astype(np.int64) % (high - low + 1) + low).reshape(shape)

    def floats(self, shape: tuple[int, ...], element: Element, lowest: int, highest: int) -> np.ndarray:
        """Finite codes with exponents in a range, as far as the type has them. Those below its range are subnormal."""
        top, width = element.largest_code >> element.mantissa_bits, element.mantissa_bits
        binades = self.integers(shape, *(min(max(e - element.min_exponent + 1, 0), top) for e in (lowest, highest)))
        magnitudes = np.minimum(binades << width | self.integers(shape, 0, (1 << width) - 1), element.largest_code)
        signs = self.integers(shape, 0, 1) << element.bits - 1
        return (signs | magnitudes).astype(element.raw_dtype).view(element.dtype)

    def sprinkle(self, array: np.ndarray, values: Any, one_in: int) -> np.ndarray:
        """A copy with some elements replaced, each by any of the values."""
        choices = np.asarray(values).astype(array.dtype)
        replacements = choices[self.integers(array.shape, 0, len(choices) - 1)]
        return np.where(self.integers(array.shape, 1, one_in) == 1, replacements, array)
