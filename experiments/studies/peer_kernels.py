"""numoe's kernels and other projects', with the signatures that `numoe fuzz` calls. fuzz_peers.py runs them."""

import os
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch

import numoe


class Graphed:
    """A kernel on torch CUDA tensors that also offers itself as a CUDA graph."""

    def __init__(self, kernel: Callable[..., Any]) -> None:
        self.kernel = kernel

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.kernel(*arguments, **options)

    def capture(self, *arguments: Any, **options: Any) -> Callable[[], Any]:
        self(*arguments, **options)  # Compiling is not allowed during a capture.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = self(*arguments, **options)

        def replay() -> Any:
            graph.replay()
            return result

        return replay


_CALLS = {
    "experts": numoe.fused_experts,
    "router": numoe.route,
    "quantizer": numoe.quantize,
    "grouped_gemm": numoe.grouped_gemm,
}
cuda = SimpleNamespace(**{name: Graphed(partial(call, backend="cuda")) for name, call in _CALLS.items()})
interpret = SimpleNamespace(**{name: partial(call, backend="interpret") for name, call in _CALLS.items()})


@cache
def _vllm_kernel() -> Callable[..., torch.Tensor]:
    return numoe.bench.vllm_kernel(os.environ.get("VLLM_FUSED_MOE"))


def vllm(x: torch.Tensor, experts: numoe.Experts, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return _vllm_kernel()(x, experts, ids, weights)


@torch.no_grad()
def _transformers(
    implementation: str, x: torch.Tensor, experts: numoe.Experts, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    count, width, hidden = experts.gate.shape
    config = MixtralConfig(num_local_experts=count, hidden_size=hidden, intermediate_size=width)
    config._experts_implementation = implementation
    module = MixtralExperts(config)
    module.gate_up_proj.data = torch.cat([experts.gate.data, experts.up.data], dim=1)
    module.down_proj.data = experts.down.data
    # Its convention: ids are int64, and a skipped slot has the id E and the weight 0.
    skipped = (ids < 0) | (ids >= count)
    return module(x, ids.long().masked_fill(skipped, count), weights.masked_fill(skipped, 0))


eager, batched_mm, grouped_mm = (partial(_transformers, name) for name in ("eager", "batched_mm", "grouped_mm"))
