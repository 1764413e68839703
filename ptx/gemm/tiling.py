"""The shape of a tile, and the threads and shared memory that follow from it. Each architecture adds its own part."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from ptx.device import SHARED_BYTES
from ptx.tensor_map import TensorMap

SLICE_BYTES = 128  # Of K: one swizzled row, and for FP8 one scale block.
BAND = 16  # A warp's fragment of sums has this many rows of the M side.
_RESERVED_BYTES = 1024  # Of shared memory, by the driver, for each block.

# Beside its operands each stage has these, at these offsets.
LANDED_BARRIER, FULL_BARRIER, EMPTY_BARRIER = 0, 8, 16
EXPERT, TICKET, HEADER, WEIGHT_SCALES, TOKEN_SCALES = 24, 28, 32, 48, 64


@dataclass(frozen=True)
class Tiling:
    """A stage holds `slices` slices of K, each `columns` weight rows and `rows` token rows.

    A swapped tile has its weights on the M side of the product and its tokens on the N side, which can be narrow.
    The other kind has its weight rows in panels, which in a gated GEMM come from gate and up in turn.
    """

    arch: ClassVar[str]
    relayed: ClassVar[bool] = True  # Whether the tensor cores read shared memory, and so need a proxy fence.

    rows: int
    columns: int
    slices: int
    stages: int
    swapped: bool
    resident: int = 1  # Blocks on a multiprocessor.

    @property
    def panels(self) -> int:
        return 1 if self.swapped else 2

    @property
    def panel_columns(self) -> int:
        return self.columns // self.panels

    @property
    def permuted(self) -> bool:
        """Whether weight rows lie in shared memory as `layout.weight_row` says."""
        return not self.swapped

    @property
    def padded(self) -> bool:
        """Whether FP4 weights take a byte each in shared memory."""
        return False

    @property
    def scales_tokens(self) -> bool:
        """Whether each token has a global scale."""
        return False

    @property
    def loads_ahead(self) -> bool:
        """Whether a swapped tile has the registers to hold its global scales and biases while it sums."""
        return True

    @property
    def share_rows(self) -> int:
        """Tokens are loaded in shares. One that a short tile does not reach is left as it is."""
        return min(self.rows, 64)

    @property
    def maps_tokens(self) -> bool:
        """Whether a full tile of tokens in order comes by TMA, which takes less power than gathering it."""
        return False

    @property
    def consumer_warps(self) -> int:
        return (self.columns if self.swapped else self.rows) // BAND

    @property
    def token_warps(self) -> int:
        return min(self.rows // 4, 4)

    @property
    def helper_warps(self) -> int:
        """One sends for weights and one relays."""
        return 2

    @property
    def registers(self) -> tuple[int, int] | None:
        """Of a consumer's thread and of any other, if they change hands."""
        return None if self.swapped else (224, 32)

    @property
    def threads(self) -> int:
        """Registers change hands only between whole warpgroups."""
        return 32 * (self.consumer_warps + self.token_warps + (4 if self.registers else self.helper_warps))

    @property
    def weight_bytes(self) -> int:
        return self.slices * self.columns * SLICE_BYTES

    @property
    def operand_bytes(self) -> int:
        return self.weight_bytes + self.rows * self.stage_depth

    @property
    def spread(self) -> int:
        """The bytes of a token that meet one byte of weights in shared memory."""
        return 1

    @property
    def stage_depth(self) -> int:
        """The bytes of each token in a stage."""
        return self.slices * self.spread * SLICE_BYTES

    @property
    def side_bytes(self) -> int:
        return TOKEN_SCALES + 4 * self.slices * self.rows

    @property
    def ring_bytes(self) -> int:
        return self.stages * (self.operand_bytes + self.side_bytes)

    @property
    def shared_bytes(self) -> int:
        return self.ring_bytes

    def deepest(self) -> Self:
        """With as many stages as fit."""
        room = (SHARED_BYTES[self.arch] + _RESERVED_BYTES) // self.resident - _RESERVED_BYTES
        room -= self.shared_bytes - self.ring_bytes
        return replace(self, stages=room // (self.operand_bytes + self.side_bytes))

    def column_tiles(self, columns: int, gated: bool) -> int:
        panels = -(-columns // self.panel_columns) * (2 if gated else 1)
        return -(-panels // self.panels)

    def token_map(self, address: int, base: int | None, rows: int, row_bytes: int, stride: int) -> TensorMap:
        return TensorMap(address, 1, (row_bytes, rows), (stride,), (SLICE_BYTES, self.rows), 128, base=base)

    def weight_map(
        self, address: int, dtype: np.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> tuple[TensorMap, int]:
        """The map of weights [E, N, K], and the distance between experts on its last axis."""
        (experts, columns, depth), (expert_stride, row_stride, _) = shape, strides
        row_bytes, box_bytes = depth * dtype.itemsize, SLICE_BYTES >> self.padded
        if self.padded:  # TMA spreads only whole boxes, so such rows are followed by zeros.
            row_bytes += -row_bytes % box_bytes
        if not self.permuted:
            box = (box_bytes, self.panel_columns, 1)
            return TensorMap(address, 1, (row_bytes, columns, experts), (row_stride, expert_stride), box, 128), 1
        # A thread's sums are for columns 8j + 2q + b, q being its place in a quad. Loading weight row 8q + 2j + b of
        # each 32 there gives it 8 neighbouring columns, which it stores with one instruction and no shared memory.
        pitch = expert_stride // (32 * row_stride)
        extents = (row_bytes, 2, 4, 4, (experts - 1) * pitch + columns // 32)
        steps = tuple(rows * row_stride for rows in (1, 8, 2, 32))
        sides = (box_bytes, 2, 4, 4, self.panel_columns // 32)
        return TensorMap(address, 1, extents, steps, sides, 128, self.padded), pitch
