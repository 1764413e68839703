"""A block to train from scratch: a torch module that owns its router and its experts."""

import math
from typing import Any

import torch

from emulate.activations import Activation
from emulate.checks import integer
from emulate.recipe import Recipe
from emulate.routing import Routing
from numoe.arrays import checks
from numoe.arrays.composites import Constant
from numoe.engine.routing import RoutingFunction, check_routing, route_by_function
from numoe.experts import Formats
from numoe.integrations.converted_experts import ConversionOptions, ConvertedExperts
from numoe.integrations.torch_experts import FusedWeights, autocast
from numoe.training.autograd import LOGITS, ROUTE


class MoE(torch.nn.Module):
    """Its parameters are `router_weight` [E, H], `gate_up` [E, 2I, H] with gate first, and `down` [E, H, I].

    With `format`, the forward pass is that of the experts quantised to it, and their gradients pass straight through.
    `selection_bias` is None, or a buffer [E] that you set, for balancing without a loss.
    """

    selection_bias: torch.Tensor | None

    def __init__(
        self,
        hidden: int,
        width: int,
        num_experts: int,
        routing: Routing | RoutingFunction,
        format: Formats | None = None,
        *,
        activation: Activation = "silu",
        recipe: Recipe | None = None,
        backend: str = "auto",
        arch: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.check_width("the block", "hidden", integer("hidden", hidden, 1))
        checks.check_width("the block", "width", integer("width", width, 1))
        checks.check_expert_count("the block", integer("num_experts", num_experts, 1))
        check_routing(routing, num_experts, None)
        shapes = (num_experts, hidden), (num_experts, 2 * width, hidden), (num_experts, hidden, width)
        self.router_weight, self.gate_up, self.down = (
            torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) for shape in shapes
        )
        self.register_buffer("selection_bias", None)
        self.reset_parameters()
        self.routing, self.format = routing, format
        self._rule = Constant(routing) if isinstance(routing, Routing) else None
        self._options = {"backend": backend, "arch": arch}
        self._experts = ConvertedExperts(ConversionOptions(format, recipe, activation, arch, backend))
        self._experts.check(FusedWeights(self.gate_up[:1].bfloat16(), self.down[:1].bfloat16()))

    def reset_parameters(self) -> None:
        """As `torch.nn.Linear` does."""
        for parameter in self.router_weight, self.gate_up, self.down:
            bound = 1 / math.sqrt(parameter.shape[-1])
            torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: torch.Tensor, *, ids: torch.Tensor | None = None, return_logits: bool = False) -> Any:
        """x is [..., H]. `ids` [..., k] take the place of the router's choice. The logits are float32 [..., E]."""
        hidden = self.router_weight.shape[1]
        if x.shape[-1:] != (hidden,):
            raise ValueError(f"x has shape {list(x.shape)}; it must be [..., {hidden}]")
        tokens = autocast(x).reshape(-1, hidden).contiguous()
        replayed = None if ids is None else ids.reshape(-1, ids.shape[-1])
        logits = LOGITS(tokens, autocast(self.router_weight), **self._options)[0]
        if self._rule is None:
            chosen, weights = route_by_function(self.routing, logits, replayed)  # type: ignore[arg-type]
        else:
            weights, chosen = ROUTE(logits, self._rule, self.selection_bias, replayed, **self._options)
        y = self._experts(tokens, chosen, weights, FusedWeights(self.gate_up, self.down)).view(x.shape)
        return (y, logits.view(*x.shape[:-1], logits.shape[1])) if return_logits else y

    def refresh(self) -> None:
        """Announces a write to the parameters that torch does not count, such as one through `.data`."""
        self._experts.refresh()

    def extra_repr(self) -> str:
        count, hidden, width = self.down.shape
        return f"hidden={hidden}, width={width}, num_experts={count}, routing={self.routing}, format={self.format!r}"
