"""vLLM's Triton `fused_moe_kernel`, launched by vLLM's own code, with its default and its tuned settings."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton.language as tl

from numoe.bench.inputs import BLOCK, Batch, Inputs, ScaledTensor, StackedWeights, quantize_tokens
from numoe.bench.peers import Pipeline, glue
from numoe.bench.peers.vllm_source import VllmSource


class VllmPeer:
    def __init__(self, path: Path | None = None) -> None:
        self.source = VllmSource(path)
        self.version = f"fused_moe.py {self.source.digest}"

    def settings(self, inputs: Inputs) -> dict[str, Callable[[], Pipeline]]:
        case, shape, down = inputs.case, inputs.case.shape, inputs.weights.down
        layer = (down.data.shape, down.scales is not None)
        # A shard's experts see few of the tokens, so the settings for that smaller batch get a try too.
        share = case.tokens if case.whole_layer else max(case.tokens * shape.experts // shape.global_experts, 1)
        configs: dict[str, dict[str, int]] = {}
        for tokens in (case.tokens, share):
            default = self.source.default_config(tokens, shape.top_k, *layer)
            for kind, config in (("default", default), ("H200", self.source.tuned_config(tokens, *layer))):
                if config and {**config, "SPLIT_K": 1} not in configs.values():
                    configs[f"{kind} for T={tokens}"] = {**config, "SPLIT_K": 1}
        sorts = (True, False) if _may_skip_sort(inputs.batch.ids, shape.global_experts) else (True,)
        build = partial(_VllmPipeline, self.source, inputs.weights, inputs.batch)
        return {
            name + ("" if sort else ", no sort"): partial(build, config, sort)
            for name, config in configs.items()
            for sort in sorts
        }


def vllm_kernel(path: Path | str | None = None) -> Callable[..., torch.Tensor]:
    """vLLM's kernel as `kernel(x, experts, ids, weights)`, on torch CUDA tensors and with its default settings.

    The two GEMMs are vLLM's. Quantising x is numoe's, and the sort, SwiGLU and sum are this package's Triton kernels.
    It raises ValueError for experts that vLLM cannot hold.
    """
    source = VllmSource(path)

    def kernel(x: torch.Tensor, experts: Any, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        fused = _fuse(experts, x.device)
        if not ids.numel():
            return torch.zeros_like(x)
        count = len(fused.down.data)
        codes, scales = quantize_tokens(x.contiguous(), fused.format)
        operand = ScaledTensor(codes, None if scales is None else scales.contiguous())
        batch = Batch(operand, ids.clamp(-1, count).int().contiguous(), weights.float().contiguous())
        config = source.default_config(len(ids), ids.shape[1], fused.down.data.shape, scales is not None)
        return _VllmPipeline(source, fused, batch, config, not _may_skip_sort(ids, count))(batch).to(x.dtype)

    return kernel


class _VllmPipeline:
    """vLLM gathers inside its first GEMM and weights inside its second. Its results stay in slot order."""

    def __init__(
        self, source: VllmSource, weights: StackedWeights, batch: Batch, config: dict[str, int], sort: bool
    ) -> None:
        self.invoke, self.weights, self.config = source.module.invoke_fused_moe_triton_kernel, weights, config
        self.format = weights.format
        self.experts, hidden, width = weights.down.data.shape
        self.batch, ids, tile = batch, batch.ids, config["BLOCK_SIZE_M"]
        self.gate_up = ids.new_empty((*ids.shape, 2 * width), dtype=weights.result_dtype)
        self.activated = glue.operand_buffer(batch.x, ids.numel(), width)
        self.down = ids.new_empty((*ids.shape, hidden), dtype=weights.result_dtype)
        self.layout = glue.SortedRows(ids, self.experts, align=tile, label="slots") if sort else None
        # The slot of each row, the expert of each tile and the number of rows.
        self.lists: tuple[torch.Tensor | None, ...]
        if self.layout:
            self.live_slots = self.layout.live_slots
            self.lists = (self.layout.row_slots, self.layout.tile_experts, self.layout.ends[-1:])
        else:  # Each slot has a tile to itself, and vLLM wants -1 for an expert that is not here.
            self.live_slots = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device)
            self.lists = (None, ids.where(ids < self.experts, -1).view(-1), ids.new_full((1,), ids.numel() * tile))

    def __call__(self, batch: Batch) -> torch.Tensor:
        self.batch = batch
        if self.layout:
            self.layout.sort(batch.ids)
        self._gemm(batch.x, self.weights.gate_up, self.gate_up)
        glue.activate(self.gate_up, self.live_slots, self.activated)
        self._gemm(self.activated, self.weights.down, self.down)
        return glue.combine(self.down, batch.ids, self.experts)

    def gemms(self) -> None:
        self._gemm(self.batch.x, self.weights.gate_up, self.gate_up)
        self._gemm(self.activated, self.weights.down, self.down)

    def _gemm(self, a: ScaledTensor, b: ScaledTensor, out: torch.Tensor) -> None:
        second, scaled = out is self.down, b.scales is not None
        scales = None if a.scales is None else a.scales.view(len(a.data), -1)
        self.invoke(
            a.data, b.data, out, scales, b.scales, self.batch.weights, *self.lists,
            mul_routed_weight=second, top_k=1 if second else out.shape[1], config=self.config,
            compute_type=tl.float16 if out.dtype == torch.float16 else tl.bfloat16,
            use_fp8_w8a8=scaled, use_int8_w8a8=False, use_int8_w8a16=False, use_int4_w4a16=False,
            per_channel_quant=False, block_shape=[BLOCK, BLOCK] if scaled else None,
        )  # fmt: skip


def _may_skip_sort(ids: torch.Tensor, global_experts: int) -> bool:
    """vLLM's rule for a batch so small that few slots share an expert."""
    return 4 * ids.numel() <= global_experts


def _fuse(experts: Any, device: torch.device) -> StackedWeights:
    parts = (experts.gate, experts.up, experts.down)
    format, width = str(experts.gate.format), experts.gate.shape[1]
    if format not in ("fp8_block", "bf16", "fp16") or experts.activation != "silu":
        raise ValueError(f"the experts are {format} with {experts.activation}; vLLM's need silu, in FP8 or 16 bits")
    if format == "fp8_block" and width % BLOCK:
        raise ValueError(f"the experts' width is {width}; vLLM fuses gate and up, so FP8 needs a multiple of {BLOCK}")
    gate, up, down = (_on_device(part.data, device) for part in parts)
    gate_up = torch.cat([gate.view(torch.uint8), up.view(torch.uint8)], dim=1).view(gate.dtype)
    if format != "fp8_block":
        return StackedWeights(format, ScaledTensor(gate_up), ScaledTensor(down))
    gate_scales, up_scales, down_scales = (_on_device(part.scales, device) for part in parts)
    return StackedWeights(
        format, ScaledTensor(gate_up, torch.cat([gate_scales, up_scales], dim=1)), ScaledTensor(down, down_scales)
    )


def _on_device(array: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    if isinstance(array, np.ndarray):
        array = torch.from_numpy(array.copy().view(np.uint8)).view(getattr(torch, array.dtype.name))
    return array.to(device).contiguous()
