"""numoe as one of transformers' implementations of experts."""

from typing import Any

import torch
from transformers.activations import SiLUActivation
from transformers.integrations import moe
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from numoe.integrations.torch_experts import FusedWeights, run_experts
from numoe.integrations.transformers_option import NAME, guard_option


def register_transformers() -> None:
    """Makes `experts_implementation="numoe"` valid in `from_pretrained` and `set_experts_implementation`.

    Both then refuse a model that has experts which the option would not reach.
    """
    for interface in (moe.ALL_EXPERTS_FUNCTIONS, ALL_FP8_EXPERTS_FUNCTIONS):
        interface.register(NAME, _forward)
    guard_option()


def _forward(
    module: torch.nn.Module, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    return run_experts(hidden_states, top_k_index, top_k_weights, weights_of(module))


def weights_of(module: Any) -> FusedWeights:
    """The parameters of one of transformers' modules of experts. None is a copy or a view."""
    if not module.has_gate:
        raise _refusal(module, "experts without a gate (has_gate=False)")
    if getattr(module, "has_post_expert_norm", False):  # transformers 5.17 has no such attribute.
        raise _refusal(module, "a norm after each expert (has_post_expert_norm=True)")
    if isinstance(module, FP8Experts):
        return _fp8_weights(module)
    if isinstance(module, GptOssExperts) and (module.alpha, module.limit) == (1.702, 7):
        biases = module.gate_up_proj_bias, module.down_proj_bias
        return FusedWeights(module.gate_up_proj, module.down_proj, None, None, *biases, "interleaved", "gpt_oss", True)
    plain_layout = module.is_concatenated and not module.has_bias and not module.is_transposed
    if not plain_layout or type(module)._apply_gate is not moe._default_apply_gate:
        raise _refusal(module, "its own way of gating")
    _check_silu(module)
    return FusedWeights(module.gate_up_proj, module.down_proj)


def _fp8_weights(module: Any) -> FusedWeights:
    if module.activation_scheme != "dynamic":
        raise _refusal(module, f"activation_scheme={module.activation_scheme!r}; it has only 'dynamic'")
    if module.gate_up_proj.dtype is not torch.float8_e4m3fn:
        raise _refusal(module, f"weights of {module.gate_up_proj.dtype} there; it has only torch.float8_e4m3fn")
    if module.block_size is None or tuple(module.block_size) != (128, 128):
        raise _refusal(module, f"weight_block_size={module.block_size}; it has only [128, 128]")
    if module.swiglu_alpha is not None or module.limit is not None:
        raise _refusal(module, "swiglu_alpha or swiglu_limit")
    if getattr(module, "gate_softcap", None) is not None:  # transformers 5.17 has no such attribute.
        raise _refusal(module, "mlp_gate_softcap")
    _check_silu(module)
    return FusedWeights(
        module.gate_up_proj, module.down_proj, module.gate_up_proj_scale_inv, module.down_proj_scale_inv
    )


def _check_silu(module: Any) -> None:
    activation = module.act_fn
    if not isinstance(activation, (SiLUActivation, torch.nn.SiLU)) and activation is not torch.nn.functional.silu:
        raise _refusal(module, f"the activation {activation}; it has only SiLU")


def _refusal(module: Any, what: str) -> ValueError:
    return ValueError(f"numoe cannot run {type(module).__name__}: it lacks {what}")
