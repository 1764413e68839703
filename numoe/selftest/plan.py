"""The fixed trials. Together they launch every kernel, and no size in them is a multiple of a tile.

Small ones suit the interpreter's 3 multiprocessors and large ones an H100's 132: each persistent block gets several
tiles, and so many steps of K that it goes round its pipeline's stages more than once.
"""

from dataclasses import replace

from emulate.architectures import ARCHITECTURES
from emulate.formats import resolve_format, stored_forms
from emulate.integers import round_up
from emulate.recipe import Recipe
from emulate.routing import Routing
from numoe.engine.backends import choose_backend
from numoe.selftest.trials import (
    EXPERT_BIASES,
    FEATURES,
    SHARED_EXPERT,
    Activate,
    FusedExperts,
    Gather,
    Gemm,
    Layer,
    Logits,
    Quantize,
    Route,
    Scatter,
    Sort,
    Trial,
)
from numoe.tactics import table

Mix = tuple[str, str, str]  # The formats of gate, up and down.

# What has kernels on tensor cores. The self-test and the kernel tests take each pair from here.
FORMATS = {arch: table.presets_with_kernels(arch) for arch in ARCHITECTURES}
# Each type that the FMA kernels decode, in few kernels. The widths of the first two mixes need no whole segments.
_CHOSEN_MIXES: tuple[Mix, ...] = (
    ("q8_0", "gguf_bf16", "q5_0"),
    ("q5_1", "gguf_f32", "gguf_f16"),
    ("q4_k", "q4_k", "q6_k"),
    ("q3_k", "q5_k", "q4_0"),
    ("q4_1", "iq4_nl", "gguf_mxfp4"),
    ("q2_k", "iq2_xs", "iq4_xs"),
    ("iq2_xxs", "iq2_s", "iq3_xxs"),
)
_IN_NO_MIX = [name for name in table.FMA_FORMATS if all(name not in mix for mix in _CHOSEN_MIXES)]
MIXES = (*_CHOSEN_MIXES, *((name, name, name) for name in _IN_NO_MIX))
HALVES = ("bfloat16", "float16")
GROUPED_ROUTING = Routing(top_k=3, scoring="sigmoid", groups=4, top_groups=2, scale=2.5)


def tactics_of(arch: str, format: str) -> tuple[str, ...]:
    """Under the default recipe."""
    return tuple(table.gemm_kernels(arch, format).tactics)


def variants_of(arch: str, format: str) -> dict[str, tuple[Recipe | None, str]]:
    """Each recipe and tactic that has kernels, under a name. None stands for the default recipe."""
    variants: dict[str, tuple[Recipe | None, str]] = {}
    for index, entry in enumerate(table.entries_for(arch, resolve_format(format))):
        recipe, label = (entry.recipe, f" on {entry.recipe.activations} tokens") if index else (None, "")
        variants |= {tactic + label: (recipe, tactic) for tactic in entry.tactics}
    return variants


def roles_of(arch: str, format: str) -> tuple[str, ...]:
    """Those in which a kernel quantises for the format."""
    refused = choose_backend("interpret", arch, None).quantize_refusal(resolve_format(format))
    return ("activation",) if refused else ("weight", "activation")


def common_trials(large: bool) -> dict[str, Trial]:
    """Of the kernels that every format uses."""
    trials: dict[str, Trial] = {"logits by FMAs": Logits(tokens=9, experts=11, hidden=352, dtype="float32")}
    for dtype in HALVES:
        few = Logits(tokens=3, experts=72, hidden=1120, dtype=dtype, router_dtype=dtype)  # K has two segments.
        trials[f"logits, few {dtype} tokens"] = few
        trials[f"logits, many {dtype} tokens"] = replace(few, tokens=1100 if large else 131, hidden=96)
        trials[f"scatter, few {dtype} rows"] = Scatter(tokens=3, top_k=9, hidden=288, dtype=dtype, out_dtype=dtype)
        trials[f"scatter, many {dtype} rows"] = Scatter(tokens=2100 if large else 33, top_k=3, hidden=1056, dtype=dtype)
    return trials | {
        "route by softmax": Route(tokens=21, experts=72, routing=Routing(top_k=8)),
        "route by groups": Route(tokens=21, experts=40, routing=GROUPED_ROUTING, biased=True, tied=True),
        "sort, few slots": Sort(tokens=37, top_k=3, experts=70),
        "sort, the most experts": Sort(tokens=701, top_k=3, experts=1024),
        "sort, many slots": Sort(tokens=50_001 if large else 1101, top_k=3, experts=37, dtype="int64"),
    }


