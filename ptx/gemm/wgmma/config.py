"""Hopper's warps and shared memory. This file needs no CUDA extra."""

from ptx.gemm.config import (
    FRAGMENT_ROWS,
    HEADER_BYTES,
    PAIR_BYTES,
    TILE_ALIGNMENT,
    GemmConfig,
    Loader,
    TileShape,
    WarpRoles,
    decodes_in_place,
    float_scale_bytes,
    shared_layout,
    token_warps,
)
from ptx.gemm.spec import GemmSpec
from ptx.targets import Target

_WARPGROUP_ROWS = 64
_DECODING_WARPS = 5  # With the token warps and the weight warp, they make two warpgroups.
_FEWEST_TOKEN_WARPS = 2  # Together they copy the eight rows that a swizzle spans, and leave registers for decoding.


def takes(spec: GemmSpec) -> bool:
    if spec.decoded:
        return spec.tokens == spec.weights and spec.promoted == spec.token_block_scales == (spec.tokens == "e4m3")
    return spec.on_plain_tensor_cores and not spec.block_scaled


def _registers(spec: GemmSpec, shape: TileShape) -> tuple[int, int] | None:
    """For tiles with many sums, by how many warpgroups share them."""
    if not shape.swap_ab:
        return (216, 40) if spec.decoded or spec.ragged == "K" else (224, 32)  # Those ask more of the producers.
    warpgroups = shape.columns // (_WARPGROUP_ROWS * shape.fragments)
    return {2: (216, 40), 3: (136, 32)}.get(warpgroups) if shape.fragments * shape.rows > 64 else None


def configure(target: Target, spec: GemmSpec, shape: TileShape, loader: Loader) -> GemmConfig:
    """Each warpgroup has 64 rows of the M side. Where those are tokens, they meet two panels of weights."""
    metadata_bytes = HEADER_BYTES + spec.token_block_scales * float_scale_bytes(spec, shape)
    metadata_bytes += PAIR_BYTES * (spec.cluster > 1)
    tail = {"tail_bytes": spec.packing.table_bytes if spec.packing else 0}
    if shape.epilogue_bytes:
        tail = {"tail_bytes": shape.epilogue_bytes, "tail_alignment": TILE_ALIGNMENT}
    in_place = decodes_in_place(spec, shape)
    warps = WarpRoles(
        consumers=(shape.columns if shape.swap_ab else shape.rows) // (FRAGMENT_ROWS * shape.fragments),
        token_warps=_FEWEST_TOKEN_WARPS if shape.by_warp or in_place else token_warps(shape),
        helpers=_DECODING_WARPS if in_place else int(not shape.by_warp),  # Else one is the fence warp.
        registers=_registers(spec, shape),
    )
    return GemmConfig(
        target=target,
        spec=spec,
        shape=shape,
        mainloop="wgmma",
        loader=loader,
        warps=warps,
        shared=shared_layout(spec, shape, metadata_bytes=metadata_bytes, **tail),
        panels=1 if shape.swap_ab else 2,
        permuted=not shape.swap_ab and spec.weight_major == "K",
        chunk_rows=shape.rows if in_place else min(shape.row_step, _WARPGROUP_ROWS),
        async_reads=not shape.by_warp,
        maps_tokens=loader == "tma" and not shape.swap_ab and not in_place,
        early_terms=warps.registers is None and shape.row_step == shape.rows,
    )
