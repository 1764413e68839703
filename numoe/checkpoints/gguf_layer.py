"""One MoE layer out of a GGUF file."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from emulate.checks import one_of
from emulate.formats import Format, quantizers
from emulate.formats.quantizers import QuantizedArray
from numoe.arrays import checks
from numoe.checkpoints.gguf_file import GgufFile, GgufTensor
from numoe.checkpoints.gguf_keys import FAMILIES, LayerKeys, check_activation, scores_groups_by_two
from numoe.checkpoints.gguf_sources import GgufSource
from numoe.checkpoints.stack import Stack
from numoe.experts import Experts
from numoe.quantized import Quantized

_PROJECTIONS = ("gate", "up", "down")
_ROUTER = "ffn_gate_inp.weight"
_ANY_ROUTER = re.compile(rf"blk\.(\d+)\.{re.escape(_ROUTER)}")
_OF_THE_BLOCK = ("ffn_gate", "ffn_up", "ffn_down", "exp_probs")  # How the names of a layer's MoE tensors begin.


def read_gguf_layer(
    path: GgufSource, layer: int, formats: Sequence[Format | None], choose: Callable[[int], range]
) -> dict[str, Any]:
    """See `read_layer`."""
    file = GgufFile(path)
    architecture: Any = file.values.get("general.architecture")
    one_of(f"the architecture of {file.name}", architecture, FAMILIES)
    family, keys = FAMILIES[architecture], LayerKeys(file, architecture, layer)
    tensors = _BlockTensors(file, layer)
    routing, count, hidden = family.routing(keys), keys.size("expert_count"), keys.size("embedding_length")
    routing.check(count)
    check_activation(keys)

    arguments: dict[str, Any] = {"routing": routing, "router_weight": tensors.floats(_ROUTER, count, hidden)}
    if tensors.has("exp_probs_b.bias"):
        arguments["selection_bias"] = tensors.floats("exp_probs_b.bias", count)
    elif scores_groups_by_two(keys, routing):  # As numoe does given a bias.
        arguments["selection_bias"] = np.zeros(count, np.float32)
    routed, chosen, biases = tensors.network("exps", hidden, count), choose(count), {}
    if family.has_biases:
        arguments["router_bias"] = tensors.floats("ffn_gate_inp.bias", count)
        for part, projection in zip(_PROJECTIONS, routed, strict=True):
            bias = tensors.floats(f"ffn_{part}_exps.bias", count, len(projection.rows))
            biases[f"{part}_bias"] = bias[chosen.start : chosen.stop]
    networks: dict[str, tuple[list[_GgufProjection], range, dict[str, Any]]] = {"experts": (routed, chosen, biases)}
    if tensors.has("ffn_down_shexp.weight") or keys.get("expert_shared_count", int):
        networks["shared"] = tensors.network("shexp", hidden), range(1), {}
        if family.has_shared_gate:
            gate = "ffn_gate_inp_shexp.weight"
            arguments["shared_gate"] = tensors.floats(gate, *[1] * (tensors.rank(gate) - 1), hidden)
    tensors.finish()
    parts = (
        part for projections, wanted, _ in networks.values() for each in projections for part in each.parts(wanted)
    )
    path.source.prefetch((part.span for part in parts), f"layer {layer} of {file.name}")
    for name, (projections, wanted, options) in networks.items():
        matrices = (projection.read(wanted, format) for projection, format in zip(projections, formats, strict=True))
        arguments[name] = Experts(*matrices, activation=family.activation, **options)
    return arguments


class _GgufProjection(NamedTuple):
    """Some rows of each of a tensor's matrices: all of them, unless gate and up are fused."""

    tensor: GgufTensor
    rows: range

    def parts(self, experts: range) -> list[GgufTensor]:
        *_, height, columns = self.tensor.shape
        all_rows = self.tensor._replace(shape=(experts.stop * height, columns))
        start, stop = self.rows.start, self.rows.stop
        return [all_rows.part(range(expert * height + start, expert * height + stop)) for expert in experts]

    def read(self, experts: range, format: Format | None) -> Quantized:
        stack = Stack(len(experts), format)
        for index, part in enumerate(self.parts(experts)):
            matrix = part.read()
            if format not in (None, matrix.format):
                matrix = QuantizedArray(_values(matrix), None, Format("gguf_f32"))
            stack.put(index, matrix)
        return stack.quantized()


class _BlockTensors:
    """Those of one layer's MoE block. Each is taken once, so that one which nobody expects is noticed."""

    def __init__(self, file: GgufFile, layer: int) -> None:
        self._name, self._prefix = file.name, f"blk.{layer}."
        if self._prefix + _ROUTER not in file.tensors:
            routers = [match[1] for name in file.tensors if (match := _ANY_ROUTER.fullmatch(name))]
            others = f"the first with experts is {min(map(int, routers))}" if routers else "it has no experts at all"
            raise ValueError(f"layer {layer} of {file.name} is dense; {others}")
        starts = tuple(self._prefix + start for start in _OF_THE_BLOCK)
        self._left = {name: tensor for name, tensor in file.tensors.items() if name.startswith(starts)}

    def has(self, name: str) -> bool:
        return self._prefix + name in self._left

    def rank(self, name: str) -> int:
        return len(self._left[self._prefix + name].shape) if self.has(name) else 1

    def floats(self, name: str, *shape: int) -> np.ndarray:
        return _values(self._take(name, *shape).read())

    def network(self, suffix: str, hidden: int, *count: int) -> list[_GgufProjection]:
        """Gate, up and down."""
        down = _GgufProjection(self._take(f"ffn_down_{suffix}.weight", *count, hidden, "I"), range(hidden))
        width = down.tensor.shape[-1]
        checks.check_width(self._name, "H", hidden)
        checks.check_width(self._name, "I", width)
        if self.has(fused_name := f"ffn_gate_up_{suffix}.weight"):
            fused = self._take(fused_name, *count, 2 * width, hidden)
            return [_GgufProjection(fused, range(width)), _GgufProjection(fused, range(width, 2 * width)), down]
        gate, up = (self._take(f"ffn_{name}_{suffix}.weight", *count, width, hidden) for name in ("gate", "up"))
        return [_GgufProjection(gate, range(width)), _GgufProjection(up, range(width)), down]

    def finish(self) -> None:
        if self._left:
            raise ValueError(f"{self._name} has the tensor {min(self._left)}, for which numoe's layer has no place")

    def _take(self, name: str, *shape: int | str) -> GgufTensor:
        if not self.has(name):
            raise ValueError(f"{self._name} has no tensor {self._prefix}{name}")
        return self._left.pop(self._prefix + name).checked(*shape)


def _values(tensor: QuantizedArray) -> np.ndarray:
    return quantizers.code_values(tensor.data, tensor.format)
