"""The instructions whose bits a GPU need not share with the interpreter, and which of them a run met."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum


class Caveat(Enum):
    APPROXIMATE = "approximate instructions"
    FLOAT_ATOMIC = "floating-point atomics"
    FUSABLE = "sums and products that the assembler may fuse"


@dataclass(frozen=True)
class Run:
    """What a finished launch met. Each tuple lists opcodes that at least one thread ran."""

    ptx: str = field(repr=False)
    approximate: tuple[str, ...]
    float_atomics: tuple[str, ...]
    fusable: tuple[str, ...]

    @classmethod
    def of(cls, ptx: str, met: Collection[tuple[Caveat, str]]) -> "Run":
        approximate, atomics, unrounded = (tuple(sorted(op for kind, op in met if kind is each)) for each in Caveat)
        products = [opcode for opcode in unrounded if opcode.startswith("mul")]
        return cls(ptx, approximate, atomics, unrounded if 0 < len(products) < len(unrounded) else ())

    @property
    def exact(self) -> bool:
        """Whether it met none of them, so that a GPU gives the same bits unless blocks race on global memory."""
        return not (self.approximate or self.float_atomics or self.fusable)

    def __str__(self) -> str:
        lists = zip(Caveat, (self.approximate, self.float_atomics, self.fusable), strict=True)
        met = "; ".join(f"{kind.value} ({', '.join(opcodes)})" for kind, opcodes in lists if opcodes)
        return f"A GPU's bits may differ. The run met {met}." if met else "Every instruction met has defined bits."
