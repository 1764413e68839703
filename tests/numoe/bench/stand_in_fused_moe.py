"""Stands in for vLLM's fused_moe.py: the same entry points and lists of rows, computed by torch."""

import vllm.envs as envs
from vllm.platforms import current_platform

from numoe.bench.inputs import ScaledTensor


def get_default_config(*_):
    assert current_platform.is_cuda() and not current_platform.is_rocm() and not envs.VLLM_BATCH_INVARIANT
    return {"BLOCK_SIZE_M": 4}


def get_config_file_name(experts, width, *_):
    return f"E={experts},N={width}.json"


def invoke_fused_moe_triton_kernel(
    a, b, out, a_scales, b_scales, weights, row_slots, tile_experts, rows, *, mul_routed_weight, top_k, config, **_
):
    tile, out = config["BLOCK_SIZE_M"], out.view(weights.numel(), -1)
    for index in range(int(rows) // tile):
        slots = [index] if row_slots is None else row_slots[index * tile : (index + 1) * tile].tolist()
        slots, expert = [slot for slot in slots if slot < len(out)], int(tile_experts[index])
        assert expert >= -1
        if expert == -1:
            out[slots] = 0
            continue
        matrix = _values(
            ScaledTensor(b[expert], None if b_scales is None else b_scales[expert].repeat_interleave(128, 0))
        )
        product = _values(ScaledTensor(a, a_scales))[[slot // top_k for slot in slots]] @ matrix.T
        out[slots] = (product * weights.view(-1, 1)[slots] if mul_routed_weight else product).to(out.dtype)


def _values(operand):
    (rows, columns), scales = operand.data.shape, operand.scales
    return operand.data.float() * (1 if scales is None else scales.repeat_interleave(128, 1)[:rows, :columns])