def format_trials(arch: str, format: str) -> dict[str, Trial]:
    trials: dict[str, Trial] = {}
    for role in roles_of(arch, format):
        shape = (2, 136, 160) if role == "weight" else (19, 352)
        trials[f"quantise {role}s"] = Quantize(format=format, role=role, shape=shape)
    for form in stored_forms(resolve_format(format))[1:]:
        trials[f"GEMM with a {form.scale} scale per {form.block}"] = Gemm(
            format=form, groups=(3, 2), columns=160, depth=288
        )
    return trials | {
        "gather": Gather(format=format, tokens=13, top_k=2, hidden=160),
        "gather quantised tokens": Gather(format=format, tokens=13, top_k=2, hidden=160, quantized=True),
        "activate": Activate(format=format, rows=19, width=352),
    }


def gemm_trial(format: str, tactic: str | None, large: bool) -> Gemm:
    """Some groups are empty, and one has more rows than any tile."""
    groups: tuple[int, ...]
    if large:  # The scheduler looks at 32 groups at a time.
        groups = (0, 1, 9, 0, 17, 3, 65, 7) * 9 + (515,)
        return Gemm(format=format, tactic=tactic, groups=groups, columns=1312, depth=288, margins=(3, 5))
    groups = (0, 1, 9, 0, 3, 131, 2, 1, 5)
    return Gemm(format=format, tactic=tactic, groups=groups, columns=32, depth=544, margins=(3, 5))


def experts_trial(format: str, tactic: str | None, large: bool) -> FusedExperts:
    if large:
        return FusedExperts(format=format, tactic=tactic, tokens=401, top_k=3, experts=73, hidden=352, width=416)
    return FusedExperts(format=format, tactic=tactic, tokens=7, top_k=2, experts=12, hidden=288, width=96)


def layer_trial(format: str, large: bool) -> Layer:
    small = Layer(format=format, routing=GROUPED_ROUTING, biased=True, tokens=5, experts=8, hidden=160, width=96)
    return replace(small, tokens=333, experts=36, hidden=1120, width=160) if large else small


def backward_trial(format: str, tactic: str | None, large: bool) -> FusedExperts:
    """Tame, since one NaN spreads over all of an expert's gradient. Skipped slots still have NaN for a weight."""
    trial = replace(experts_trial(format, tactic, large), backward=True, wild=False)
    return replace(trial, tokens=1601, experts=19) if large else replace(trial, experts=4, hidden=160)


def layer_backward_trial(format: str, large: bool) -> Layer:
    return replace(layer_trial(format, large), backward=True, wild=False, features=FEATURES)


def mixed_trial(formats: tuple[str, ...], large: bool) -> Layer:
    return replace(layer_trial(formats[0], large), mixed_with=(formats[1], formats[-1]))


def kernel_trials(arch: str, formats: tuple[str, ...], large: bool) -> dict[str, Trial]:
    trials = common_trials(large)
    for format in formats:
        trials |= {f"{format} {name}": trial for name, trial in format_trials(arch, format).items()}
        for name, (recipe, tactic) in variants_of(arch, format).items():
            trials[f"{format} GEMM, {name}"] = replace(gemm_trial(format, tactic, large), recipe=recipe)
    return trials


