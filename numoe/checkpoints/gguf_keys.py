"""A GGUF file's keys, and how each architecture routes. The keys say only a part of that."""

from collections.abc import Callable, Sized
from dataclasses import replace
from typing import Any, NamedTuple

from emulate.checks import integer
from emulate.routing import Routing
from numoe.checkpoints.gguf_file import GgufFile

_SOFTMAX, _SIGMOID = 1, 2
_SCORINGS = {_SOFTMAX: "softmax", _SIGMOID: "sigmoid"}
_KINDS = {int: ((int,), "an integer"), float: ((int, float), "a number"), bool: ((bool,), "a boolean")}


class LayerKeys:
    """The keys that begin with the architecture's name, as they hold for one layer."""

    def __init__(self, file: GgufFile, architecture: str, layer: int) -> None:
        self.file, self.architecture, self._layer = file, architecture, layer
        self.layers = self._size("block_count", self._checked("block_count", self._stored("block_count"), int))
        if layer >= self.layers:
            raise ValueError(f"layer is {layer}, but {file.name} has only layers 0 to {self.layers - 1}")

    def get(self, key: str, kind: type) -> Any:
        """None if the key is absent. An array has an entry for each layer."""
        value = self._stored(key)
        if isinstance(value, list):
            if len(value) != self.layers:
                raise ValueError(
                    f"{self.named(key)} is an array of {len(value)}; it must be one value, or one for each of the "
                    f"{self.layers} layers"
                )
            value = value[self._layer]
        return self._checked(key, value, kind)

    def size(self, key: str) -> int:
        return self._size(key, self.get(key, int))

    def named(self, key: str) -> str:
        return f"{self.architecture}.{key} in {self.file.name}"

    def _stored(self, key: str) -> Any:
        return self.file.values.get(f"{self.architecture}.{key}")

    def _checked(self, key: str, value: Any, kind: type) -> Any:
        types, needed = _KINDS[kind]
        if value is not None and type(value) not in types:
            raise ValueError(f"{self.named(key)} is {value!r}; it must be {needed}")
        return value

    def _size(self, key: str, value: int | None) -> int:
        if value is None:
            raise ValueError(f"{self.file.name} has no key {self.architecture}.{key}")
        return integer(self.named(key), value, 1)


def check_activation(keys: LayerKeys) -> None:
    for key in ("swiglu_clamp_exp", "swiglu_clamp_shexp"):
        if limit := keys.get(key, float):
            raise ValueError(f"{keys.named(key)} is {limit}; numoe reads only layers that do not clamp gate and up")


def scores_groups_by_two(keys: LayerKeys, routing: Routing) -> bool:
    """llama.cpp always takes a group's best two experts. DeepSeek-V2 itself takes the best one, as numoe does."""
    return routing.groups > 1 and (keys.architecture, routing.scoring) != ("deepseek2", "softmax")


def _softmax(keys: LayerKeys) -> Routing:
    grouped = (keys.get("expert_group_count", int) or 1) != 1
    groups = [keys.size(key) if grouped else 1 for key in ("expert_group_count", "expert_group_used_count")]
    return Routing(keys.size("expert_used_count"), renormalize=False, groups=groups[0], top_groups=groups[1])


def _renormalized(keys: LayerKeys) -> Routing:
    return replace(_softmax(keys), renormalize=True)


def _from_keys(keys: LayerKeys, default_scoring: int = _SIGMOID) -> Routing:
    scoring = keys.get("expert_gating_func", int) or default_scoring
    if scoring not in _SCORINGS:
        raise ValueError(f"{keys.named('expert_gating_func')} is {scoring}; it must be 1 (softmax) or 2 (sigmoid)")
    renormalize = keys.get("expert_weights_norm", bool) or False
    scale = keys.get("expert_weights_scale", float) or 1.0
    return replace(_softmax(keys), scoring=_SCORINGS[scoring], renormalize=renormalize, scale=scale)


def _deepseek(keys: LayerKeys) -> Routing:
    """Files that name no scoring are DeepSeek-V2's, or else GLM-4.7-Flash's, which is known by its sizes."""
    tokens = keys.file.values.get("tokenizer.ggml.tokens")
    is_glm = keys.layers in (47, 48) and isinstance(tokens, Sized) and len(tokens) == 154880
    return _from_keys(keys, _SIGMOID if is_glm else _SOFTMAX)


def _minimax(keys: LayerKeys) -> Routing:
    return replace(_from_keys(keys), renormalize=True)


class GgufFamily(NamedTuple):
    routing: Callable[[LayerKeys], Routing]
    has_shared_gate: bool = False
    has_biases: bool = False  # Of the router and of each projection.
    activation: str = "silu"


# By `general.architecture`.
FAMILIES = {
    "deepseek2": GgufFamily(_deepseek),
    "deepseek32": GgufFamily(_from_keys),
    "glm-dsa": GgufFamily(_from_keys),
    "glm4moe": GgufFamily(_from_keys),
    "gpt-oss": GgufFamily(_renormalized, has_biases=True, activation="gpt_oss"),
    "granitemoe": GgufFamily(_renormalized),
    "llama": GgufFamily(_renormalized),  # Mixtral.
    "minimax-m2": GgufFamily(_minimax),
    "olmoe": GgufFamily(_softmax),
    "qwen2moe": GgufFamily(_softmax, has_shared_gate=True),
    "qwen35moe": GgufFamily(_renormalized, has_shared_gate=True),
    "qwen3moe": GgufFamily(_renormalized),
    "qwen3next": GgufFamily(_renormalized, has_shared_gate=True),
}
