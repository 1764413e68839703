"""Experiments on a whole transformers model: other arithmetic for its experts, and a layer's real inputs."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from numbers import Integral
from typing import Any, cast

import torch
import transformers

from emulate.activations import Activation
from emulate.checks import integer
from emulate.recipe import Recipe
from numoe.checkpoints.sources import open_source
from numoe.experts import Experts, Formats
from numoe.integrations.torch_module import as_module
from numoe.integrations.transformers_experts import weights_of

_LAYER_NUMBER = re.compile(r"(?:^|\.)(\d+)\.")


class _Forward:
    """Stands in for a module's `forward`. `previous` is the stand-in that was there before, if any."""

    def __init__(self, experts: torch.nn.Module, previous: Any) -> None:
        self.experts, self.previous = experts, previous

    def __call__(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        return self.experts(hidden_states, top_k_index, top_k_weights)


class Conversion:
    """What `convert` did. `undo()` takes it back, as does the end of a `with` block."""

    def __init__(self, changes: dict[int, tuple[torch.nn.Module, torch.nn.Module]]) -> None:
        self.layers = sorted(changes)
        self._changes = [(module, _Forward(new, vars(module).get("forward"))) for module, new in changes.values()]
        for module, forward in self._changes:
            module.forward = forward

    def undo(self) -> None:
        for module, forward in self._changes:
            current = vars(module).get("forward")
            if current is not forward:  # A later conversion stays, and falls back to what was before this one.
                while isinstance(current, _Forward) and current.previous is not forward:
                    current = current.previous
                if isinstance(current, _Forward):
                    current.previous = forward.previous
            elif forward.previous is None:
                del module.forward
            else:
                module.forward = forward.previous
        self._changes = []

    def __enter__(self) -> "Conversion":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def convert(
    model: torch.nn.Module,
    *,
    format: Formats | None = None,
    recipe: Recipe | None = None,
    activation: Activation | None = None,
    arch: str | None = None,
    backend: str = "auto",
    layers: int | Iterable[int] | None = None,
) -> Conversion:
    """Runs the routed experts of a transformers model through numoe, in `format` or else in their own.

    `layers` count from 0, or back from -1; by default they are all that have experts. The model's parameters are left
    as they are, and if any layer is refused, none is changed.
    """
    changes = {}
    for number, module in _chosen(model, layers).items():
        experts = weights_of(module).as_experts()
        if activation is not None:
            experts = Experts(experts.gate, experts.up, experts.down, activation=activation, **experts.biases)
        if format is not None:
            experts = experts.in_format(format, backend=backend, arch=arch)
        experts.planner.plan(
            backend, arch, recipe, experts.stored.place.device
        )  # Refuses now what the first call would.
        changes[number] = module, as_module(experts, backend=backend, arch=arch, recipe=recipe)
    return Conversion(changes)


class _Reached(Exception):
    """Ends a forward pass at the layer that is wanted."""


def layer_inputs(model: Any, prompt: Any, *, layer: int = 0) -> torch.Tensor:
    """The tokens [T, H] that reach one layer's router and experts when a model reads a prompt.

    `model` is a transformers model, a hub id or a folder. `prompt` is text, or token ids of shape [T] or [batch, T].
    """
    layer = integer("layer", layer, -(2**31))
    if isinstance(model, str | os.PathLike):
        model, layer = _load_up_to(model, layer)
    (module,) = _chosen(model, layer).values()
    ids, seen = _token_ids(model, prompt), []

    def keep(_: torch.nn.Module, arguments: tuple[torch.Tensor, ...], named: dict[str, torch.Tensor]) -> None:
        seen.append(arguments[0] if arguments else named["hidden_states"])
        raise _Reached

    with module.register_forward_pre_hook(keep, with_kwargs=True), torch.no_grad(), suppress(_Reached):
        model(ids.to(model.device), use_cache=False)
    return seen[0]


def _token_ids(model: Any, prompt: Any) -> torch.Tensor:
    if isinstance(prompt, str):
        if not model.name_or_path:
            raise ValueError("prompt is text, but the model came from no checkpoint with a tokenizer; give token ids")
        prompt = transformers.AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False).encode(prompt)
    vocabulary = model.get_input_embeddings().num_embeddings
    refusal = ValueError(f"prompt must be text, or ids from 0 to {vocabulary - 1} of shape [T] or [batch, T]")
    try:
        given = torch.atleast_2d(torch.as_tensor(prompt))
    except (TypeError, ValueError, RuntimeError):
        raise refusal from None
    if not given.numel():
        raise ValueError("prompt has no tokens; it needs some, and as text a tokenizer beside the model")
    ids = given.long()
    if (
        ids.ndim > 2
        or given.is_floating_point()
        or given.dtype is torch.bool
        or ids.min() < 0
        or ids.max() >= vocabulary
    ):
        raise refusal
    return ids


def _load_up_to(source: str | os.PathLike[str], layer: int) -> tuple[Any, int]:
    """The model without the layers after one, which would only cost time and memory; and that layer, from 0."""
    open_source(source)  # For its errors, which are those of `numoe.load`.
    source, models = os.path.expanduser(source), cast(Any, transformers.AutoModelForCausalLM)
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    with torch.device("meta"):  # So that a wrong layer costs no download.
        (layer,) = _chosen(models.from_config(deepcopy(config), trust_remote_code=False), layer)
    config.get_text_config().num_hidden_layers = layer + 1
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It would list each tensor that is left out.
    try:
        model, report = models.from_pretrained(
            source, config=config, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    if report["missing_keys"]:
        raise ValueError(f"{source} has no tensor {min(report['missing_keys'])}")
    return model, layer


def _chosen(model: Any, layers: int | Iterable[int] | None) -> dict[int, torch.nn.Module]:
    """The modules of experts of some layers, by the layer's number."""
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}; it must be a transformers model")
    found: dict[int, torch.nn.Module] = {}
    for name, module in model.named_modules():
        match = hasattr(module, "is_concatenated") and _LAYER_NUMBER.search(name)  # The interface sets that.
        if match and found.setdefault(int(match[1]), module) is not module:
            raise ValueError(f"the model has more than one set of experts in a layer {match[1]}, such as {name}")
    if not found:
        raise ValueError(f"{type(model).__name__} has no experts that go through transformers' experts interface")
    if layers is None:
        return found
    if not isinstance(layers, Integral | Iterable):
        raise TypeError(f"layers is {layers!r}; it must be a number, or several")
    count = model.config.get_text_config().num_hidden_layers
    numbers = [
        integer("layer", n, -count, count - 1) % count for n in (layers if isinstance(layers, Iterable) else [layers])
    ]
    if dense := [number for number in numbers if number not in found]:
        raise ValueError(f"layer {dense[0]} is dense; the layers with experts are {sorted(found)}")
    return {number: found[number] for number in numbers}