def layer_trials(arch: str, formats: tuple[str, ...], large: bool) -> dict[str, Trial]:
    trials: dict[str, Trial] = {}
    for format in formats:
        for name, (recipe, tactic) in variants_of(arch, format).items():
            trials[f"{format} experts, {name}"] = replace(experts_trial(format, tactic, large), recipe=recipe)
        trials[f"{format} layer"] = layer_trial(format, large)
        trials[f"{format} gradients"] = backward_trial(format, None, large)
    if len(formats) > 1:
        trials["layer of mixed formats"] = mixed_trial(formats, large)
    for format in formats[:1]:  # Features may have kernels of their own, and compiling those takes time.
        for tactic in tactics_of(arch, format):
            trial = replace(layer_trial(format, large), tactic=tactic, features=FEATURES)
            trials[f"{format} layer with features, {tactic}"] = trial
        trials[f"{format} layer's gradients"] = layer_backward_trial(format, large)
    return trials


def fma_experts_trial(mix: Mix, tactic: str | None, large: bool) -> FusedExperts:
    """Where the types allow it, the last segment is short and the number of tiles is odd.

    Large ones give each warp several segments, each expert several lists and each persistent block several of them.
    """
    small = FusedExperts(format=mix[0], tactic=tactic, tokens=7, top_k=2, experts=3, hidden=288, width=96)
    trial = replace(small, tokens=301, top_k=5, experts=5, hidden=2336, width=800) if large else small
    hidden = _in_whole_blocks(trial.hidden, mix[:2])
    return replace(trial, mixed_with=mix[1:], hidden=hidden, width=_in_whole_blocks(trial.width, mix[2:]))


def _in_whole_blocks(size: int, formats: tuple[str, ...]) -> int:
    return round_up(size, max(kind.values if (kind := resolve_format(name).block_type) else 1 for name in formats))


def fma_layer_trial(tactic: str | None, large: bool) -> Layer:
    """With biases, and a gated shared expert of other types and another width."""
    mix = MIXES[2]
    small = Layer(
        format=mix[0],
        mixed_with=mix[1:],
        shared_formats=MIXES[0],
        features=(EXPERT_BIASES, SHARED_EXPERT),
        tactic=tactic,
        routing=Routing(top_k=2),
        tokens=3,
        experts=3,
        hidden=256,
        width=256,
    )
    return replace(small, routing=Routing(top_k=9), tokens=77, experts=40, hidden=768) if large else small


def fma_trials(large: bool) -> dict[str, Trial]:
    """They launch each of the FMA kernels, and decode each type."""
    trials: dict[str, Trial] = {}
    trials |= {f"GGUF {'/'.join(mix)}": fma_experts_trial(mix, table.PER_TOKEN, large) for mix in MIXES}
    trials |= {f"GGUF layer, {tactic}": fma_layer_trial(tactic, large) for tactic in table.FMA_TACTICS}
    trials["GGUF layer's gradients"] = replace(fma_layer_trial(None, large), backward=True, wild=False)
    one_type = replace(fma_layer_trial(table.REQUEST_LISTS, large), format="q6_k", mixed_with=None)
    return trials | {"GGUF layer, stage by stage": replace(one_type, features=(EXPERT_BIASES,), traced=True)}


def decoded_gguf_trials(arch: str, large: bool) -> dict[str, Trial]:
    """Each type on tensor cores, where there are kernels for that. The types take the tactics in turn."""
    trials: dict[str, Trial] = {}
    for index, name in enumerate(table.FMA_FORMATS):
        for entry in table.entries_for(arch, resolve_format(name)):
            tactic = list(entry.tactics)[index % len(entry.tactics)]
            trial = replace(gemm_trial(name, tactic, large), recipe=entry.recipe)
            trials[f"GGUF {entry.name}, {tactic}"] = replace(trial, depth=_in_whole_blocks(trial.depth, (name,)))
    return trials
