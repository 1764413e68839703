"""The warps and shared memory of the `mma.sync` mainloop. This file needs no CUDA extra."""

from emulate.integers import ceil_div
from ptx.gemm.config import (
    FRAGMENT_ROWS,
    HEADER_BYTES,
    GemmConfig,
    Loader,
    TileShape,
    WarpRoles,
    scale_fields,
    shared_layout,
    token_warps,
)
from ptx.gemm.spec import GemmSpec
from ptx.targets import Target

ATOM_ROWS = 32  # Of scales. It is also a panel's width.


def takes(spec: GemmSpec) -> bool:
    return spec.weight_major == "K" and spec.on_plain_tensor_cores


def fragments_per_warp(shape: TileShape) -> int:
    """Along M."""
    return 2 if shape.rows > 64 else 1


def configure(target: Target, spec: GemmSpec, shape: TileShape, loader: Loader) -> GemmConfig:
    """A warp of a swap-AB tile has 16 rows of weights. One of a wide tile has 16 or 32 tokens and two panels."""
    panels = 1 if shape.swap_ab else ceil_div(shape.columns, ATOM_ROWS)
    fragments = (shape.columns if shape.swap_ab else shape.rows * panels // 2) // FRAGMENT_ROWS
    registers = None
    if fragments_per_warp(shape) > 1 and target.specific:
        registers = (192, 64) if spec.block_scaled else (200, 56)  # The producers also gather block scales.
    warps = WarpRoles(
        consumers=fragments // fragments_per_warp(shape), token_warps=token_warps(shape), registers=registers
    )
    return GemmConfig(
        target=target,
        spec=spec,
        shape=shape,
        mainloop="mma_sync",
        loader=loader,
        warps=warps,
        shared=shared_layout(spec, shape, **scale_fields(spec, shape, ATOM_ROWS, HEADER_BYTES)),
        panels=panels,
        permuted=not shape.swap_ab or spec.block_scaled,  # Block scales are packed once, for all tiles.
        chunk_rows=min(shape.rows, 64),
        async_reads=False,
        early_terms=shape.rows < 32 or not spec.promoted,
        atom_rows=ATOM_ROWS,
    )
