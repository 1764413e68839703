"""A numoe layer as a torch module, which torch.compile sees as one op."""

from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch

from emulate.recipe import Recipe
from numoe.engine.backends import check_tactic
from numoe.experts import Experts, fused_experts
from numoe.integrations.gradients import refuse_gradients
from numoe.layer import MoELayer

# An op takes only tensors and plain values, so it finds its layer by number.
_modules: WeakValueDictionary[int, "NumoeModule"] = WeakValueDictionary()
_numbers = count()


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
    if tactic is not None:
        check_tactic(tactic)
    return NumoeModule(layer, {"backend": backend, "arch": arch, "recipe": recipe, "tactic": tactic})


class NumoeModule(torch.nn.Module):
    def __init__(self, layer: MoELayer | Experts, options: dict[str, Any]) -> None:
        super().__init__()
        self.layer, self.options, self.number = layer, options, next(_numbers)
        self.routes = isinstance(layer, MoELayer)
        _modules[self.number] = self

    def forward(
        self, x: torch.Tensor, ids: torch.Tensor | None = None, weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        if self.routes != (ids is None) or self.routes != (weights is None):
            raise TypeError("a module of a MoELayer takes x alone, and one of Experts takes x, ids and weights")
        return _op(x, ids, weights, self.number)

    def extra_repr(self) -> str:
        return repr(self.layer)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"number": next(_numbers)})  # A copy must outlive the original.
        _modules[self.number] = self


@torch.library.custom_op("numoe::layer", mutates_args=())
def _op(x: torch.Tensor, ids: torch.Tensor | None, weights: torch.Tensor | None, number: int) -> torch.Tensor:
    module = _modules.get(number)
    if module is None:
        raise RuntimeError("the numoe module that this graph calls is gone; keep it alive, in the same process")
    layer, tokens = module.layer, _rows(x).contiguous()
    if isinstance(layer, MoELayer):
        y = layer(tokens, **module.options)
    else:
        assert ids is not None and weights is not None
        y = fused_experts(tokens, layer, _rows(ids), _rows(weights), **module.options)
    return y.view(x.shape)


refuse_gradients(_op)


@_op.register_fake
def _(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    return x.new_empty(x.shape)


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.ndim == 2 else torch.atleast_2d(tensor).flatten(0, -2)
