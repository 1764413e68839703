"""A numoe layer as a torch module, which torch.compile sees as one op."""

from functools import partial
from typing import Any

import torch
from torch._dynamo import mark_static_address  # Torch has no public name for it.

from emulate.recipe import Recipe
from numoe.arrays.composites import Constant
from numoe.arrays.jobs import Job
from numoe.engine.backends import check_tactic
from numoe.engine.planner import check_recipe
from numoe.experts import Experts, fused_experts
from numoe.layer import MoELayer


def as_module(
    layer: MoELayer | Experts,
    *,
    backend: str = "auto",
    arch: str | None = None,
    recipe: Recipe | None = None,
    tactic: str | None = None,
) -> torch.nn.Module:
    """A module whose call is `module(x)` for a `MoELayer`, and `module(x, ids, weights)` for `Experts`.

    x is [..., H]. The weights stay the layer's: they are no parameters, and `.to()` does not move them.
    """
    if not isinstance(layer, MoELayer | Experts):
        raise TypeError(f"layer is a {type(layer).__name__}; it must be a numoe.MoELayer or numoe.Experts")
    check_recipe(recipe)
    if tactic is not None:
        check_tactic(tactic)
    return NumoeModule(layer, {"backend": backend, "arch": arch, "recipe": recipe, "tactic": tactic})


class NumoeModule(torch.nn.Module):
    def __init__(self, layer: MoELayer | Experts, options: dict[str, Any]) -> None:
        super().__init__()
        self.layer = layer
        self._routes = isinstance(layer, MoELayer)
        plain: dict[str, Any] = {**options, "recipe": options["recipe"] and Constant(options["recipe"])}  # For a graph.
        self._job = Job(partial(_forward, **options), training=partial(_forward, **plain))
        self._mark_weights()

    def forward(
        self, x: torch.Tensor, ids: torch.Tensor | None = None, weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        if self._routes != (ids is None) or self._routes != (weights is None):
            raise TypeError("a module of a MoELayer takes x alone, and one of Experts takes x, ids and weights")
        return self._job(x, self.layer, ids, weights)

    def extra_repr(self) -> str:
        return repr(self.layer)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark_weights()

    def _mark_weights(self) -> None:
        """Or else a compiled CUDA graph would copy them before each replay, as it does its other inputs."""
        for tensor in self.layer.tensors:
            mark_static_address(tensor, guard=False)


def _forward(x: torch.Tensor, layer: MoELayer | Experts, ids: Any, weights: Any, **options: Any) -> torch.Tensor:
    tokens = _rows(x).contiguous()
    if isinstance(layer, MoELayer):
        y = layer(tokens, **options)
    else:
        y = fused_experts(tokens, layer, _rows(ids), _rows(weights), **options)
    return y if x.ndim == 2 else y.view(x.shape)


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.ndim == 2 else torch.atleast_2d(tensor).flatten(0, -2)
