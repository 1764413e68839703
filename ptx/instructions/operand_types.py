"""What one tensor-core instruction multiplies. This file needs no CUDA extra."""

from typing import NamedTuple

STEP_BYTES = 32  # Of K, in one instruction of any tensor core.
SWIZZLE_BITS = 7
SWIZZLE_BYTES = 1 << SWIZZLE_BITS  # Of one row of an operand's tile in shared memory.
STEPS = tuple(range(SWIZZLE_BYTES // STEP_BYTES))


def ptx_type(element: str) -> str:
    """PTX's name for one of the emulator's elements."""
    return element.replace("fp", "f")


class OperandTypes(NamedTuple):
    """Elements as the emulator names them. With a `scale`, the instruction applies one for each `span` of K."""

    a: str
    b: str
    scale: str | None = None
    span: int = 0

    @property
    def depth(self) -> int:
        """The elements of K in one instruction. FP4 beside FP8 takes a byte each."""
        bits = 16 if self.a in ("bf16", "fp16") else 4 if self.a == self.b == "e2m1" else 8
        return 8 * STEP_BYTES // bits

    @property
    def dense_fp4(self) -> bool:
        return self.depth > STEP_BYTES

    @property
    def step_scales(self) -> int:
        """The block scales that one instruction takes for each row."""
        return self.depth // self.span if self.scale else 0

    @property
    def kind(self) -> str:
        if self.scale is None:
            return "f8f6f4" if self.depth == STEP_BYTES else "f16"
        if not self.dense_fp4:
            return "mxf8f6f4"
        return "mxf4" if self.scale == "e8m0" else "mxf4nvf4"
