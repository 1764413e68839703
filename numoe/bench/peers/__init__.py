"""Other projects' grouped GEMMs, each built out to a whole expert layer so that it can be timed beside numoe."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from numoe.bench.cases import GGUF_MIXES

if TYPE_CHECKING:
    import torch

    from numoe.bench.inputs import Batch, Inputs

_CLASSES = {  # By name, since each needs libraries of its own.
    "vllm": "vllm_triton:VllmPeer",
    "deepgemm": "deepgemm:DeepGemmPeer",
    "torch": "torch_grouped:TorchPeer",
    "per_expert": "per_expert:PerExpertPeer",
    "humming": "humming_kernels:HummingPeer",
}
NAMES = tuple(_CLASSES)
IN_TRAINING = ("torch", "sonicmoe")  # See `numoe.bench.training`.
WITHOUT_COMPILING = {"torch", "per_expert"}
BY_FORMAT: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("fp8_block", "bf16", "fp16"), ("vllm", "deepgemm", "torch")),
    **dict.fromkeys(("mxfp4", "int4_g32", "int4_g128"), ("humming",)),
    **dict.fromkeys(GGUF_MIXES, ("per_expert",)),
}


class Pipeline(Protocol):
    """A peer in one setting, with its buffers for one case."""

    format: str  # Of the tokens that it multiplies.

    def __call__(self, batch: Batch) -> torch.Tensor: ...

    def gemms(self) -> None:
        """The two GEMMs alone, on what the last call left in the buffers."""


class Peer(Protocol):
    version: str

    def settings(self, inputs: Inputs) -> dict[str, Callable[[], Pipeline]]:
        """How to build each setting that is worth a try, by name; empty where the peer has no kernel for the case."""


def load(name: str, vllm_path: Path | None = None) -> Peer:
    peer = pkgutil.resolve_name(f"{__name__}.{_CLASSES[name]}")
    return peer(vllm_path) if name == "vllm" else peer()
