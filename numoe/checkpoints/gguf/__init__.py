"""One MoE layer out of a GGUF file."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from emulate.checks import one_of
from emulate.formats import Format, quantizers
from emulate.formats.quantizers import Encoded
from numoe.arrays import checks
from numoe.checkpoints.block import Stack
from numoe.checkpoints.gguf.architectures import ROUTINGS, Keys
from numoe.checkpoints.gguf.files import GgufFile
from numoe.experts import Experts
from numoe.quantized import Quantized

_ROUTER = "ffn_gate_inp.weight"
_ANY_ROUTER = re.compile(rf"blk\.(\d+)\.{re.escape(_ROUTER)}")
_OF_THE_BLOCK = ("ffn_gate", "ffn_up", "ffn_down", "exp_probs")  # How the names of a layer's MoE tensors begin.


def read_gguf_layer(
    path: Path, layer: int, formats: Sequence[Format | None], choose: Callable[[int], range]
) -> dict[str, Any]:
    """See `read_layer`. Experts that keep their type stay in the file's memory map."""
    file = GgufFile(path)
    architecture = file.value("general.architecture")
    one_of(f"the architecture of {file.name}", architecture, ROUTINGS)
    keys = Keys(file, architecture)
    tensors = _Tensors(file, layer, keys.size("block_count"))
    routing, count, hidden = ROUTINGS[architecture](keys), keys.size("expert_count"), keys.size("embedding_length")
    routing.check(count)

    arguments: dict[str, Any] = {"routing": routing, "router_weight": _floats(tensors.take(_ROUTER, count, hidden))}
    if tensors.has("exp_probs_b.bias"):
        arguments["selection_bias"] = _floats(tensors.take("exp_probs_b.bias", count))
    elif routing.groups > 1:  # llama.cpp always scores a group by its best two, as numoe does given a bias.
        arguments["selection_bias"] = np.zeros(count, np.float32)
    wanted = choose(count)
    networks = {"experts": [m.matrix(slice(wanted.start, wanted.stop)) for m in tensors.network("exps", hidden, count)]}
    if tensors.has("ffn_down_shexp.weight"):
        networks["shared"] = [matrix.matrix(None) for matrix in tensors.network("shexp", hidden)]
        if architecture == "qwen35moe":
            gate = "ffn_gate_inp_shexp.weight"
            arguments["shared_gate"] = _floats(tensors.take(gate, *[1] * (tensors.rank(gate) - 1), hidden))
    tensors.finish()
    return arguments | {name: Experts(*map(_in_format, matrices, formats)) for name, matrices in networks.items()}


class _Tensors:
    """Those of one layer's MoE block. Each is taken once, so that one which nobody expects is noticed."""

    def __init__(self, file: GgufFile, layer: int, layers: int) -> None:
        self._name, self._prefix = file.name, f"blk.{layer}."
        if layer >= layers:
            raise ValueError(f"layer is {layer}, but {file.name} has only layers 0 to {layers - 1}")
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

    def take(self, name: str, *shape: int | str) -> Encoded:
        if not self.has(name):
            raise ValueError(f"{self._name} has no tensor {self._prefix}{name}")
        return self._left.pop(self._prefix + name).mapped(*shape)

    def network(self, suffix: str, hidden: int, *count: int) -> list[Encoded]:
        """Gate, up and down."""
        down = self.take(f"ffn_down_{suffix}.weight", *count, hidden, "I")
        width = down.shape[-1]
        checks.check_width(self._name, "H", hidden)
        checks.check_width(self._name, "I", width)
        if not self.has(fused_name := f"ffn_gate_up_{suffix}.weight"):
            return [*(self.take(f"ffn_{name}_{suffix}.weight", *count, width, hidden) for name in ("gate", "up")), down]
        fused = self.take(fused_name, *count, 2 * width, hidden)
        return [*(fused._replace(data=half) for half in np.split(fused.data, 2, axis=-2)), down]

    def finish(self) -> None:
        if self._left:
            raise ValueError(f"{self._name} has the tensor {min(self._left)}, for which numoe's layer has no place")


def _floats(tensor: Encoded) -> np.ndarray:
    return quantizers.code_values(tensor.data, tensor.format)


def _in_format(matrices: Encoded, format: Format | None) -> Quantized:
    if format in (None, matrices.format):
        return Quantized(matrices.data, None, matrices.format)
    stack = Stack(len(matrices.data), format)
    for expert in range(len(matrices.data)):
        stack.put(expert, Encoded(_floats(matrices.matrix(expert)), None, Format("gguf_f32")))
    return stack.quantized()
