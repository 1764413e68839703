"""The tiles that each mainloop offers, under the names that `tactic=` takes."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ptx.gemm.config import GemmConfig, Loader, TileShape
from ptx.gemm.decoders.packing import SLAB, Packing
from ptx.gemm.mainloops import configure, mainloop_for, with_most_stages
from ptx.gemm.spec import GemmSpec
from ptx.targets import Target

_AS_MANY_AS_FIT = 0  # Stages.
_SLAB_BYTES_OF_SMALL_CODES = 112  # Of a row: codes of 6 bits, and their header.
_DECODED_IN_PAIRS = "int4", "e2m1"  # Of bf16, where other families go through float32.
_FEW_ROUTER_TOKENS = 128
SCRATCH = "scratch"
_EPILOGUE_BYTES = 32 * 1024  # All that four stages of the wide tile leave.
_TRIED_ON_HOPPER = "unsorted", "narrow16", "wide"


class Tactic(NamedTuple):
    name: str
    config: GemmConfig
    sorts: bool = True  # If not, each slot is a group of one row.
    decodes_first: bool = False  # Whether the weights are decoded into scratch, for a configuration that takes bf16.
    computes_tokens: bool = False  # Whether its GEMMs quantise and activate their own rows, where each tile has one.
    for_short_groups: GemmConfig | None = None  # A second launch takes the groups that fit in one tile of this.
    by_default: bool = True  # If not, it runs only where it is forced or tuned.


def _swapped(rows: int, columns: int, depth: int, blocks_per_sm: int = 1, stages: int = _AS_MANY_AS_FIT) -> TileShape:
    return TileShape(rows, columns, depth, swap_ab=True, stages=stages, blocks_per_sm=blocks_per_sm)


def _wide(rows: int, columns: int, depth: int, stages: int = _AS_MANY_AS_FIT) -> TileShape:
    return TileShape(rows, columns, depth, swap_ab=False, stages=stages)


def _wgmma_tiles(spec: GemmSpec) -> dict[str, TileShape]:
    """With two blocks on a multiprocessor, the next GEMM fetches its first weights while the last tiles still run."""
    k_block = spec.k_block
    if spec.packing:
        return _tiles_decoding_to_fp8(spec.packing) if spec.promoted else _tiles_decoding_to_bf16(spec.packing)
    return {
        "unsorted": _swapped(8, 64, 4 * k_block, blocks_per_sm=2, stages=3),
        "unsorted_deep": _swapped(8, 64, 4 * k_block, stages=6),
        "narrow8": _swapped(8, 64, 4 * k_block, blocks_per_sm=2, stages=3),
        "narrow16": _swapped(16, 64, 4 * k_block, stages=5),
        "narrow32": _swapped(32, 64, 2 * k_block, blocks_per_sm=2, stages=4),
        "wide": _hopper_wide(k_block),
    }


def _hopper_wide(k_block: int) -> TileShape:
    return replace(_wide(128, 256, k_block, stages=4), epilogue_bytes=_EPILOGUE_BYTES)


def _narrowest_decoding_tiles(packing: Packing, by_warp: bool) -> dict[str, TileShape]:
    """Only the M side comes from registers, so they have swap-AB. Many warps hide each other's waits."""
    depth = _decoding_depth(packing)
    narrowest = replace(_swapped(8, 64, depth, blocks_per_sm=3), by_warp=by_warp)
    deepest = replace(_swapped(8, 64, 2 * depth, blocks_per_sm=2), by_warp=by_warp)
    return {"unsorted": narrowest, "unsorted_deep": deepest, "narrow8": narrowest, "narrow8_deep": deepest}


def _decoding_depth(packing: Packing) -> int:
    """Wider codes get shallower stages, so that as many fit."""
    return 2 * SLAB if packing.row_bytes <= _SLAB_BYTES_OF_SMALL_CODES else SLAB


def _tiles_decoding_to_bf16(packing: Packing) -> dict[str, TileShape]:
    narrow48 = replace(_swapped(48, 256, SLAB), fragments=2, row_step=16)
    narrow = replace(_swapped(16, 128, _decoding_depth(packing), blocks_per_sm=2), by_warp=True)
    narrow32 = replace(narrow, rows=32, row_step=8)
    holds_32 = packing.family in _DECODED_IN_PAIRS  # Other decoders leave no registers for 32 tokens' sums.
    return _narrowest_decoding_tiles(packing, by_warp=True) | {
        "narrow16": narrow32 if holds_32 else narrow,
        "narrow32": narrow32 if holds_32 else narrow48,
        "narrow48": narrow48,
        "wide": replace(narrow48, rows=_most_tokens(packing)),
    }


def _tiles_decoding_to_fp8(packing: Packing) -> dict[str, TileShape]:
    """FP8's sums differ between `mma.sync` and `wgmma`, and its partial sums leave no registers for two fragments."""
    tiles = _narrowest_decoding_tiles(packing, by_warp=False) | {
        "narrow16": _swapped(16, 128, _decoding_depth(packing), blocks_per_sm=2),
        "wide": replace(_swapped(96, 192, SLAB), row_step=16),
    }
    if packing.family == "e2m1_to_e4m3":  # Only this decoder is quick enough for five warps to feed the tile.
        tiles["wide128"] = _hopper_wide(SLAB)
    return tiles


def _most_tokens(packing: Packing) -> int:
    """Their sums must fit in the registers that the decoder leaves."""
    if _is_light(packing):
        return 144
    return 112 if packing.family == "integer" and packing.bits > 6 else 128


def _is_light(packing: Packing) -> bool:
    """Whether its decoder takes few registers, and its codes little shared memory."""
    return packing.family in _DECODED_IN_PAIRS and packing.header_words <= 2


