"""Hopper's tiles."""

from dataclasses import dataclass
from typing import NamedTuple

from ptx.gemm.tiling import Tiling


class Decoding(NamedTuple):
    """Weights that are multiplied by their block scales, into bf16, before they meet the tokens."""

    element: str  # "e4m3" or "e2m1"
    block: int
    scale: str  # "e8m0" or "e4m3"


@dataclass(frozen=True)
class HopperTiling(Tiling):
    """Each warpgroup has 64 rows of the M side. Where those are tokens, they meet two panels of 128 weight rows."""

    arch = "sm_90"

    decoding: Decoding | None = None  # Only for swapped tiles of one slice.

    @property
    def spread(self) -> int:
        return 1 if self.decoding is None else 4 if self.decoding.element == "e2m1" else 2

    @property
    def loads_ahead(self) -> bool:
        return self.rows < 32 or self.decoding is None or self.decoding.element != "e4m3"

    @property
    def maps_tokens(self) -> bool:
        return not self.swapped

    @property
    def block_scales(self) -> int:
        """How many a stage holds for each row of decoded weights."""
        return 0 if self.decoding is None else self.stage_depth // 2 // self.decoding.block

    @property
    def block_scales_offset(self) -> int:
        return super().side_bytes

    @property
    def side_bytes(self) -> int:
        return self.block_scales_offset + 4 * self.block_scales * self.columns

    @property
    def table_bytes(self) -> int:
        """FP4 is decoded by a table after the ring, with a word for each byte in each of the 32 banks."""
        return 256 * 32 * 4 if self.decoding and self.decoding.element == "e2m1" else 0

    @property
    def shared_bytes(self) -> int:
        return self.ring_bytes + self.table_bytes
