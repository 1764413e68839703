"""One seeded call of a stage or of the layer, which any backend must answer with the emulator's bits.

A trial's `repr` is all that it takes to repeat it.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from emulate.formats import Format, resolve_format
from emulate.recipe import Recipe, gemm_arithmetic, resolve_recipe
from emulate.routing import Routing
from numoe import steps
from numoe.arrays.host import HOST, host_tensor
from numoe.engine.backends import choose_backend
from numoe.engine.call import Call
from numoe.experts import Experts, fused_experts, fused_experts_backward
from numoe.layer import MoELayer
from numoe.quantized import quantize
from numoe.selftest import inputs
from numoe.testing.bits import assert_same_bits
from numoe.training.explicit import Gradients

Results = dict[str, Any]

GPT_OSS = "gpt_oss"  # The activation.
EXPERT_BIASES, ROUTER_BIAS, SHARED_EXPERT = "expert biases", "a router bias", "a shared expert"
FEATURES = (EXPERT_BIASES, ROUTER_BIAS, SHARED_EXPERT, GPT_OSS)


@dataclass(frozen=True, kw_only=True)
class Trial(ABC):
    seed: int = 0
    wild: bool = True  # Whether inputs hold extremes, zeros, NaNs and infinities.

    @abstractmethod
    def run(self, backend: str, arch: str) -> Results: ...

    def check(self, backend: str, arch: str) -> Results:
        """The backend's results. Raises AssertionError unless they are the emulator's."""
        results = self.run(backend, arch)
        for name, expected in _emulated(
            replace(self, tactic=None) if isinstance(self, GemmTrial) else self, arch
        ).items():
            try:
                assert_same_bits(results[name], expected)
            except AssertionError as difference:
                raise AssertionError(f"{name}: {difference}, in {self}") from None
        return results

    def _rows(self, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        return inputs.rows((self.seed, name), shape, dtype, self.wild)


@dataclass(frozen=True, kw_only=True)
class GemmTrial(Trial):
    """A trial whose GEMMs take a tactic."""

    format: str | Format
    tactic: str | None = None
    recipe: Recipe | None = None

    def _options(self, backend: str, arch: str) -> dict[str, Any]:
        return {"recipe": self.recipe, "tactic": self.tactic, "backend": backend, "arch": arch}


@lru_cache(maxsize=16)
def _emulated(trial: Trial, arch: str) -> Results:
    return trial.run("emulate", arch)


def _activations(format: str | Format, arch: str, recipe: Recipe | None = None) -> Format:
    return resolve_recipe(recipe, resolve_format(format), arch).activations


def _by_name(gradients: Gradients, prefix: str = "") -> Results:
    own = {prefix + name: value for name, value in vars(gradients).items() if value is not None and name != "shared"}
    return own | (_by_name(gradients.shared, "shared ") if gradients.shared else {})


def _tokens(x: np.ndarray, quantized: bool, format: Format) -> Any:
    return quantize(x, format, role="activation", backend="emulate") if quantized else x


@dataclass(frozen=True, kw_only=True)
class Logits(Trial):
    tokens: int
    experts: int
    hidden: int
    dtype: str = "bfloat16"
    router_dtype: str = "bfloat16"

    def run(self, backend: str, arch: str) -> Results:
        call = Call(HOST, choose_backend(backend, arch, None))
        x = self._rows("x", (self.tokens, self.hidden), self.dtype)
        weight = self._rows("router", (self.experts, self.hidden), self.router_dtype)
        tensors = (call.take_rows(host_tensor(array)) for array in (x, weight))
        return {"logits": call.give(call.backend.router_logits(call.memory, *tensors))}


@dataclass(frozen=True, kw_only=True)
class Route(Trial):
    tokens: int
    experts: int
    routing: Routing
    biased: bool = False
    tied: bool = False
    dtype: str = "float32"

    def run(self, backend: str, arch: str) -> Results:
        logits = self._rows("logits", (self.tokens, self.experts), self.dtype)
        bias = self._rows("bias", (self.experts,), np.float32)
        if self.tied:
            with np.errstate(invalid="ignore"):
                logits, bias = np.rint(logits), np.rint(bias)
        ids, weights = steps.route(logits, self.routing, bias if self.biased else None, backend=backend, arch=arch)
        return {"ids": ids, "weights": weights}


@dataclass(frozen=True, kw_only=True)
class Sort(Trial):
    tokens: int
    top_k: int
    experts: int
    spread: str = "ragged"
    dtype: str = "int32"

    def run(self, backend: str, arch: str) -> Results:
        call = Call(HOST, choose_backend(backend, arch, None))
        ids = inputs.indices(self.seed, (self.tokens, self.top_k), self.experts, self.spread, self.dtype)
        results = call.backend.sort(call.memory, call.take(host_tensor(ids)), self.experts)
        return dict(zip(("offsets", "sources", "positions"), map(call.give, results), strict=True))


@dataclass(frozen=True, kw_only=True)
class Gather(Trial):
    format: str
    tokens: int
    top_k: int
    hidden: int
    dtype: str = "float32"
    quantized: bool = False

    def run(self, backend: str, arch: str) -> Results:
        format, experts = _activations(self.format, arch), 5
        x = _tokens(self._rows("x", (self.tokens, self.hidden), self.dtype), self.quantized, format)
        ids = inputs.indices(self.seed, (self.tokens, self.top_k), experts, "ragged")
        return {"rows": steps.gather(x, ids, experts, format=format, backend=backend, arch=arch)[0]}


@dataclass(frozen=True, kw_only=True)
class Quantize(Trial):
    format: str
    role: str
    shape: tuple[int, ...]
    dtype: str = "float32"

    def run(self, backend: str, arch: str) -> Results:
        x = self._rows("x", self.shape, self.dtype)
        if self.role == "weight":  # Only the last rows stay wild, or every block of many rows would hold a NaN.
            x[..., :-4, :] = inputs.rows(self.seed, self.shape, self.dtype, wild=False)[..., :-4, :]
        format = _activations(self.format, arch) if self.role == "activation" else self.format
        return {"x": quantize(x, format, role=self.role, backend=backend, arch=arch)}


@dataclass(frozen=True, kw_only=True)
class Gemm(GemmTrial):
    groups: tuple[int, ...]  # The rows of each.
    columns: int
    depth: int
    margins: tuple[int, int] = (0, 0)  # Rows of no group, before and after.

    def run(self, backend: str, arch: str) -> Results:
        offsets = np.cumsum([self.margins[0], *self.groups], dtype=np.int32)
        values = self._rows("a", (int(offsets[-1]) + self.margins[1], self.depth), np.float32)
        a = _tokens(values, True, _activations(self.format, arch, self.recipe))
        b = inputs.weights(self.seed, self.format, (len(self.groups), self.columns, self.depth), self.wild)
        return {"c": steps.grouped_gemm(a, b, offsets, **self._options(backend, arch))}


@dataclass(frozen=True, kw_only=True)
class Activate(Trial):
    format: str
    rows: int
    width: int

    def run(self, backend: str, arch: str) -> Results:
        weights = resolve_format(self.format)
        recipe = resolve_recipe(None, weights, arch)
        dtype = gemm_arithmetic(weights, recipe).result_dtype
        gate, up = (self._rows(name, (self.rows, self.width), dtype) for name in ("gate", "up"))
        return {"hidden": steps.activate(gate, up, format=recipe.activations, backend=backend, arch=arch)}


@dataclass(frozen=True, kw_only=True)
class Scatter(Trial):
    tokens: int
    top_k: int
    hidden: int
    dtype: str = "bfloat16"
    weights_dtype: str = "float32"
    out_dtype: str = "float32"

    def run(self, backend: str, arch: str) -> Results:
        rows = self._rows("rows", (max(self.tokens, 16), self.hidden), self.dtype)
        positions = inputs.indices(self.seed, (self.tokens, self.top_k), len(rows), "ragged")
        weights = inputs.slot_weights((self.seed, "weights"), positions, len(rows), self.weights_dtype)
        return {"y": steps.scatter(rows, positions, weights, dtype=self.out_dtype, backend=backend, arch=arch)}


@dataclass(frozen=True, kw_only=True)
class _WithExperts(GemmTrial):
    tokens: int
    experts: int
    hidden: int
    width: int
    dtype: str = "bfloat16"
    fused: bool = False  # Whether gate and up are the halves of one array.
    features: tuple[str, ...] = ()  # Any of FEATURES.
    mixed_with: tuple[str, str] | None = None  # The formats of up and down, where `format` is only gate's.
    backward: bool = False  # Whether the results are the gradients.

    def _dy(self) -> np.ndarray:
        return self._rows("dy", (self.tokens, self.hidden), self.dtype)

    def _x(self) -> np.ndarray:
        return self._rows("x", (self.tokens, self.hidden), self.dtype)

    def _experts(self, seed: object, count: int, width: int, formats: tuple[str, ...] | None = None) -> Experts:
        biased, activation = EXPERT_BIASES in self.features, GPT_OSS if GPT_OSS in self.features else "silu"
        format = formats or (self.format if self.mixed_with is None else (self.format, *self.mixed_with))
        return inputs.experts(seed, format, (count, width, self.hidden), self.wild, self.fused, biased, activation)


@dataclass(frozen=True, kw_only=True)
class FusedExperts(_WithExperts):
    top_k: int
    spread: str = "ragged"
    ids_dtype: str = "int32"
    quantized: bool = False

    def run(self, backend: str, arch: str) -> Results:
        x = _tokens(self._x(), self.quantized, _activations(self.format, arch, self.recipe))
        ids = inputs.indices(self.seed, (self.tokens, self.top_k), self.experts, self.spread, self.ids_dtype)
        weights = inputs.slot_weights((self.seed, "weights"), ids, self.experts)
        experts = self._experts(self.seed, self.experts, self.width)
        if self.backward:
            return _by_name(
                fused_experts_backward(self._dy(), x, experts, ids, weights, **self._options(backend, arch))
            )
        return {"y": fused_experts(x, experts, ids, weights, **self._options(backend, arch))}


@dataclass(frozen=True, kw_only=True)
class Layer(_WithExperts):
    routing: Routing
    biased: bool = False
    router_dtype: str = "bfloat16"
    shared_formats: tuple[str, str, str] | None = None  # Those of the routed experts, if None.
    traced: bool = False  # Whether it runs stage by stage, and every stage's result counts.

    def layer(self) -> MoELayer:
        def tame(name: str, *shape: int) -> np.ndarray:
            return inputs.rows((self.seed, name), shape, np.float32, wild=False) / 16

        parts: dict[str, Any] = {"selection_bias": tame("bias", self.experts) if self.biased else None}
        if ROUTER_BIAS in self.features:
            parts["router_bias"] = tame("router bias", self.experts)
        if SHARED_EXPERT in self.features:
            parts["shared"] = self._experts((self.seed, "shared"), 1, self.width + 32, self.shared_formats)
            if self.seed % 2 == 0:
                parts["shared_gate"] = tame("shared gate", self.hidden).astype(self.router_dtype)
        router = tame("router", self.experts, self.hidden).astype(self.router_dtype)
        return MoELayer(router, self.routing, self._experts(self.seed, self.experts, self.width), **parts)

    def run(self, backend: str, arch: str) -> Results:
        if self.backward:
            return _by_name(self.layer().backward(self._dy(), self._x(), **self._options(backend, arch)))
        if self.traced:
            return self.layer().trace(self._x(), **self._options(backend, arch))
        return {"y": self.layer()(self._x(), **self._options(backend, arch))}
