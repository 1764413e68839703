"""What is timed: the models' shapes, the routing drawn for them, and the least time that a case can take."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from emulate.architectures import DEFAULT_ARCH
from emulate.formats import PRESETS, Format, resolve_format
from emulate.recipe import Recipe, resolve_recipe
from numoe.tactics.table import refusal

# Ceilings measured on an H100 80GB HBM3: plain reads, and cuBLAS's dense GEMM (with block scales for FP8).
BYTES_PER_SECOND = 3.10e12
OPERATIONS_PER_SECOND = {8: 1313e12, 16: 798e12, 32: 67e12}  # By the activations' bits. The last is the data sheet's.

# The types of gate and up, and of down, as `llama-quantize` gives them to the layers that it spends more on.
GGUF_MIXES = {
    "q3_k_m": ("q3_k", "q5_k"),
    "q4_k_m": ("q4_k", "q6_k"),
    "q8_0": ("q8_0", "q8_0"),
    "gguf_bf16": ("gguf_bf16", "gguf_bf16"),
}
FORMATS = (*PRESETS, *GGUF_MIXES)
ACTIVATIONS = ("bf16", "fp8_block")
ROUTINGS = ("uniform", "skewed")


@dataclass(frozen=True)
class Shape:
    """One GPU's share of a layer: the first `experts` of `global_experts`."""

    name: str
    experts: int
    global_experts: int
    top_k: int
    hidden: int
    width: int
    activation: str = "silu"
    biased: bool = False


SHAPES = {
    shape.name: shape
    for shape in (
        Shape("deepseek", experts=32, global_experts=256, top_k=8, hidden=7168, width=2048),  # A shard of DeepSeek-V3.
        Shape("qwen3", experts=128, global_experts=128, top_k=8, hidden=2048, width=768),  # Qwen3-30B-A3B.
        Shape("qwen3.5", experts=256, global_experts=256, top_k=8, hidden=2048, width=512),  # Qwen3.5-35B-A3B.
        Shape("granite", experts=32, global_experts=32, top_k=8, hidden=1024, width=512),  # Granite 3.1 1B-A400M.
        Shape("olmoe", experts=64, global_experts=64, top_k=8, hidden=2048, width=1024),  # OLMoE-1B-7B.
        Shape("mixtral", experts=8, global_experts=8, top_k=2, hidden=4096, width=14336),  # Mixtral 8x7B.
        Shape("gpt-oss", experts=32, global_experts=32, top_k=4, hidden=2880, width=2880),  # gpt-oss-20b's sizes.
        Shape("gpt-oss-3072", experts=32, global_experts=32, top_k=4, hidden=3072, width=3072),  # As others pad them.
        Shape("gpt-oss-true", 32, 32, top_k=4, hidden=2880, width=2880, activation="gpt_oss", biased=True),
    )
}
STANDARD_SHAPES = ("deepseek", "qwen3")
STANDARD_TOKENS = (1, 16, 128, 1024, 4096, 16384)
TRAINING_CASES = (("qwen3", 16384), ("qwen3", 4096), ("granite", 16384), ("olmoe", 16384), ("mixtral", 8192))


@dataclass(frozen=True)
class BenchCase:
    """With `whole_layer`, the call starts from 16-bit tokens, and a router over the local experts picks the ids."""

    shape: Shape
    tokens: int
    format: str = "fp8_block"
    routing: str = "uniform"
    whole_layer: bool = False
    activations: str | None = None

    def __post_init__(self) -> None:
        if self.tokens < 1:
            raise ValueError(f"tokens is {self.tokens}; a case needs at least 1")
        if self.format not in FORMATS:
            raise ValueError(f"format is {self.format!r}; the benchmark has {', '.join(FORMATS)}")
        if self.routing not in ROUTINGS:
            raise ValueError(f"routing is {self.routing!r}; the benchmark has {', '.join(ROUTINGS)}")
        if self.whole_layer and self.routing != "uniform":
            raise ValueError(f"routing is {self.routing!r}, but the whole layer takes its routing from its router")
        if self.activations and (reason := refusal(DEFAULT_ARCH, self.weights[0], self.recipe)):
            raise ValueError(f"activations is {self.activations!r}, but {reason}")

    @property
    def weights(self) -> list[Format]:
        return [resolve_format(name) for name in weight_formats(self.format)]

    @property
    def recipe(self) -> Recipe | None:
        return Recipe(activations=self.activations) if self.activations else None

    @property
    def token_format(self) -> str:
        """What the experts are given. Other formats than these are quantised or widened by the call."""
        name = self.activations or self.format
        return name if name in ("fp8_block", "fp8_channel", "fp16") else "bf16"

    def __str__(self) -> str:
        return f"{self.shape.name} T={self.tokens}"


def make_cases(
    shapes: Iterable[str] = STANDARD_SHAPES,
    tokens: Iterable[int] = STANDARD_TOKENS,
    *,
    format: str = "fp8_block",
    activations: str | None = None,
    routing: str = "uniform",
    whole_layer: bool = False,
) -> list[BenchCase]:
    """Each shape at each token count; by default the 12 standard cases."""
    counts = list(dict.fromkeys(tokens))
    options = format, routing, whole_layer, activations
    return [BenchCase(SHAPES[name], count, *options) for name in dict.fromkeys(shapes) for count in counts]


def draw_ids(case: BenchCase) -> np.ndarray:
    """int32 [T, k]: each token's distinct global experts, drawn again until at least one slot is local.

    Skewed routing follows Zipf's law: the expert of rank r has weight 1 / r, and the ranks are shuffled.
    """
    shape = case.shape
    rng = np.random.default_rng(case.tokens)
    ranks = np.random.default_rng(0).permutation(shape.global_experts) + 1
    while True:
        keys = rng.random((case.tokens, shape.global_experts))
        if case.routing == "skewed":
            keys = -np.log1p(-keys) * ranks  # Exponential clocks: the first k to ring are a weighted sample.
        ids = np.argsort(keys, axis=1)[:, : shape.top_k].astype(np.int32)
        if (ids < shape.experts).any():
            return ids


def rows_per_expert(ids: np.ndarray, experts: int) -> np.ndarray:
    return np.bincount(ids[(ids >= 0) & (ids < experts)], minlength=experts)


def weight_formats(format: str) -> tuple[str, str]:
    """That of gate and up, and that of down."""
    return GGUF_MIXES.get(format, (format, format))


def floor_us(case: BenchCase, ids: np.ndarray) -> float:
    """The larger of an H100's times to move what must move once, and to do the multiplications."""
    shape, (gate, down) = case.shape, case.weights
    rows = rows_per_expert(ids, shape.experts)
    expert_bits = 2 * gate.stored_bits((shape.width, shape.hidden)) + down.stored_bits((shape.hidden, shape.width))
    activation_bits = resolve_recipe(case.recipe, gate, DEFAULT_ARCH).activations.element_type.bits
    token_bits = 16 if case.whole_layer else min(activation_bits, 16)
    tokens_read = np.count_nonzero((ids < shape.experts).any(axis=1))
    bits = np.count_nonzero(rows) * expert_bits + shape.hidden * (tokens_read * token_bits + case.tokens * 16)
    operations = 2 * int(rows.sum()) * 3 * shape.hidden * shape.width
    return 1e6 * float(max(bits / 8 / BYTES_PER_SECOND, operations / OPERATIONS_PER_SECOND[activation_bits]))
