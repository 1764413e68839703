"""A module's experts in other arithmetic, which follow the module's weights."""

from typing import Any, NamedTuple

import torch

from emulate.activations import Activation
from emulate.recipe import Recipe
from numoe.arrays.sources import Watch
from numoe.experts import Experts, Formats, fused_experts
from numoe.integrations.torch_experts import FusedWeights
from numoe.integrations.transformers_experts import weights_of

Parameters = tuple[torch.Tensor | None, ...]


class ConversionOptions(NamedTuple):
    format: Formats | None
    recipe: Recipe | None
    activation: Activation | None
    arch: str | None
    backend: str


def parameters_of(module: Any) -> Parameters:
    return weights_of(module)[:6]


class _Kept(NamedTuple):
    experts: Experts
    places: list[Any]  # Of the parameters. The watch holds their memory, so no other tensor can come to lie there.
    watch: Watch


class ConvertedExperts:
    """Quantises at the first call, and again once the parameters have been written to, moved or replaced."""

    def __init__(self, module: Any, options: ConversionOptions) -> None:
        self._options = options
        self._layout = weights_of(module)[6:]
        self._kept: _Kept | None = None
        self._is_stale = False
        with torch.no_grad():  # One expert is enough to refuse now what the first call would.
            first = self._convert(tuple(None if tensor is None else tensor[:1] for tensor in parameters_of(module)))
        first.planner.plan(options.backend, options.arch, options.recipe, first.stored.place.device)

    def run(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *parameters: torch.Tensor | None) -> Any:
        _, recipe, _, arch, backend = self._options
        experts = self._current(parameters)
        return fused_experts(x.contiguous(), experts, ids, weights, backend=backend, arch=arch, recipe=recipe)

    def run_once(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *parameters: torch.Tensor | None
    ) -> Any:
        """Without keeping the experts."""
        try:
            return self.run(x, ids, weights, *parameters)
        finally:
            self.release()

    def refresh(self) -> None:
        self._is_stale = True

    def release(self) -> None:
        self._kept = None

    def _current(self, parameters: Parameters) -> Experts:
        tensors = [tensor for tensor in parameters if tensor is not None]
        places = [(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
        if self._kept is not None and self._kept.places != places:
            self.release()
        kept = self._kept
        if kept is not None and not self._is_stale and not kept.watch.changed():
            return kept.experts
        experts = self._convert(parameters)
        if _good_for_one_call(tensors[0]):
            return experts
        if kept is not None:
            experts = _overwritten(kept.experts, experts)
        self._kept, self._is_stale = _Kept(experts, places, Watch.of_arrays(tensors)), False
        return experts

    def _convert(self, parameters: Parameters) -> Experts:
        format, _, activation, arch, backend = self._options
        tensors = (None if tensor is None else tensor.detach() for tensor in parameters)
        experts = FusedWeights._make((*tensors, *self._layout)).as_experts()
        if activation is not None:
            experts = Experts(*experts.matrices, activation=activation, **experts.biases)
        return experts if format is None else experts.in_format(format, backend=backend, arch=arch)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": None}


def _good_for_one_call(weight: torch.Tensor) -> bool:
    """As for the engine's copies: a captured one is not made yet, and inference tensors do not count their writes."""
    return torch.cuda.is_current_stream_capturing() if weight.is_cuda else weight.is_inference()


def _overwritten(old: Experts, new: Experts) -> Experts:
    """The new values in the old memory, which prepared launches and captured graphs read."""
    with torch.inference_mode():  # The old ones may have been made in it.
        for target, source in zip(old.matrices, new.matrices, strict=True):
            for to, values in zip(target.stored.arrays, source.stored.arrays, strict=True):
                if to.locate().address != values.locate().address:
                    to.array().copy_(values.array())
    old.refresh()
    return old
