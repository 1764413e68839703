"""A matrix of a checkpoint, before and after its tensors have been checked."""

from collections.abc import Callable
from typing import NamedTuple

from emulate.formats import Format
from emulate.formats.quantizers import QuantizedArray
from numoe.checkpoints.declarations import Declarations
from numoe.checkpoints.files import Checkpoint, Stored


class Wanted(NamedTuple):
    """What should be a [..., rows, columns] matrix."""

    name: str
    shape: tuple[int, ...]
    declarations: Declarations
    halves: bool = False  # Whether it is gate and up together.
    transposed: bool = False  # Whether it is [in, out] unless quantised.


class FileMatrix(NamedTuple):
    """One matrix, or one for each expert, that has not been read yet."""

    format: Format
    tensors: tuple[Stored | None, ...]  # None for an optional one that is absent.
    decode: Callable[..., QuantizedArray]  # From one matrix's part of each tensor.
    needs_bf16_activations: bool = False

    def part(self, expert: int) -> "FileMatrix":
        return self._replace(tensors=tuple(tensor and tensor.part(expert) for tensor in self.tensors))

    def read(self, checkpoint: Checkpoint) -> QuantizedArray:
        return self.decode(*(tensor and checkpoint.read(tensor) for tensor in self.tensors))
