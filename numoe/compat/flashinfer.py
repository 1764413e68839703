"""FlashInfer's `trtllm_fp8_block_scale_moe`, and the FlashInfer-Bench problem that is one case of it."""

from typing import Any

import torch

from emulate.checks import integer
from emulate.routing import Routing
from numoe.compat.arguments import CODES, FLOATS, WEIGHT_SCALES, check_tensors, refuse
from numoe.integrations.torch_experts import FusedWeights, run_experts
from numoe.steps import route

BLOCK = 128
DEEPSEEK_V3, _SIGMOID_RENORM, _MINIMAX2 = 2, 6, 7
# By FlashInfer's RoutingMethodType: the scoring, and whether the chosen scores are divided by their sum.
_METHODS = {
    0: ("softmax", False),  # Default
    1: ("softmax", True),  # Renormalize: a softmax of the top k logits is the same.
    DEEPSEEK_V3: ("sigmoid", True),
    4: ("softmax", True),  # RenormalizeNaive
    _SIGMOID_RENORM: ("sigmoid", True),
    _MINIMAX2: ("sigmoid", True),
    8: ("sigmoid", False),  # Sigmoid
    9: ("sigmoid", False),  # TopKSigmoid: the sigmoid keeps the order.
}
_DEEPSEEK_FP8, _SWIGLU = 1, 3
BENCH_ROUTING: dict[str, Any] = {"top_k": 8, "n_group": 8, "topk_group": 4}


