"""The warps, shared memory and tensor memory of sm_100. This file needs no CUDA extra."""

from dataclasses import dataclass

from emulate.integers import ceil_div
from ptx.gemm.config import (
    FRAGMENT_ROWS,
    PANEL_SCALES,
    GemmConfig,
    Loader,
    TileShape,
    WarpRoles,
    scale_fields,
    scale_words,
    shared_layout,
    token_warps,
)
from ptx.gemm.spec import GemmSpec
from ptx.static import Static
from ptx.targets import Target

ATOM_ROWS = 128
ATOM_COLUMNS = 4  # Of tensor memory, for a word of scales of each of an atom's rows.
ACCUMULATOR_METADATA_BYTES = PANEL_SCALES  # An accumulator has a stage's barriers and tile, but no scales.
_FIRST_ATOM = 128  # In the metadata. `tcgen05.cp` needs that alignment.
_COLUMNS = 512
_MOST_ACCUMULATORS = 4
_ALLOCATION_BYTES = 16  # Of shared memory, for the word that says where the block's tensor memory is.


@dataclass(frozen=True)
class TensorMemoryLayout(Static):
    """A ring of accumulators [m, n], each for one panel, and after them one stage's block scales."""

    m: int
    n: int
    scale_columns: int

    @classmethod
    def of(cls, spec: GemmSpec, shape: TileShape) -> "TensorMemoryLayout":
        m, n = (shape.columns, shape.rows) if shape.swap_ab else (shape.rows, ceil_div(shape.columns, 2))
        atoms = ceil_div(shape.rows, ATOM_ROWS) + ceil_div(shape.columns, ATOM_ROWS)
        return cls(m, n, ATOM_COLUMNS * scale_words(spec, shape) * atoms)

    @property
    def accumulators(self) -> int:
        return max(min((_COLUMNS - self.scale_columns) // self.n, _MOST_ACCUMULATORS), 0)

    @property
    def first_scales(self) -> int:
        return self.accumulators * self.n

    @property
    def columns(self) -> int:
        """An allocation is a power of two."""
        return 1 << (self.first_scales + self.scale_columns - 1).bit_length()

    @property
    def metadata_bytes(self) -> int:
        return self.accumulators * ACCUMULATOR_METADATA_BYTES


def takes(spec: GemmSpec) -> bool:
    return spec.weight_major == "K" and spec.on_plain_tensor_cores


def configure(target: Target, spec: GemmSpec, shape: TileShape, loader: Loader) -> GemmConfig:
    """One instruction takes the whole M side, which is 128 rows or, without block scales, 64."""
    memory = TensorMemoryLayout.of(spec, shape)
    tail_bytes = memory.metadata_bytes + _ALLOCATION_BYTES
    warps = WarpRoles(
        consumers=memory.m // FRAGMENT_ROWS,
        token_warps=token_warps(shape),
        helpers=2,  # The fence warp and the issuer.
        registers=None if shape.swap_ab else (224, 32),
    )
    return GemmConfig(
        target=target,
        spec=spec,
        shape=shape,
        mainloop="tcgen05",
        loader=loader,
        warps=warps,
        shared=shared_layout(spec, shape, tail_bytes=tail_bytes, **scale_fields(spec, shape, ATOM_ROWS, _FIRST_ATOM)),
        panels=1 if shape.swap_ab else 2,
        permuted=not shape.swap_ab or spec.block_scaled,  # Block scales are packed once, for all tiles.
        chunk_rows=shape.rows,
        async_reads=True,
        atom_rows=ATOM_ROWS,
    )
