"""Runs the experts of a whole transformers model in other arithmetic."""

import weakref
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch

from emulate.activations import Activation
from emulate.recipe import Recipe
from numoe.experts import Formats
from numoe.integrations.converted_experts import ConversionOptions, ConvertedExperts
from numoe.integrations.model_layers import experts_by_layer
from numoe.integrations.transformers_experts import weights_of

_IN_AN_ADAPTER = "base_layer"  # What PEFT calls a module that it wraps.


def convert(
    model: torch.nn.Module,
    *,
    format: Formats | None = None,
    recipe: Recipe | None = None,
    activation: Activation | None = None,
    arch: str | None = None,
    backend: str = "auto",
    layers: int | Iterable[int] | None = None,
) -> "Conversion":
    """Runs the routed experts of a transformers model through numoe, in `format` or else in their own.

    `layers` count from 0, or back from -1; by default they are all that have experts. The model's parameters are left
    as they are, and each call uses them as they are then. If any layer is refused, none is changed.
    """
    options = ConversionOptions(format, recipe, activation, arch, backend)
    chosen = experts_by_layer(model, layers)
    converted = {number: ConvertedExperts(options).check(weights_of(module)) for number, (_, module) in chosen.items()}
    return Conversion({number: (_StandIn.of(*chosen[number]), experts) for number, experts in converted.items()})


class Conversion:
    """What `convert` did. `undo()` takes it back, as does the end of a `with` block."""

    def __init__(self, changes: dict[int, tuple["_StandIn", ConvertedExperts]]) -> None:
        self.layers = sorted(changes)
        self._changes = list(changes.values())
        for stand_in, experts in self._changes:
            stand_in.add(experts)

    def refresh(self) -> None:
        """Announces a write to the experts' parameters that torch does not count, such as one through `.data`."""
        for _, experts in self._changes:
            experts.refresh()

    def undo(self) -> None:
        for stand_in, experts in self._changes:
            stand_in.remove(experts)
        self._changes = []

    def __enter__(self) -> "Conversion":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


class _StandIn:
    """The `forward` of a module of experts. Of its conversions, the latest counts."""

    def __init__(
        self, module: torch.nn.Module, previous: Any, conversions: list[ConvertedExperts], adapted: bool
    ) -> None:
        self._module = weakref.ref(module)  # A cycle would keep a deleted model in memory until the next collection.
        self._previous, self._conversions, self._adapted = previous, conversions, adapted
        _notice_adapters()

    @classmethod
    def of(cls, name: str, module: torch.nn.Module) -> "_StandIn":
        forward = vars(module).get("forward")
        if not isinstance(forward, _StandIn):
            forward = module.forward = cls(module, forward, [], name.endswith(f".{_IN_AN_ADAPTER}"))
        return forward

    def __call__(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        module: Any = self._module()
        if self._conversions:
            return self._conversions[-1](hidden_states, top_k_index, top_k_weights, weights_of(module))
        # All were undone after something else had wrapped this `forward`.
        forward = self._previous or type(module).forward.__get__(module)
        return forward(hidden_states, top_k_index, top_k_weights)

    def add(self, experts: ConvertedExperts) -> None:
        self._conversions.append(experts)
        experts.keeps = not self._adapted

    def remove(self, experts: ConvertedExperts) -> None:
        self._conversions.remove(experts)
        module = self._module()
        if self._conversions or module is None or vars(module).get("forward") is not self:
            return
        if self._previous is None:
            del module.forward
        else:
            module.forward = self._previous

    def set_adapted(self, adapted: bool) -> None:
        """PEFT merges through `.data`, which torch does not count. So nothing is kept while it wraps the module."""
        if adapted != self._adapted:
            self._adapted = adapted
            for experts in self._conversions:
                experts.release()
                experts.keeps = not adapted

    def __reduce__(self) -> tuple[Any, ...]:
        return _StandIn, (self._module(), self._previous, self._conversions, self._adapted)


@cache
def _notice_adapters() -> None:
    def notice(parent: torch.nn.Module, name: str, module: torch.nn.Module | None) -> None:
        if module is not None and isinstance(forward := vars(module).get("forward"), _StandIn):
            forward.set_adapted(name == _IN_AN_ADAPTER)

    torch.nn.modules.module.register_module_module_registration_hook(notice)
