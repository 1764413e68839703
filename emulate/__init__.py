"""What the bits must be: number formats, tensor-core arithmetic and a twin of each kernel, on any CPU."""

from emulate.accumulators import Accumulator
from emulate.sums.tensor_cores import mma

__all__ = ["Accumulator", "mma"]
