"""The emulator as a backend: `emulate`'s NumPy functions on tensors in host memory."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from emulate import routing as routers
from emulate.activations import ResolvedActivation
from emulate.formats import Format, quantizers
from emulate.layer import pipeline, steps
from emulate.layer.experts import Biases, ExpertArrays, SharedExpert
from emulate.recipe import Recipe
from emulate.routing import Routing
from numoe.arrays.host import HOST, host_array, host_tensor
from numoe.arrays.tensor import BFLOAT16, FLOAT32, INT32, Encoded, Memory, Tensor
from numoe.engine.layouts import AS_STORED, WeightLayout
from numoe.engine.protocol import Backend, ExpertWeights, Plan, Shared


def as_arrays(encoded: Encoded) -> quantizers.QuantizedArray:
    data, scales, format, *others = encoded
    return quantizers.QuantizedArray(host_array(data), _array(scales), format, *map(_array, others))


def as_network(experts: ExpertWeights) -> ExpertArrays:
    biases = Biases(*map(_array, (experts.gate_bias, experts.up_bias, experts.down_bias)))
    return ExpertArrays(
        as_arrays(experts.gate), as_arrays(experts.up), as_arrays(experts.down), experts.activation, biases
    )


def as_shared_expert(
    shared: Shared | None, x: Any, weights_of: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> SharedExpert | None:
    """`weights_of` takes the tokens and the gate."""
    if shared is None:
        return None
    weights = np.ones(len(x), FLOAT32) if shared.gate is None else weights_of(x, host_array(shared.gate))
    return SharedExpert(as_network(shared.experts), weights)


def _array(tensor: Tensor | None) -> np.ndarray | None:
    return None if tensor is None else host_array(tensor)


def _as_tensors(encoded: quantizers.QuantizedArray) -> Encoded:
    optional = encoded.scales, encoded.global_scale, encoded.zero_points
    scales, *others = (None if array is None else host_tensor(array) for array in optional)
    return Encoded(host_tensor(encoded.data), scales, encoded.format, *others)


def _tokens(x: Tensor | Encoded) -> np.ndarray | quantizers.QuantizedArray:
    return as_arrays(x) if isinstance(x, Encoded) else host_array(x)


class EmulatedBackend:
    """See `Backend`. It takes any format, recipe and activation, and every tactic gives the same bits."""

    name = "emulate"
    device: int | None = None

    def __init__(self, arch: str) -> None:
        self.arch = arch

    def refusal(self, weights: Format, recipe: Recipe, activation: ResolvedActivation = "silu") -> str | None:
        return None

    def quantize_refusal(self, format: Format) -> str | None:
        return None

    def quantize(self, memory: Memory, x: Tensor, format: Format) -> Encoded:
        return _as_tensors(quantizers.quantize(host_array(x), format))

    def layout(self, weights: Format, recipe: Recipe) -> WeightLayout:
        return AS_STORED

    def router_logits(self, memory: Memory, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return host_tensor(routers.router_logits(host_array(x), host_array(weight), self.arch, _array(bias)))

    def route(self, memory: Memory, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        ids, weights = routers.route(host_array(logits), routing, _array(bias))
        return host_tensor(ids), host_tensor(weights)

    def sort(self, memory: Memory, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
        offsets, sources, positions = steps.sort(host_array(ids), experts)
        return host_tensor(offsets), host_tensor(sources), host_tensor(positions)

    def gather(self, memory: Memory, x: Tensor | Encoded, sources: Tensor, format: Format) -> Encoded:
        return _as_tensors(steps.gather(_tokens(x), host_array(sources), format))

    def grouped_gemm(
        self,
        memory: Memory,
        a: Encoded,
        b: Encoded,
        offsets: Tensor,
        recipe: Recipe,
        tactic: str | None,
        bias: Tensor | None = None,
    ) -> Tensor:
        return host_tensor(steps.grouped_gemm(as_arrays(a), as_arrays(b), host_array(offsets), recipe, _array(bias)))

    def activate(
        self, memory: Memory, gate: Tensor, up: Tensor, activation: ResolvedActivation, format: Format
    ) -> Encoded:
        return _as_tensors(steps.activate(host_array(gate), host_array(up), activation, format))

    def scatter(self, memory: Memory, rows: Tensor, positions: Tensor, weights: Tensor, out: Tensor) -> None:
        HOST.write(out, steps.scatter(host_array(rows), host_array(positions), host_array(weights), out.dtype))

    def fused_experts(
        self,
        memory: Memory,
        x: Tensor | Encoded,
        plan: Plan,
        ids: Tensor,
        weights: Tensor,
        tactic: str | None,
        out: Tensor,
    ) -> None:
        tokens = _tokens(x)
        gate, up, down, activation, biases = as_network(plan.weights)
        shared = as_shared_expert(plan.weights.shared, tokens, partial(routers.shared_weights, arch=self.arch))
        slots = host_array(ids), host_array(weights)
        y = pipeline.fused_experts(
            tokens, gate, up, down, *slots, plan.recipes, activation, out.dtype, biases=biases, shared=shared
        )
        HOST.write(out, y)

    def layer(self, memory: Memory, x: Tensor, plan: Plan, tactic: str | None, out: Tensor) -> None:
        router = plan.router
        assert router is not None
        logits = self.router_logits(memory, x, router.weight, router.bias)
        ids, weights = self.route(memory, logits, router.routing, router.selection_bias)
        self.fused_experts(memory, x, plan, ids, weights, tactic, out)

    def warmup(self, plan: Plan, max_tokens: int) -> None:
        """One token has Numba compile the emulator's loops."""
        shape = (1, plan.weights.gate.shape[2])
        x, out = host_tensor(np.ones(shape, BFLOAT16)), HOST.empty(shape, BFLOAT16)
        if plan.router is not None:
            return self.layer(HOST, x, plan, None, out)
        ids, weights = host_tensor(np.zeros((1, 1), INT32)), host_tensor(np.ones((1, 1), FLOAT32))
        self.fused_experts(HOST, x, plan, ids, weights, None, out)


@cache
def emulate_backend(arch: str) -> Backend:
    return EmulatedBackend(arch)
