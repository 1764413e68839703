"""What kernels are written with: inline PTX, device functions, and tuples of registers.

All of the kernels' use of llvmlite and of Numba's extension interface is in this package.
"""

from ptx.language.operations import (
    Operation,
    b16,
    b32,
    b64,
    device_function,
    f32,
    instruction,
    nothing,
    pred,
    registers,
)
from ptx.language.scalars import bits_of, float32, from_bits, int32, int64, select, shared_memory
from ptx.language.targeting import only_where
from ptx.language.tuples import (
    Floats,
    Whole,
    Words,
    arrangement,
    each,
    evens,
    flatten,
    fold,
    in_groups_of,
    odds,
    only_value,
    repeated,
    stretched,
)

__all__ = [
    "Floats",
    "Operation",
    "Whole",
    "Words",
    "arrangement",
    "b16",
    "b32",
    "b64",
    "bits_of",
    "device_function",
    "each",
    "evens",
    "f32",
    "flatten",
    "float32",
    "fold",
    "from_bits",
    "in_groups_of",
    "instruction",
    "int32",
    "int64",
    "nothing",
    "odds",
    "only_value",
    "only_where",
    "pred",
    "registers",
    "repeated",
    "select",
    "shared_memory",
    "stretched",
]
