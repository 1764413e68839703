"""For each format that can be fuzzed, how coarsely an honest kernel may compute."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from emulate.formats import Format, resolve_format
from emulate.formats.ggml import TYPE_NAMES
from numoe.fuzzing.blueprint import BLOCK

_BF16 = np.dtype(ml_dtypes.bfloat16)
_POWERS_ONLY = ("float_scales", "negative_scales")


class Precision(NamedTuple):
    name: str
    operand: str  # The format of a lone GEMM's rows.
    bias: float  # How far results may lean one way on average. Saturation and flushing pull toward zero.
    sum_unit: float = 2.0**-11  # What one addition may lose, relative to the terms. Hopper's FP8 sums keep 13 bits.
    half: np.dtype = _BF16  # The 16-bit type of tokens, intermediates and results.
    lacks: tuple[str, ...] = ("smallest_scale",)  # Features that the format cannot express.

    @property
    def unit(self) -> float:
        """The largest relative error of a rounding to 16 bits."""
        return float(ml_dtypes.finfo(self.half).eps) / 2

    @property
    def activations(self) -> Format:
        """The coarsest format that activations may be rounded to."""
        return resolve_format(self.name, "activation")

    @property
    def row_multiple(self) -> int:
        """A row of weights holds a whole number of a GGUF type's blocks."""
        kind = resolve_format(self.name).block_type
        return kind.values if kind else 1

    @property
    def quantized(self) -> bool:
        return self.activations.block is not None


def block_of(format: Format) -> tuple[int, int]:
    """Formats without scales still get values that change from block to block."""
    return format.block or (BLOCK, BLOCK)


PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("fp8_block", "fp8_block", bias=2.0**-6),
        Precision("bf16", "bf16", bias=2.0**-10, sum_unit=2.0**-20),
        Precision("fp16", "fp16", bias=2.0**-13, sum_unit=2.0**-20, half=np.dtype(np.float16)),
        Precision("mxfp8", "mxfp8", bias=2.0**-5, lacks=_POWERS_ONLY),
        Precision("mxfp4", "mxfp8", bias=2.0**-2, lacks=_POWERS_ONLY),
        Precision("nvfp4", "nvfp4", bias=2.0**-3, lacks=("negative_scales", "smallest_scale")),
        *(Precision(name, name, bias=2.0**-10, sum_unit=2.0**-20) for name in TYPE_NAMES),
    )
}
