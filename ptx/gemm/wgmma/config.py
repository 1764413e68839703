"""Hopper's warps and shared memory. This file needs no CUDA extra."""

from emulate.integers import ceil_div
from ptx.gemm.config import (
    FRAGMENT_ROWS,
    HEADER_BYTES,
    GemmConfig,
    Loader,
    TileShape,
    WarpRoles,
    float_scale_bytes,
    shared_layout,
    token_warps,
)
from ptx.gemm.decoders.table import decoder_entry
from ptx.gemm.spec import GemmSpec
from ptx.targets import Target

_WARPGROUP_ROWS = 64


def takes(spec: GemmSpec) -> bool:
    if spec.decoded:
        return decoder_entry(spec) is not None
    return spec.on_plain_tensor_cores and not spec.block_scaled


def configure(target: Target, spec: GemmSpec, shape: TileShape, loader: Loader) -> GemmConfig:
    """Each warpgroup has 64 rows of the M side. Where those are tokens, they meet two panels of weights."""
    end = HEADER_BYTES + spec.promoted * float_scale_bytes(spec, shape)
    fields = {"metadata_bytes": end}
    if decoder := decoder_entry(spec):  # Its scales are widened to bf16 pairs.
        scale_bytes = 4 * shape.columns * ceil_div(shape.depth, spec.block)
        fields = {"weight_scales": end, "metadata_bytes": end + scale_bytes, "tail_bytes": decoder.table_bytes}
    warps = WarpRoles(
        consumers=(shape.columns if shape.swap_ab else shape.rows) // FRAGMENT_ROWS,
        token_warps=token_warps(shape),
        helpers=1,  # The fence warp.
        registers=None if shape.swap_ab else (224, 32),
    )
    return GemmConfig(
        target=target,
        spec=spec,
        shape=shape,
        mainloop="wgmma",
        loader=loader,
        warps=warps,
        shared=shared_layout(spec, shape, **fields),
        panels=1 if shape.swap_ab else 2,
        permuted=not shape.swap_ab,
        chunk_rows=min(shape.rows, _WARPGROUP_ROWS),
        async_reads=True,
        maps_tokens=loader == "tma" and not shape.swap_ab,
        early_terms=not (spec.decoded and spec.weight_bits == 8 and shape.rows >= 32),
    )
