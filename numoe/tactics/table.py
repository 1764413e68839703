"""The one table from weights, a recipe and an architecture to the GEMMs that run them.

It follows from the presets and from what each mainloop takes. Refusals, tile choice and the self-test all read it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache

from emulate.accumulators import FLOAT32_FMA
from emulate.architectures import ARCHITECTURES
from emulate.checks import one_of
from emulate.formats import PRESETS, Format, resolve_format
from emulate.formats.ggml import TYPE_NAMES
from emulate.formats.presets import FORMAT_NAMES
from emulate.recipe import Recipe, gemm_arithmetic, resolve_recipe
from numoe.tactics.tiles import Tactic, tactics_of
from ptx.gemm.mainloops import has_kernel
from ptx.gemm.spec import GemmSpec
from ptx.targets import target_named

# The kernels that use no tensor core are the same on every architecture.
FMA_TACTICS = PER_TOKEN, REQUEST_LISTS = "per_token", "request_lists"
FMA_FORMATS = TYPE_NAMES
_FMA_WEIGHTS = frozenset(map(resolve_format, FMA_FORMATS))
_DECODED_WEIGHTS_MEET = "bf16", "fp8_block"


@dataclass(frozen=True, eq=False)
class GemmKernels:
    """An entry of the table: one GEMM on tensor cores, in all its tiles."""

    arch: str
    name: str  # The weights', and the activations' unless those are the default. The tuning file has it.
    weights: Format
    recipe: Recipe  # With its defaults filled in.
    spec: GemmSpec
    tactics: dict[str, Tactic]


@cache
def entries(arch: str) -> tuple[GemmKernels, ...]:
    """Those of the formats that have names. A format's default recipe comes before its others."""
    return tuple(entry for name in FORMAT_NAMES for entry in entries_for(arch, resolve_format(name)))


@lru_cache(maxsize=1024)
def entries_for(arch: str, weights: Format) -> tuple[GemmKernels, ...]:
    """Any weights can be decoded. The tensor cores take only presets as they are, whose layouts the loaders know."""
    target = target_named(arch)
    name = next((name for name, preset in PRESETS.items() if weights in preset.stored_forms), None)
    own = [PRESETS[name].activation] if name else []
    options = None, *(Recipe(activations=activations) for activations in (*own, *_DECODED_WEIGHTS_MEET))
    found = []
    for index, recipe in enumerate(dict.fromkeys(resolve_recipe(option, weights, arch) for option in options)):
        spec = GemmSpec.of(gemm_arithmetic(weights, recipe))
        is_known = spec.decoded or (name is not None and (index == 0 or recipe.activations in own))
        if is_known and recipe.accumulator != FLOAT32_FMA and has_kernel(target, spec):
            label = (name or str(weights)) + (f"+{recipe.activations}" if index else "")
            found.append(GemmKernels(arch, label, weights, recipe, spec, tactics_of(target, spec)))
    return tuple(found)


@cache
def presets_with_kernels(arch: str) -> tuple[str, ...]:
    return tuple(name for name, preset in PRESETS.items() if entries_for(arch, preset.weight))


def sums_by_fma(weights: Format, recipe: Recipe) -> bool:
    """Whether a GEMM, under a resolved recipe, belongs to the kernels that use no tensor core."""
    return weights in _FMA_WEIGHTS and recipe.accumulator == FLOAT32_FMA


def refusal(arch: str, weights: Format, recipe: Recipe | None = None) -> str | None:
    """Why no kernel runs the GEMM, if none does."""
    offered = [resolve_recipe(None, weights, arch)] if weights in _FMA_WEIGHTS else []
    offered += [entry.recipe for entry in entries_for(arch, weights)]
    if not offered:
        return f"no kernel takes weights in {weights} on {arch}; there are kernels for {', '.join(PRESETS)}"
    recipe = resolve_recipe(recipe, weights, arch)
    if recipe not in offered:
        listed = " or ".join(f"'{each}'" for each in offered)
        return f"no kernel has the recipe '{recipe}'; the one for {weights} has {listed}"
    return None


def gemm_kernels(arch: str, weights: str | Format, recipe: Recipe | None = None) -> GemmKernels:
    weights = resolve_format(weights)
    if reason := refusal(arch, weights, recipe):
        raise ValueError(reason)
    recipe = resolve_recipe(recipe, weights, arch)
    if sums_by_fma(weights, recipe):
        raise ValueError(f"{weights} is multiplied by float32 FMAs, which have no tiles of tensor cores")
    return next(entry for entry in entries_for(arch, weights) if entry.recipe == recipe)


def names(
    arch: str | None = None, format: str | Format | None = None, *, recipe: Recipe | None = None
) -> tuple[str, ...]:
    """What `tactic=` takes on an architecture, for weights in a format and under a recipe, which is their default.

    None stands for any architecture, and for any format on tensor cores under any of its recipes.
    """
    if arch is not None:
        one_of("arch", arch, ARCHITECTURES)
    archs = list(ARCHITECTURES) if arch is None else [arch]
    if format is None:
        if recipe is not None:
            raise ValueError(f"recipe is {recipe!r}, but format is None; a recipe's tactics depend on the format")
        return tuple(dict.fromkeys(name for each in archs for entry in entries(each) for name in entry.tactics))
    return tuple(dict.fromkeys(name for each in archs for name in _names(each, resolve_format(format), recipe)))


def _names(arch: str, weights: Format, recipe: Recipe | None) -> Iterable[str]:
    if refusal(arch, weights, recipe):
        return ()
    if sums_by_fma(weights, resolve_recipe(recipe, weights, arch)):
        return FMA_TACTICS
    return gemm_kernels(arch, weights, recipe).tactics