def trtllm_fp8_block_scale_moe(
    routing_logits: torch.Tensor,
    routing_bias: torch.Tensor | None,
    hidden_states: torch.Tensor,
    hidden_states_scale: torch.Tensor,
    gemm1_weights: torch.Tensor,
    gemm1_weights_scale: torch.Tensor,
    gemm2_weights: torch.Tensor,
    gemm2_weights_scale: torch.Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    use_shuffled_weight: bool = False,
    weight_layout: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    tune_max_num_tokens: int = 8192,
    fp8_quantization_type: int = _DEEPSEEK_FP8,
    num_fused_shared_experts: int | None = None,
    activation_type: int = _SWIGLU,
    norm_topk_prob: bool = True,
    routing_replay_out: torch.Tensor | None = None,
    gemm1_alpha: torch.Tensor | None = None,
    gemm1_beta: torch.Tensor | None = None,
    gemm1_clamp_limit: torch.Tensor | None = None,
    output: torch.Tensor | None = None,
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    *,
    gemm1_bias: torch.Tensor | None = None,
    gemm2_bias: torch.Tensor | None = None,
    workspace_buffer: torch.Tensor | None = None,
) -> torch.Tensor:
    """bfloat16 [T, H]. `hidden_states_scale` is [H / 128, T], and the second half of `gemm1_weights` is the gate.

    `tune_max_num_tokens` bounds FlashInfer's autotuner; a call here tunes nothing.
    """
    refuse("use_shuffled_weight", use_shuffled_weight, False)
    refuse("weight_layout", weight_layout, 0)
    refuse("do_finalize", do_finalize, True)
    refuse("enable_pdl", enable_pdl, None, True)
    refuse("fp8_quantization_type", fp8_quantization_type, _DEEPSEEK_FP8)
    refuse("num_fused_shared_experts", num_fused_shared_experts, None, 0)
    refuse("activation_type", activation_type, _SWIGLU)
    refuse("valid_intermediate_size", valid_intermediate_size, None, intermediate_size)
    lacking = {"routing_replay_out": routing_replay_out, "workspace_buffer": workspace_buffer}
    lacking |= {"gemm1_alpha": gemm1_alpha, "gemm1_beta": gemm1_beta, "gemm1_clamp_limit": gemm1_clamp_limit}
    for name, value in (lacking | {"gemm1_bias": gemm1_bias, "gemm2_bias": gemm2_bias}).items():
        refuse(name, value, None)

    local = integer("local_num_experts", local_num_experts, 1, integer("num_experts", num_experts, 1))
    offset = integer("local_expert_offset", local_expert_offset, 0, num_experts - local)
    check_tensors(
        routing_logits=(routing_logits, ("T", num_experts), FLOATS), hidden_states=(hidden_states, ("T", "H"), CODES)
    )
    (tokens, hidden), width = hidden_states.shape, integer("intermediate_size", intermediate_size, 1)
    refuse("valid_hidden_size", valid_hidden_size, None, hidden)
    if hidden % BLOCK or width % BLOCK:
        raise ValueError(f"the hidden size is {hidden} and intermediate_size {width}; both must be multiples of 128")
    check_tensors(
        hidden_states_scale=(hidden_states_scale, (hidden // BLOCK, tokens), FLOATS),
        gemm1_weights=(gemm1_weights, (local, 2 * width, hidden), CODES),
        gemm1_weights_scale=(gemm1_weights_scale, (local, 2 * width // BLOCK, hidden // BLOCK), WEIGHT_SCALES),
        gemm2_weights=(gemm2_weights, (local, hidden, width), CODES),
        gemm2_weights_scale=(gemm2_weights_scale, (local, hidden // BLOCK, width // BLOCK), WEIGHT_SCALES),
    )
    if output is not None:
        check_tensors(output=(output, (tokens, hidden), (torch.bfloat16,)))

    routing, bias = _routing(
        routing_method_type, routing_bias, top_k, n_group, topk_group, routed_scaling_factor, norm_topk_prob
    )
    if bias is not None:
        check_tensors(routing_bias=(bias, (num_experts,), FLOATS))
    elif routing_method_type == DEEPSEEK_V3:  # A group scores its best two only where there is a bias.
        bias = routing_logits.new_zeros(num_experts, dtype=torch.float32)
    ids, weights = route(routing_logits, routing, bias, backend="auto" if routing_logits.is_cuda else "emulate")
    experts = FusedWeights(gemm1_weights, gemm2_weights, gemm1_weights_scale, gemm2_weights_scale, order="up_first")
    y = run_experts(hidden_states, ids - offset if offset else ids, weights, experts, hidden_states_scale.T)
    return y if output is None else output.copy_(y)


def _routing(
    method: int, bias: Any, top_k: int, groups: int | None, top_groups: int | None, scale: float | None, normalize: bool
) -> tuple[Routing, Any]:
    refuse("routing_method_type", method, *_METHODS)
    scoring, renormalize = _METHODS[method]
    with_method = f"with routing_method_type={int(method)}"
    if method == _SIGMOID_RENORM:
        renormalize = normalize
    elif renormalize:
        refuse(f"norm_topk_prob {with_method}", normalize, True)
    if method not in (DEEPSEEK_V3, _MINIMAX2):  # FlashInfer's kernels drop these two there, and its reference does not.
        refuse(f"routing_bias {with_method}", bias, None)
        refuse(f"routed_scaling_factor {with_method}", scale, None, 1.0)
    if method != DEEPSEEK_V3:
        refuse(f"n_group {with_method}", groups, None, 0, 1)
        refuse(f"topk_group {with_method}", top_groups, None, 0, 1)
    elif (groups or 1) > 1:
        integer("topk_group", top_groups, 1, groups)
    grouping: dict[str, Any] = {"groups": groups or 1, "top_groups": top_groups or 1}
    return Routing(
        top_k, scoring=scoring, renormalize=renormalize, scale=1.0 if scale is None else scale, **grouping
    ), bias


def flashinfer_bench_moe(
    routing_logits: torch.Tensor,
    routing_bias: torch.Tensor,
    hidden_states: torch.Tensor,
    hidden_states_scale: torch.Tensor,
    gemm1_weights: torch.Tensor,
    gemm1_weights_scale: torch.Tensor,
    gemm2_weights: torch.Tensor,
    gemm2_weights_scale: torch.Tensor,
    local_expert_offset: int,
    routed_scaling_factor: float,
    output: torch.Tensor | None = None,
) -> torch.Tensor:
    """The problem moe_fp8_block_scale_ds_routing_topk8_ng8_kg4_e32_h7168_i2048, at any sizes that its routing fits."""
    check_tensors(
        routing_logits=(routing_logits, ("T", "experts"), FLOATS), gemm2_weights=(gemm2_weights, ("E", "H", "I"), CODES)
    )
    return trtllm_fp8_block_scale_moe(
        *(routing_logits, routing_bias, hidden_states, hidden_states_scale),
        *(gemm1_weights, gemm1_weights_scale, gemm2_weights, gemm2_weights_scale),
        num_experts=routing_logits.shape[1],
        **BENCH_ROUTING,
        intermediate_size=gemm2_weights.shape[2],
        local_expert_offset=_scalar(local_expert_offset),
        local_num_experts=gemm2_weights.shape[0],
        routed_scaling_factor=_scalar(routed_scaling_factor),
        routing_method_type=DEEPSEEK_V3,
        output=output,
    )


def _scalar(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value
