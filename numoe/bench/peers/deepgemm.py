"""DeepGEMM's grouped GEMMs, in its contiguous and masked layouts, with and without programmatic dependent launch."""

from collections.abc import Callable
from functools import partial

import deep_gemm
import torch

from emulate.integers import ceil_div
from numoe.bench.inputs import Batch, Inputs, ScaledTensor
from numoe.bench.peers import Pipeline, glue


class DeepGemmPeer:
    version: str = deep_gemm.__version__

    def settings(self, inputs: Inputs) -> dict[str, Callable[[], Pipeline]]:
        if inputs.case.format == "fp16":
            return {}
        return {
            ("masked" if masked else "contiguous") + (", PDL" if pdl else ""): partial(
                _DeepGemmPipeline, inputs, masked, pdl
            )
            for masked in (False, True)
            for pdl in (False, True)
        }


class _DeepGemmPipeline:
    def __init__(self, inputs: Inputs, masked: bool, pdl: bool) -> None:
        shape, x = inputs.case.shape, inputs.batch.x
        self.format, self.weights, self.masked, self.pdl = inputs.case.format, inputs.weights, masked, pdl
        align = int(deep_gemm.get_mk_alignment_for_contiguous_layout())
        self.layout = glue.SortedRows(
            inputs.batch.ids, shape.experts, align=align, slabs=masked, label=None if masked else "experts"
        )
        rows = self.layout.rows
        slab = self.layout.capacity or rows  # Scales laid out so are read in place, with no transposing kernel.
        self.gathered = glue.operand_buffer(x, rows, shape.hidden, slab)
        self.activated = glue.operand_buffer(x, rows, shape.width, slab)
        self.gate_up = x.data.new_empty((rows, 2 * shape.width), dtype=torch.bfloat16)
        self.down = x.data.new_empty((rows, shape.hidden), dtype=torch.bfloat16)

    def __call__(self, batch: Batch) -> torch.Tensor:
        layout = self.layout
        layout.sort(batch.ids)
        glue.gather(batch.x, layout, self.gathered)
        self._gemm(self.gathered, self.weights.gate_up, self.gate_up)
        glue.activate(self.gate_up, layout.live_rows, self.activated)
        self._gemm(self.activated, self.weights.down, self.down)
        return glue.combine(self.down, batch.ids, layout.experts, layout.positions, batch.weights)

    def gemms(self) -> None:
        self._gemm(self.gathered, self.weights.gate_up, self.gate_up)
        self._gemm(self.activated, self.weights.down, self.down)

    def _gemm(self, a: ScaledTensor, b: ScaledTensor, out: torch.Tensor) -> None:
        layout = self.layout
        deep_gemm.set_pdl(self.pdl)
        if self.masked:
            data, out = (rows.view(layout.experts, layout.capacity, -1) for rows in (a.data, out))
            groups = (layout.counts, ceil_div(layout.live, layout.experts))  # Each expert's rows, and their mean.
            if a.scales is None:
                deep_gemm.m_grouped_bf16_gemm_nt_masked(data, b.data, out, *groups)
            else:
                deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked(
                    (data, a.scales), tuple(b), out, *groups, disable_ue8m0_cast=True
                )
        elif a.scales is None:
            deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a.data, b.data, out, layout.row_experts)
        else:
            deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous(
                (a.data, a.scales[0]), tuple(b), out, layout.row_experts, disable_ue8m0_cast=True
            )
