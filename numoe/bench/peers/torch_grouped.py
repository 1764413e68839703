"""torch's `grouped_mm`, always in bf16: FP8 and fp16 cases give it their weights' and tokens' values beforehand."""

from collections.abc import Callable
from functools import partial

import torch

from numoe.bench.inputs import Batch, Inputs, ScaledTensor, to_bf16
from numoe.bench.peers import Pipeline, glue


class TorchPeer:
    version: str = str(torch.__version__)

    def settings(self, inputs: Inputs) -> dict[str, Callable[[], Pipeline]]:
        return {"bf16": partial(_TorchPipeline, inputs)}


class _TorchPipeline:
    format = "bf16"

    def __init__(self, inputs: Inputs) -> None:
        shape = inputs.case.shape
        self.weights = inputs.weights.in_bf16
        self.x = to_bf16(inputs.batch.x if inputs.tokens is None else ScaledTensor(inputs.tokens))
        self.layout = glue.SortedRows(inputs.batch.ids, shape.experts)
        rows = self.layout.rows + 1  # torch asks that the last offset be less than the number of rows.
        self.gathered = glue.operand_buffer(self.x, rows, shape.hidden)
        self.activated = glue.operand_buffer(self.x, rows, shape.width)

    def __call__(self, batch: Batch) -> torch.Tensor:
        layout = self.layout
        layout.sort(batch.ids)
        glue.gather(self.x, layout, self.gathered)
        glue.activate(self._gemm(self.gathered, self.weights.gate_up), layout.live_rows, self.activated)
        rows = self._gemm(self.activated, self.weights.down)
        return glue.combine(rows, batch.ids, layout.experts, layout.positions, batch.weights)

    def gemms(self) -> None:
        self._gemm(self.gathered, self.weights.gate_up)
        self._gemm(self.activated, self.weights.down)

    def _gemm(self, a: ScaledTensor, b: ScaledTensor) -> torch.Tensor:
        return torch.nn.functional.grouped_mm(a.data, b.data.transpose(1, 2), offs=self.layout.ends)
