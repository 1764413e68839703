"""How a layer computes, given how its weights are stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from emulate.accumulators import (
    ACCUMULATORS,
    ARCHITECTURES,
    FLOAT32_FMA,
    FP8,
    GGUF_ONLY_ARCHITECTURES,
    Accumulator,
    block_scaled_core,
    resolve_accumulator,
    tensor_core,
)
from emulate.checks import integer, one_of
from emulate.formats import PRESETS, Format, resolve_format
from emulate.formats.ggml import SEGMENT


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What is left as None follows from the weights' formats and the architecture.

    activations: the format of both GEMMs' inputs, as a name or a Format.
    accumulator: how products are summed, as a name or an Accumulator.
    promote_every: how much of K is summed before the partial sum is scaled and added to a float32 total. By default
        the narrowest scale block; never if there are no scales, or the tensor cores or the decoding apply them;
        256 for GGUF types.
    """

    activations: Any = None  # A name given for either of these is replaced by what it names.
    accumulator: Any = None
    promote_every: int | None = None

    def __post_init__(self) -> None:
        if self.activations is not None:
            if isinstance(self.activations, str):  # A GGUF type's name would stand for float32, unnoticed.
                one_of("activations", self.activations, PRESETS, otherwise="a numoe.Format")
            object.__setattr__(self, "activations", resolve_format(self.activations, "activation"))
        if self.accumulator is not None:
            object.__setattr__(self, "accumulator", resolve_accumulator(self.accumulator))
        if self.promote_every is not None:
            object.__setattr__(self, "promote_every", integer("promote_every", self.promote_every, 1))

    def __str__(self) -> str:
        activations = (
            "default activations" if self.activations is None else f"activations {self.activations.describe()}"
        )
        sums = "default sums"
        if self.accumulator is not None:
            name, description = str(self.accumulator), self.accumulator.describe()
            sums = f"sums by {name}" if name == description else f"sums by {name} ({description})"
        promotion = f"; promoted to float32 every {self.promote_every} of K" if self.promote_every else ""
        return f"{activations}; {sums}{promotion}"


class Recipes(NamedTuple):
    """The resolved recipe of each of a layer's GEMMs."""

    gate: Recipe
    up: Recipe
    down: Recipe
    shared: "Recipes | None" = None

    @property
    def activations(self) -> Format:
        """The format that the gate takes tokens in."""
        return self.gate.activations


def each_gemm(recipe: Recipe | Recipes) -> Recipes:
    return recipe if isinstance(recipe, Recipes) else Recipes(recipe, recipe, recipe)


def resolve_recipe(recipe: Recipe | None, weight_format: Format, arch: str) -> Recipe:
    """The recipe with its defaults filled in, for one GEMM."""
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"recipe is {recipe!r}; it must be a Recipe or None")
    one_of("arch", arch, ARCHITECTURES + GGUF_ONLY_ARCHITECTURES * weight_format.gguf)
    return _resolve(recipe or Recipe(), weight_format, arch)


def resolve_recipes(recipe: Recipe | None, formats: Sequence[Format], arch: str) -> Recipes:
    """For the formats of gate, up and down, and then of a shared expert's three if there is one."""
    gate, up, down = (resolve_recipe(recipe, format, arch) for format in formats[:3])
    return Recipes(gate, up, down, resolve_recipes(recipe, formats[3:], arch) if formats[3:] else None)


@lru_cache(maxsize=1024)
def _resolve(recipe: Recipe, weights: Format, arch: str) -> Recipe:
    activations = recipe.activations or _default_activations(weights, arch)
    accumulator = recipe.accumulator or _default_accumulator(activations, weights, arch)
    interval = recipe.promote_every
    if accumulator.block_scaled:
        if reason := _scale_refusal(accumulator, activations, weights):
            raise ValueError(reason)
        if interval and interval % accumulator.products:
            raise ValueError(f"promote_every is {interval}; it must be a multiple of the step, {accumulator.products}")
    elif widths := [f.block[1] for f in (activations, weights) if f.block and not decodes(activations, weights)]:
        if interval and interval > min(widths):
            raise ValueError(
                f"promote_every is {interval}, but the scale changes every {min(widths)} of K; "
                f"it must be at most {min(widths)}"
            )
        interval = interval or min(widths)
    elif weights.gguf:
        interval = interval or SEGMENT
    return Recipe(activations=activations, accumulator=accumulator, promote_every=interval)


