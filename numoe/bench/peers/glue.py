"""Lays slots out as a peer wants them, and launches the stages around its two GEMMs.

Buffers are sized for the routing at hand. A real caller could not know that without waiting for the GPU, so this
favours the peers.
"""

from typing import Literal

import torch
from triton import cdiv, next_power_of_2

from numoe.bench.cases import rows_per_expert
from numoe.bench.inputs import BLOCK, ScaledTensor
from numoe.bench.peers import glue_kernels

SMALL_CHUNK, LARGE_CHUNK = 128, 1024  # Slots that one program sorts.


class SortedRows:
    """Rows sorted by expert, each expert's run padded to a multiple of `align`.

    `slabs` gives every expert the same number of rows. `label` adds the slot of each row and the expert of each
    tile (vLLM's lists), or the expert of each row (DeepGEMM's).
    """

    def __init__(
        self,
        ids: torch.Tensor,
        experts: int,
        *,
        align: int = 1,
        slabs: bool = False,
        label: Literal["slots", "experts"] | None = None,
    ) -> None:
        counts = rows_per_expert(ids.cpu().numpy(), experts)
        padded = -(-counts // align) * align
        self.experts, self.align, self.slots, self.live = experts, align, ids.numel(), int(counts.sum())
        self.capacity = int(padded.max()) if slabs else 0
        self.rows = max(self.capacity * experts, int(padded.sum()), align)
        self._chunk = SMALL_CHUNK if self.slots <= SMALL_CHUNK else LARGE_CHUNK
        self._chunks = cdiv(self.slots, self._chunk)
        self._bins = max(next_power_of_2(experts), 32)

        def indices(length: int) -> torch.Tensor:
            return torch.zeros(length, dtype=torch.int32, device=ids.device)

        self._chunk_counts = indices(self._chunks * self._bins)
        self.positions = indices(self.slots)
        self.live_slots, self.live_rows = indices(self.live), indices(self.live)  # Of the slots with a local expert.
        self.counts, self.ends = indices(experts), indices(experts)
        self.row_slots = indices(self.rows) if label == "slots" else None
        self.tile_experts = indices(self.rows // align) if label == "slots" else None
        self.row_experts = indices(self.rows) if label == "experts" else None

    def sort(self, ids: torch.Tensor) -> None:
        """One launch for a batch of one chunk, else two."""
        sizes = {"CHUNK": self._chunk, "BINS": self._bins, "num_warps": 4 if self._chunk == SMALL_CHUNK else 8}
        if self._chunks > 1:
            glue_kernels.count_slots[(self._chunks,)](ids, self._chunk_counts, self.slots, self.experts, **sizes)
        glue_kernels.place_slots[(self._chunks + self.experts,)](
            ids, self._chunk_counts, self.positions, self.live_slots, self.live_rows, self.counts, self.ends,
            self.row_slots, self.row_experts, self.tile_experts, self.slots, self.experts, self.capacity,
            CHUNKS=next_power_of_2(self._chunks), ALIGN=self.align, SPARE=next_power_of_2(self.align), **sizes,
        )  # fmt: skip


def operand_buffer(like: ScaledTensor, rows: int, columns: int, slab: int = 1) -> ScaledTensor:
    """Rows in the format of `like`. Their scales are [rows / slab, slab, blocks], with a slab's rows adjacent."""
    data = torch.zeros((rows, columns), dtype=like.data.dtype, device=like.data.device)
    if like.scales is None:
        return ScaledTensor(data)
    return ScaledTensor(data, like.scales.new_zeros((rows // slab, cdiv(columns, BLOCK), slab)).transpose(1, 2))


def gather(x: ScaledTensor, layout: SortedRows, out: ScaledTensor) -> None:
    tokens, hidden = x.data.shape
    rows, columns = (16 if layout.live > 1024 else 4), 512
    glue_kernels.gather_rows[(cdiv(layout.live, rows) * cdiv(hidden, columns),)](
        *x, *out, layout.live_slots, layout.live_rows, layout.live, _slab(out),
        TOP_K=layout.slots // tokens, HIDDEN=hidden, ROWS=rows, COLUMNS=columns,
    )  # fmt: skip


def activate(gate_up: torch.Tensor, live_rows: torch.Tensor, out: ScaledTensor) -> None:
    """SwiGLU of the listed rows, quantised if `out` has scales."""
    live, width = len(live_rows), out.data.shape[1]
    rows = 32 if live > 1024 else 8
    glue_kernels.activate_rows[(cdiv(live, rows) * cdiv(width, BLOCK),)](
        gate_up, *out, live_rows, live, _slab(out), WIDTH=width, ROWS=rows
    )


def combine(
    rows: torch.Tensor,
    ids: torch.Tensor,
    experts: int,
    positions: torch.Tensor | None = None,
    weights: torch.Tensor | None = None,
) -> torch.Tensor:
    (tokens, top_k), hidden = ids.shape, rows.shape[-1]
    columns = min(2048, next_power_of_2(hidden)) if tokens > 256 else 512
    out = rows.new_empty((tokens, hidden))
    glue_kernels.combine_rows[(tokens * cdiv(hidden, columns),)](
        rows, ids, positions, weights, out, experts, TOP_K=top_k, HIDDEN=hidden, COLUMNS=columns
    )
    return out


def _slab(operand: ScaledTensor) -> int:
    return 1 if operand.scales is None else operand.scales.shape[1]
