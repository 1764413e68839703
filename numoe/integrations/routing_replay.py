"""Records which experts a transformers model chooses, and has it choose them again."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch.overrides import TorchFunctionMode

from numoe.integrations.model_layers import experts_by_layer


@contextmanager
def record_routing(model: Any) -> Iterator[dict[int, torch.Tensor]]:
    """Gives a dict which, after the block, has the int32 ids [tokens, k] of each layer, by the layer's number.

    The tokens are those of every forward pass in the block, one pass after the other.
    """
    passes: dict[int, list[torch.Tensor]] = {}
    recorded: dict[int, torch.Tensor] = {}
    with ExitStack() as hooks:
        for number, (_, experts) in experts_by_layer(model, None).items():
            hooks.enter_context(_on_ids(experts, partial(_keep, passes.setdefault(number, []))))
        yield recorded
    recorded.update({number: torch.cat(parts) for number, parts in passes.items() if parts})


@contextmanager
def replay_routing(model: Any, routing: Mapping[int, Any]) -> Iterator[None]:
    """Each pass in the block takes these ids [..., k], and weighs them by the model's own router as it is now.

    With gradient checkpointing, the backward pass belongs in the block too.
    """
    with ExitStack() as hooks:
        for number, (_, experts) in experts_by_layer(model, list(routing)).items():
            ids = torch.as_tensor(routing[number])
            count = cast(int, experts.num_experts)
            if ids.ndim < 2 or ids.is_floating_point() or (ids.numel() and not 0 <= ids.min() <= ids.max() < count):
                raise ValueError(f"the routing of layer {number} must be ids from 0 to {count - 1}, of shape [..., k]")
            choice = _Choice(number, ids.flatten(0, -2).long(), count)
            block = _block_of(model, experts)
            hooks.enter_context(block.register_forward_pre_hook(choice.begin))
            hooks.enter_context(block.register_forward_hook(choice.end, always_call=True))
            hooks.enter_context(_on_ids(experts, choice.confirm))
        yield


def _keep(passes: list[torch.Tensor], ids: torch.Tensor) -> None:
    passes.append(ids.to(torch.int32, copy=True))


def _on_ids(experts: torch.nn.Module, function: Callable[[torch.Tensor], None]) -> Any:
    def hook(function: Any, module: torch.nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        function(arguments[1] if len(arguments) > 1 else named["top_k_index"])

    return experts.register_forward_pre_hook(partial(hook, function), with_kwargs=True)


def _block_of(model: torch.nn.Module, experts: torch.nn.Module) -> torch.nn.Module:
    """The module that holds the experts, past any adapters' wrappers."""
    name = next(path for path, module in model.named_modules() if module is experts)
    return model.get_submodule(name.replace(".base_layer", "").rpartition(".")[0])


class _Choice(TorchFunctionMode):
    """Routers differ in how they weigh, but nearly all choose by one `topk` over the experts. This answers it."""

    def __init__(self, layer: int, ids: torch.Tensor, experts: int) -> None:
        super().__init__()
        self._layer, self._ids, self._experts, self._is_on = layer, ids, experts, False

    def begin(self, *_: Any) -> None:
        self.__enter__()
        self._is_on = True

    def end(self, *_: Any) -> None:
        if self._is_on:
            self.__exit__(None, None, None)
        self._is_on = False

    def confirm(self, ids: torch.Tensor) -> None:
        self.end()
        if not torch.equal(ids.long(), self._ids.to(ids.device)):
            raise ValueError(
                f"layer {self._layer} routes {list(ids.shape)} slots in this pass, and the routing has "
                f"{list(self._ids.shape)}; they must agree, and the layer's router must choose by torch.topk"
            )

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        scores = args[0]
        if result.indices.shape != self._ids.shape or scores.shape[-1] != self._experts:
            return result
        ids = self._ids.to(scores.device)
        return torch.return_types.topk((scores.gather(-1, ids), ids))
