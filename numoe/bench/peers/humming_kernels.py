"""Humming's gathering GEMM for 4-bit weights, with the settings of its own heuristics."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import humming
import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

from emulate.formats import resolve_format
from numoe.bench.inputs import BLOCK, Batch, Inputs, ScaledTensor, StackedWeights
from numoe.bench.peers import Pipeline, glue

_GEMM_TYPE = "indexed"
_SIGNS = 0x88  # Humming counts integers up from -8.


class HummingPeer:
    version: str = humming.__version__

    def settings(self, inputs: Inputs) -> dict[str, Callable[[], Pipeline]]:
        """A shard's experts see few of the slots, so the settings for that smaller batch get a try too."""
        case, shape = inputs.case, inputs.case.shape
        layers = _layers(inputs.weights, inputs.batch.x.scales is not None)
        slots = case.tokens * shape.top_k
        settings: dict[str, Callable[[], Pipeline]] = {}
        for rows in (slots, max(slots * shape.experts // shape.global_experts, 1)):
            configs = [
                get_heuristics_config(each.humming_config, shape_m=rows, gemm_type=_GEMM_TYPE) for each in layers
            ]
            settings[f"for {rows} rows"] = partial(_HummingPipeline, inputs, layers, configs)
        return settings


class _HummingPipeline:
    """It gathers inside its GEMMs, and their results stay in slot order."""

    def __init__(self, inputs: Inputs, layers: list[Any], configs: list[dict[str, Any]]) -> None:
        shape, ids = inputs.case.shape, inputs.batch.ids
        self.format = inputs.case.token_format
        self.batch, self.layers, self.configs = inputs.batch, layers, configs
        # Each GEMM keeps its own height of tile, with a sort of its own if they differ.
        heights = [config["block_shape"][0] for config in configs]
        self.sorts = {rows: glue.SortedRows(ids, shape.experts, align=rows, label="slots") for rows in heights}
        self.layouts = [self.sorts[rows] for rows in heights]
        self.gate_up = ids.new_empty((ids.numel(), 2 * shape.width), dtype=torch.bfloat16)
        self.activated = glue.operand_buffer(self.batch.x, ids.numel(), shape.width)
        self.down = ids.new_empty((ids.numel(), shape.hidden), dtype=torch.bfloat16)

    def __call__(self, batch: Batch) -> torch.Tensor:
        self.batch = batch
        for layout in self.sorts.values():
            layout.sort(batch.ids)
        self._gemm(0, batch.x, self.gate_up)
        glue.activate(self.gate_up, self.layouts[0].live_slots, self.activated)
        self._gemm(1, self.activated, self.down)
        return glue.combine(self.down, batch.ids, self.layouts[0].experts, weights=batch.weights)

    def gemms(self) -> None:
        self._gemm(0, self.batch.x, self.gate_up)
        self._gemm(1, self.activated, self.down)

    def _gemm(self, index: int, a: ScaledTensor, out: torch.Tensor) -> None:
        layout = self.layouts[index]
        self.layers[index](
            a.data,
            outputs=out,
            input_scale=None if a.scales is None else a.scales.view(len(a.data), -1),
            sorted_ids=layout.row_slots,
            expert_ids=layout.tile_experts,
            num_tokens_padded=layout.ends[-1:],
            top_k=len(out) // len(a.data),
            compute_config={"gemm_type": _GEMM_TYPE},
            tuning_config=self.configs[index],
        )


@lru_cache(maxsize=1)
def _layers(weights: StackedWeights, fp8_tokens: bool) -> list[Any]:
    return [_layer(matrix, weights.format, fp8_tokens) for matrix in (weights.gate_up, weights.down)]


def _layer(matrix: ScaledTensor, name: str, fp8_tokens: bool) -> Any:
    format = resolve_format(name)
    assert format.block is not None
    experts, rows, columns = format.tensor_shape(tuple(matrix.data.shape))
    if format.element_type.is_integer:
        codes, types = matrix.data ^ _SIGNS, {"dtype": "uint4"}
    else:
        codes, types = matrix.data, {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"}
    layer = HummingLayer(
        shape_n=rows,
        shape_k=columns,
        num_experts=experts,
        weight_config={"group_size": format.block[1], **types},
        input_config={"dtype": "float8e4m3", "group_size": BLOCK} if fp8_tokens else None,
        torch_dtype=torch.bfloat16,
    ).to(codes.device)
    layer.load_from_tensors({"weight": codes.view(torch.int32), "weight_scale": matrix.scales})
    layer.transform()
    return layer
