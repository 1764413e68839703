"""What each family of models calls its tensors and sizes, and how it routes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from emulate.checks import one_of
from emulate.routing import Routing
from numoe.checkpoints.files import Config

# What comes before "layers.N." in a causal model, in a multimodal one, and in one saved without its head.
MODEL_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "language_model.", "")
FUSED = ("experts.gate_up_proj", "experts.down_proj")  # [E, 2I, H] and [E, H, I], as transformers holds them.
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Family:
    """Tensor names follow a layer's prefix and one of `blocks`. Of several names, the first that is there counts."""

    routing: Callable[[Config], Routing]
    experts: tuple[str, ...] = ("num_local_experts", "num_experts")  # The config's keys for E.
    width: str = "intermediate_size"  # Its key for I.
    blocks: tuple[str, ...] = ("mlp.",)
    router: tuple[str, ...] = ("gate.weight",)
    router_bias: str | None = None
    selection_bias: str | None = None
    fused: tuple[tuple[str, str], ...] = (FUSED,)
    apart: tuple[str, str, str] = PROJECTIONS  # Gate, up and down, as in "experts.0.gate_proj.weight".
    shared: str | None = None
    shared_width: Callable[[Config], int] = lambda config: 0
    shared_gate: str | None = None
    # Gate and up alternate, gate first; each projection has a bias; unquantised ones are [in, out].
    interleaved: bool = False
    activation: str = "silu"
    swiglu_alpha: float | None = None  # What that activation has for these two keys of the config.
    swiglu_limit: float | None = None


def check_activation(config: Config, family: Family) -> None:
    for key in ("hidden_act", "hidden_activation"):
        one_of(f"{key} in config.json", config.get(key, "silu"), ("silu", "swish"))
    for key, value in (("swiglu_alpha", family.swiglu_alpha), ("swiglu_limit", family.swiglu_limit)):
        if config.get(key, value) != value:
            raise ValueError(f"{key} in config.json is {config[key]!r}; it must be {value or 'absent'}")


def _top_k(config: Config) -> int:
    return config.size("num_experts_per_tok")


def _renormalized(config: Config) -> Routing:
    """A softmax of the top k logits is the same: the softmax of all, renormalised over those k."""
    return Routing(_top_k(config))


def _softmax(config: Config) -> Routing:
    return Routing(_top_k(config), renormalize="norm_topk_prob" in config and config.flag("norm_topk_prob"))


def _deepseek(config: Config) -> Routing:
    one_of("scoring_func in config.json", config.get("scoring_func", "sigmoid"), ("sigmoid",))
    one_of("topk_method in config.json", config.get("topk_method", "noaux_tc"), ("noaux_tc",))
    return Routing(
        _top_k(config),
        scoring="sigmoid",
        renormalize=config.flag("norm_topk_prob"),
        groups=config.size("n_group"),
        top_groups=config.size("topk_group"),
        scale=config.number("routed_scaling_factor"),
    )


_DEEPSEEK = Family(
    _deepseek,
    experts=("n_routed_experts",),
    width="moe_intermediate_size",
    selection_bias="gate.e_score_correction_bias",
    shared="shared_experts.",
    shared_width=lambda config: config.size("n_shared_experts", lowest=0) * config.size("moe_intermediate_size"),
)
_QWEN3 = Family(_softmax, width="moe_intermediate_size")
_QWEN3_5 = replace(
    _QWEN3,
    routing=_renormalized,
    shared="shared_expert.",
    shared_width=lambda config: config.size("shared_expert_intermediate_size"),
    shared_gate="shared_expert_gate.weight",
)

# By the config's model_type.
FAMILIES = {
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe": _DEEPSEEK,
    "glm_moe_dsa": _DEEPSEEK,
    "gpt_oss": Family(
        _renormalized,
        router=("router.weight",),
        router_bias="router.bias",
        interleaved=True,
        activation="gpt_oss",
        swiglu_alpha=1.702,
        swiglu_limit=7,
    ),
    "granitemoe": Family(
        _renormalized,
        blocks=("block_sparse_moe.",),
        router=("router.layer.weight", "router.weight"),
        fused=(("input_linear.weight", "output_linear.weight"), FUSED),
    ),
    "mixtral": Family(_renormalized, blocks=("block_sparse_moe.", "mlp."), apart=("w1", "w3", "w2")),
    "olmoe": Family(_softmax),
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_moe": _QWEN3,
}