def _tcgen05_tiles(spec: GemmSpec) -> dict[str, TileShape]:
    """Block scales need an M of 128. Without them, an M of 64 spreads a few tokens over more multiprocessors."""
    k_block = spec.k_block
    narrowest = _swapped(16, 128 if spec.block_scaled else 64, k_block, blocks_per_sm=2)
    return {
        "unsorted": narrowest,
        "narrow16": narrowest,
        "narrow32": _swapped(32, 128, k_block),
        "narrow64": _swapped(64, 128, k_block),
        "wide64": _swapped(64, 128, k_block) if spec.block_scaled else _wide(64, 256, k_block),
        "wide": _wide(128, 256, k_block),
    }


def _mma_sync_tiles(spec: GemmSpec) -> dict[str, TileShape]:
    k_block = spec.k_block
    if spec.decoded:
        return _decoding_warp_tiles(spec)
    narrowest = _swapped(16, 64, k_block, blocks_per_sm=2)
    return {
        "unsorted": narrowest,
        "narrow16": narrowest,
        "narrow32": _swapped(32, 64, k_block, blocks_per_sm=2),
        "wide32": _wide(32, 128, k_block),
        "wide64": _wide(64, 128, k_block),
        "wide": _wide(128, 128, k_block),
    }


def _decoding_warp_tiles(spec: GemmSpec) -> dict[str, TileShape]:
    """Two stages of each fit in 99 KiB, whatever the codes."""
    assert spec.packing is not None
    slab, is_light = spec.k_block, _is_light(spec.packing)
    tiles = {
        "unsorted": _swapped(8, 64, slab, blocks_per_sm=2),
        "narrow16": _swapped(16, 128 if is_light else 64, slab, blocks_per_sm=2),
        "narrow32": _swapped(32, 128, slab),
        "wide": replace(_swapped(96 if is_light else 64, 128, slab), row_step=16),
    }
    return {name: replace(shape, by_warp=True) for name, shape in tiles.items()}


class _Offer(NamedTuple):
    tiles: Callable[[GemmSpec], dict[str, TileShape]]
    router_tile: Callable[[int], TileShape]  # For many tokens, given the depth of a k-block.


_OFFERS = {
    "wgmma": _Offer(_wgmma_tiles, lambda k_block: _swapped(64, 64, k_block, blocks_per_sm=2, stages=6)),
    "tcgen05": _Offer(_tcgen05_tiles, lambda k_block: _swapped(64, 128, k_block)),
    "mma_sync": _Offer(_mma_sync_tiles, lambda k_block: _swapped(32, 64, k_block, blocks_per_sm=2)),
}


def tactics_of(target: Target, spec: GemmSpec) -> dict[str, Tactic]:
    tiles = _OFFERS[mainloop_for(target, spec)].tiles(spec)
    if spec.promoted and not target.specific:  # Where registers cannot change hands, the partial sums would spill.
        tiles["wide"] = tiles["wide64"]
    tactics = [
        Tactic(name, _configured(target, spec, shape), sorts=not name.startswith("unsorted"))
        for name, shape in tiles.items()
    ]
    if spec.decoded and spec.tokens == "bf16":
        if target.has_wgmma:
            wide, narrow = (_configured(target, spec, tiles[name]) for name in ("wide", "narrow48"))
            tactics.append(Tactic("mixed", wide, for_short_groups=narrow))
        plain = GemmSpec(tokens="bf16", weights="bf16", weight_global_scales=spec.weight_global_scales)
        # Only `wgmma` keeps the tensor cores busy while its warps decode.
        tactics.append(Tactic(SCRATCH, wide_config(target, plain), decodes_first=True, by_default=not target.has_wgmma))
    if target.has_wgmma and spec.weight_block_scales:
        unsorted = [tactic for tactic in tactics if not tactic.sorts]
        tactics += [
            each._replace(name=f"{each.name}_fused", computes_tokens=True, by_default=False) for each in unsorted
        ]
    if target.has_wgmma and spec.token_bits == 16:
        # The kernels of earlier GPUs give Hopper's bits on Hopper, so they can be tried there.
        for name in _TRIED_ON_HOPPER:
            config = _configured(target, spec, _mma_sync_tiles(spec)[name], "mma_sync", "cp_async")
            tactics.append(Tactic(f"mma_sync_{name}", config, sorts=name != "unsorted", by_default=False))
    return {tactic.name: tactic for tactic in tactics}


def router_config(target: Target, spec: GemmSpec, tokens: int) -> GemmConfig:
    offer = _OFFERS[target.mainloop]
    tiles = offer.tiles(spec)
    narrow = tiles.get("unsorted_deep", tiles["unsorted"])  # A deep ring asks for a whole segment at once.
    shape = offer.router_tile(spec.k_block) if tokens > _FEW_ROUTER_TOKENS else narrow
    return _configured(target, spec, shape)


@cache
def wide_config(target: Target, spec: GemmSpec) -> GemmConfig:
    return _configured(target, spec, _OFFERS[mainloop_for(target, spec)].tiles(spec)["wide"])


def _configured(
    target: Target, spec: GemmSpec, shape: TileShape, mainloop: str | None = None, loader: Loader | None = None
) -> GemmConfig:
    if (mainloop or mainloop_for(target, spec)) == "wgmma" and not shape.swap_ab and not spec.decoded:
        spec = replace(spec, cluster=2)  # Hopper's wide tiles go in pairs, which share their loads.
    config = configure(target, spec, replace(shape, stages=shape.stages or 1), mainloop=mainloop, loader=loader)
    return with_most_stages(config) if shape.stages == _AS_MANY_AS_FIT else config
