"""From a GEMM and a tile to a kernel's configuration, for each mainloop. This file needs no CUDA extra."""

from dataclasses import replace

from ptx.gemm.config import GemmConfig, Loader, TileShape
from ptx.gemm.mma_sync import config as mma_sync
from ptx.gemm.spec import GemmSpec
from ptx.gemm.tcgen05 import config as tcgen05
from ptx.gemm.wgmma import config as wgmma
from ptx.targets import Target

_MAINLOOPS = {"wgmma": wgmma, "tcgen05": tcgen05, "mma_sync": mma_sync}
_RESERVED_BYTES = 1024  # Of shared memory, by the driver, for each block.


def has_kernel(target: Target, spec: GemmSpec) -> bool:
    """Whether the target's own mainloop and loader take the GEMM."""
    return target.mainloop is not None and _refusal(spec, target.mainloop, _default_loader(target, spec)) is None


def configure(
    target: Target, spec: GemmSpec, shape: TileShape, *, mainloop: str | None = None, loader: Loader | None = None
) -> GemmConfig:
    """The mainloop and the loader are by default the target's best."""
    mainloop = mainloop or target.mainloop
    loader = loader or _default_loader(target, spec)
    if mainloop is None:
        raise ValueError(f"{target.name} has no mainloop of its own; name one of {', '.join(_MAINLOOPS)}")
    if reason := _refusal(spec, mainloop, loader):
        raise ValueError(f"no kernel has {spec}: {reason}")
    config = _MAINLOOPS[mainloop].configure(target, spec, shape, loader)
    if spec.weight_major == "MN" and config.permuted:
        raise ValueError("MN-major weights cannot be permuted on their way in, so they need a tile with swap_ab")
    return config


def with_most_stages(config: GemmConfig) -> GemmConfig:
    room = (config.target.shared_bytes + _RESERVED_BYTES) // config.shape.blocks_per_sm - _RESERVED_BYTES
    stages = (room - config.shared.tail_bytes) // config.shared.stage_bytes
    return replace(config, shape=replace(config.shape, stages=stages), shared=replace(config.shared, stages=stages))


def _default_loader(target: Target, spec: GemmSpec) -> Loader:
    if spec.decoded:
        return "strips"
    return "tma" if target.has_tma and spec.weight_major == "K" else "cp_async"


def _refusal(spec: GemmSpec, mainloop: str, loader: Loader) -> str | None:
    if spec.cluster != 1:
        return "no loader multicasts to a cluster"
    if spec.ragged == "K" and spec.weight_major == "K":
        return "groups cut K anywhere, so K cannot be a dense axis"
    if loader == "tma" and spec.weight_major == "MN":
        return "the TMA loader takes only K-major weights"
    if loader == "cp_async" and spec.scale is not None:
        return "the cp.async loader brings no scales of weights"
    return None if _MAINLOOPS[mainloop].takes(spec) else f"the {mainloop} mainloop does not multiply those"
