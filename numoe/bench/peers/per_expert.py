"""numoe's own GGUF kernels, launched for one expert after another, as by a program that reads the routing back.

It is given more than such a program has: the routing is known and the tokens are gathered before the timing starts.
"""

from collections.abc import Callable
from functools import partial

import torch

import numoe
from numoe.bench.inputs import Batch, Inputs
from numoe.bench.peers import Pipeline


class PerExpertPeer:
    version: str = "with numoe's kernels"

    def __init__(self, backend: str = "cuda") -> None:
        self.backend = backend

    def settings(self, inputs: Inputs) -> dict[str, Callable[[], Pipeline]]:
        return {"two launches each": partial(_PerExpertPipeline, inputs, self.backend)}


class _PerExpertPipeline:
    format = "bf16"

    def __init__(self, inputs: Inputs, backend: str) -> None:
        (x, _), ids, weights = inputs.batch
        sorted_ids, slots = ids.flatten().sort()
        self.positions = slots.argsort().view(ids.shape)
        rows, factors = x[slots // ids.shape[1]], weights.flatten()[slots, None]
        self.outputs = torch.zeros_like(rows)
        experts, counts = (part.tolist() for part in sorted_ids.unique_consecutive(return_counts=True))
        groups = zip(
            experts, *(part.split(counts) for part in (rows, sorted_ids[:, None], factors, self.outputs)), strict=True
        )
        run = partial(numoe.fused_experts, backend=backend, tactic="per_token")
        self.calls = [
            partial(run, tokens, inputs.weights.experts, ids, weights, out=out)
            for expert, tokens, ids, weights, out in groups
            if expert < inputs.case.shape.experts
        ]

    def __call__(self, batch: Batch) -> torch.Tensor:
        self.gemms()
        return self.outputs[self.positions].sum(dim=1)

    def gemms(self) -> None:
        for call in self.calls:
            call()