def _scale_refusal(core: Accumulator, *formats: Format) -> str | None:
    reasons = (core.scale_refusal(f.element_type.name, f.scale, f.block and f.block[1]) for f in formats)
    return next(filter(None, reasons), None)


def _is_mx(weights: Format) -> bool:
    return _scale_refusal(ACCUMULATORS["mxf8f6f4"], weights) is None


def _is_block_scaled(weights: Format) -> bool:
    """Whether Blackwell's tensor cores apply the format's scales. Then a code times its scale also fits bf16."""
    return _is_mx(weights) or _scale_refusal(ACCUMULATORS["mxf4"], weights) is None


def decodes(activations: Format, weights: Format) -> bool:
    """Whether the weights' codes are multiplied by their block scales, into bf16, before they meet the activations."""
    return activations.element == "bf16" and _is_block_scaled(weights)


def _default_activations(weights: Format, arch: str) -> Format:
    if weights.gguf:
        return Format("fp32")
    if _is_block_scaled(weights) and arch != "sm_90":
        name = "mxfp8" if _is_mx(weights) else "nvfp4" if weights.scale == "e4m3" else "mxfp4"
        return resolve_format(name, "activation")
    if weights.element in FP8 and weights.block is not None and not _is_block_scaled(weights):
        global_scale = weights.global_scale and "row"
        return Format(weights.element, block=(1, weights.block[1]), scale=weights.scale, global_scale=global_scale)
    return Format(weights.element if weights.element in ("fp16", "fp32") else "bf16")


def _default_accumulator(activations: Format, weights: Format, arch: str) -> Accumulator:
    if weights.gguf:
        return FLOAT32_FMA
    a, b = activations.element_type.name, "bf16" if decodes(activations, weights) else weights.element_type.name
    core = block_scaled_core(a, b, arch)
    if core and activations.scale == weights.scale and not _scale_refusal(core, activations, weights):
        return core
    return tensor_core(a, b, arch) or FLOAT32_FMA


def _in_full(recipe: Recipe, weights: Format) -> str:
    return f"weights {weights}{', decoded to bf16' * decodes(recipe.activations, weights)}; {recipe}"


def _in_brief(recipe: Recipe, weights: Format) -> str:
    decoded = ", weights decoded to it" * decodes(recipe.activations, weights)
    sums = "float32 FMAs" if recipe.accumulator == FLOAT32_FMA else recipe.accumulator
    promotion = f", promoted every {recipe.promote_every}" if recipe.promote_every else ""
    return f"activations {recipe.activations}{decoded}; sums by {sums}{promotion}"


def describe(recipes: Recipes, formats: Sequence[Format], *, brief: bool = False) -> str:
    """How the GEMMs compute, on weights in the formats that `resolve_recipes` took."""
    texts = list(map(_in_brief if brief else _in_full, recipes[:3], formats))
    names = ("gate", "up", "down")
    if len(set(texts)) > 1:
        texts = [f"{' and '.join(n for n, t in zip(names, texts, strict=True) if t == text)}: {text}" for text in texts]
    text = " | ".join(dict.fromkeys(texts))
    shared = describe(recipes.shared, formats[3:], brief=brief) if recipes.shared else text
    return text if shared == text else f"{text} | shared expert: {shared}"


def result_dtype(weight_format: Format) -> np.dtype:
    """The type that a GEMM's sum is rounded to."""
    if weight_format.gguf:
        return np.dtype(np.float32)
    return resolve_format("fp16" if weight_format.element == "fp16" else "bf16").dtype
