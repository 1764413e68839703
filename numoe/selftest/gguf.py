"""Trials of the GGUF kernels. Quantised weights are random bytes under sane factors, so every code and scale occurs."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emulate.formats import Format
from emulate.formats.ggml import halves_at
from emulate.routing import Routing
from numoe.experts import Experts, fused_experts
from numoe.layer import MoELayer
from numoe.quantized import Quantized, quantize
from numoe.selftest import inputs
from numoe.selftest.seeded_random import SeededRandom
from numoe.selftest.trials import Results, Trial
from numoe.tactics.table import FMA_TACTICS, PER_TOKEN, REQUEST_LISTS

Types = tuple[str, str, str]  # Of gate, up and down.

# Each type is here once or twice. The widths of the first two need no whole segments.
MIXES: tuple[Types, ...] = (
    ("q8_0", "gguf_bf16", "q5_0"),
    ("q5_1", "gguf_f32", "gguf_f16"),
    ("q4_k", "q4_k", "q6_k"),
    ("q3_k", "q5_k", "q4_0"),
)


def random_weights(seed: object, name: str, shape: tuple[int, int, int]) -> Quantized:
    """[E, N, K] that roughly keep their inputs' size. Factors have either sign, and some are subnormal or zero."""
    format, rng, size = Format(name), SeededRandom(seed), 2.0 ** -(shape[2].bit_length() // 2)
    if (kind := format.block_type) is None:
        return quantize(inputs.rows(seed, shape, np.float32, wild=False) * size, format, backend="emulate")
    data = rng.integers(format.data_shape(shape), 0, 255).astype(np.uint8)
    blocks = kind.blocks(data)
    for offset, fields in (kind.d, (kind.codes, kind.scales)), (kind.m, (kind.mins,)):
        if offset is not None:
            unit = size / np.prod([field.largest + 1 for field in fields if field]) / 1024
            factors = rng.sprinkle(rng.integers((len(blocks), 1), -2047, 2047) * unit, [0, -0.0, 2.0**-24], 16)
            halves_at(blocks, offset)[...] = factors
    return Quantized(data, None, format)


@dataclass(frozen=True, kw_only=True)
class _WithTypes(Trial):
    types: Types
    tactic: str | None = None
    tokens: int
    top_k: int
    experts: int
    hidden: int
    width: int
    dtype: str = "bfloat16"
    biased: bool = False
    activation: str = "silu"

    def _x(self) -> np.ndarray:
        return self._rows("x", (self.tokens, self.hidden), self.dtype)

    def _experts(self, name: str, types: Types, count: int, width: int) -> Experts:
        shapes = {"gate": (width, self.hidden), "up": (width, self.hidden), "down": (self.hidden, width)}
        matrices, biases = [], {}
        for (part, shape), kind in zip(shapes.items(), types, strict=True):
            matrices.append(random_weights((self.seed, name, part), kind, (count, *shape)))
            if self.biased:
                biases[f"{part}_bias"] = inputs.rows((self.seed, name, part), (count, shape[0]), np.float32, False)
        return Experts(*matrices, activation=self.activation, **biases)


@dataclass(frozen=True, kw_only=True)
class GgufExperts(_WithTypes):
    spread: str = "ragged"
    ids_dtype: str = "int32"

    def run(self, backend: str, arch: str) -> Results:
        ids = inputs.indices(self.seed, (self.tokens, self.top_k), self.experts, self.spread, self.ids_dtype)
        weights = inputs.slot_weights((self.seed, "weights"), ids, self.experts)
        experts = self._experts("routed", self.types, self.experts, self.width)
        return {"y": fused_experts(self._x(), experts, ids, weights, tactic=self.tactic, backend=backend, arch=arch)}


@dataclass(frozen=True, kw_only=True)
class GgufLayer(_WithTypes):
    shared_types: Types | None = None
    shared_width: int = 256
    shared_gate: bool = False
    traced: bool = False

    def layer(self) -> MoELayer:
        router = inputs.rows((self.seed, "router"), (self.experts + 1, self.hidden), self.dtype, wild=False) / 16
        parts: dict[str, Any] = {}
        if self.shared_types:
            parts["shared"] = self._experts("shared", self.shared_types, 1, self.shared_width)
            parts["shared_gate"] = router[-1] if self.shared_gate else None
        experts = self._experts("routed", self.types, self.experts, self.width)
        return MoELayer(router[:-1], Routing(self.top_k), experts, **parts)

    def run(self, backend: str, arch: str) -> Results:
        options: dict[str, Any] = {"tactic": self.tactic, "backend": backend, "arch": arch}
        return self.layer().trace(self._x(), **options) if self.traced else {"y": self.layer()(self._x(), **options)}


def experts_trial(types: Types, tactic: str | None, large: bool) -> GgufExperts:
    """Where the types allow it, the last segment is short and the number of tiles is odd.

    Large ones give each warp several segments, each expert several lists and each persistent block several of them.
    """
    hidden, width = (2336, 800) if large else (288, 96)
    hidden, width = (_whole(size, names) for size, names in ((hidden, types[:2]), (width, types[2:])))
    tokens, top_k, experts = (301, 5, 5) if large else (7, 2, 3)
    return GgufExperts(
        types=types, tactic=tactic, tokens=tokens, top_k=top_k, experts=experts, hidden=hidden, width=width
    )


def _whole(size: int, names: tuple[str, ...]) -> int:
    block = max(kind.values if (kind := Format(name).block_type) else 32 for name in names)
    return -(-size // block) * block


def layer_trial(tactic: str | None, large: bool) -> GgufLayer:
    """With biases, and a gated shared expert of other types and another width."""
    sizes = {"tokens": 3, "top_k": 2, "experts": 3, "hidden": 256, "width": 256, "shared_width": 96}
    small = GgufLayer(types=MIXES[2], shared_types=MIXES[0], shared_gate=True, biased=True, tactic=tactic, **sizes)  # type: ignore[arg-type]
    return replace(small, tokens=77, top_k=9, experts=40, hidden=768) if large else small


def gguf_trials(large: bool) -> dict[str, Trial]:
    """They launch each of the kernels, and decode each type."""
    trials: dict[str, Trial] = {f"GGUF {'/'.join(mix)}": experts_trial(mix, PER_TOKEN, large) for mix in MIXES}
    trials |= {f"GGUF layer, {tactic}": layer_trial(tactic, large) for tactic in FMA_TACTICS}
    traced = replace(layer_trial(REQUEST_LISTS, large), types=("q6_k",) * 3, shared_types=None, traced=True)
    return trials | {"GGUF layer, stage by stage": traced}
