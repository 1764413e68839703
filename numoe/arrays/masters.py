"""Quantised weights are a snapshot until a backward pass reaches their master. From then on they follow it."""

import sys
from collections.abc import Callable

from numoe.arrays.sources import Source, Watch
from numoe.arrays.stored import StoredArray, StoredMatrix, Training
from numoe.arrays.tensor import Tensor

Quantizer = Callable[[StoredArray], StoredMatrix]


def quantized_with_master(floats: StoredArray, quantize: Quantizer) -> StoredMatrix:
    """The result has a master only if autograd follows the floats, and then it keeps them alive as a graph would."""
    matrix, source = quantize(floats), floats.source
    if getattr(source.array, "requires_grad", False) and sys.modules["torch"].is_grad_enabled():
        floats = floats.of_source(_Unheld(source.name, source.array))
        following = _Following(floats, quantize, matrix)
        matrix.master, matrix.training = floats, following
        for each in matrix.sources:
            each.catch_up = following.catch_up
    return matrix


class _Unheld(Source):
    """It lets go of memory that the array has left, as a parameter does when its module is moved."""

    def _settle(self, tensor: Tensor) -> None:
        self.is_copy, self.tensor = False, tensor


class _Following(Training):
    def __init__(self, floats: StoredArray, quantize: Quantizer, matrix: StoredMatrix) -> None:
        self._floats, self._quantize, self._place = floats, quantize, matrix.place
        self._targets = [array.locate() for array in matrix.arrays]
        self._watch, self._updates = Watch([floats.source]), 0

    def begin(self) -> None:
        if not self.has_begun and self._watch.changed():
            raise RuntimeError(
                f"{self._floats.source.name} has changed since it was quantised, so the forward pass used its old "
                "values; quantise it again before you train it"
            )
        super().begin()

    def catch_up(self) -> int:
        """The new codes go into the old memory, which prepared launches read."""
        if self.has_begun and self._watch.changed():
            for target, array in zip(self._targets, self._quantize(self._floats).arrays, strict=True):
                self._place.assign(target, array.locate())
            self._watch = Watch([self._floats.source])
            self._updates += 1
        return self._updates
