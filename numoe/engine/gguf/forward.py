"""The launches of a forward pass on repacked GGUF weights."""

import math

from emulate.checks import one_of
from numoe.arrays.tensor import FLOAT32, INT32, Encoded, Tensor
from numoe.engine.protocol import ExpertWeights
from numoe.ops.arguments import NO_INDICES, indices_of, sorted_groups, whole_groups
from numoe.ops.fma import by_list, by_token
from numoe.ops.fma.arguments import GemvWeights
from numoe.ops.program import Program
from numoe.ops.router_fma import logits_by_fma
from numoe.ops.scatter import scatter
from numoe.ops.slots import NO_SHARED_OUTPUT, SharedOutput
from numoe.ops.sort import sort
from numoe.tactics.table import FMA_TACTICS, REQUEST_LISTS
from ptx.gemm.arguments import Groups, Indices


class Repacked(Encoded):
    """`data` is bytes, in the order of `numoe.ops.fma.layout`."""

    @property
    def shape(self) -> tuple[int, ...]:
        return gemv_weights(self).shape


def gemv_weights(weights: Encoded, bias: Tensor | None = None) -> GemvWeights:
    return GemvWeights(weights.data, str(weights.format.element), bias)


def _matrices(experts: ExpertWeights) -> list[GemvWeights]:
    return [gemv_weights(getattr(experts, name), getattr(experts, f"{name}_bias")) for name in ("gate", "up", "down")]


def check_tactic(forced: str | None) -> None:
    if forced is not None:
        one_of("tactic, for GGUF types,", forced, FMA_TACTICS)


def run_experts(
    program: Program, x: Tensor, experts: ExpertWeights, ids: Tensor, weights: Tensor, forced: str | None, out: Tensor
) -> None:
    check_tactic(forced)
    shared = NO_SHARED_OUTPUT
    if experts.shared is not None:
        logits = None
        if experts.shared.gate is not None:
            logits = program.empty((x.shape[0], 1), FLOAT32)
            logits_by_fma(program, x, experts.shared.gate, logits)
        shared = SharedOutput(_run_shared(program, x, experts.shared.experts, forced), logits=logits)

    count = experts.gate.shape[0]
    slots = math.prod(ids.shape)
    if not _takes_lists(program, experts, x.shape[0], ids.shape[1], forced):
        return _by_token(program, x, experts, indices_of(ids, count), weights, out, shared)
    offsets, sources, positions = (program.empty(shape, INT32) for shape in ((count + 1,), (slots,), ids.shape))
    sort(program, ids, offsets, sources, positions)
    rows = _by_list(program, x, sources, sorted_groups(offsets, slots), experts)
    scatter(program, rows, indices_of(positions, slots), weights, out, shared)


def _run_shared(program: Program, x: Tensor, expert: ExpertWeights, forced: str | None) -> Tensor:
    if _takes_lists(program, expert, x.shape[0], 1, forced):
        return _by_list(program, x, None, whole_groups(1, x.shape[0]), expert)
    out = program.empty(x.shape, FLOAT32)
    _by_token(program, x, expert, NO_INDICES, None, out, NO_SHARED_OUTPUT)
    return out


def _takes_lists(program: Program, experts: ExpertWeights, tokens: int, top_k: int, forced: str | None) -> bool:
    gate = gemv_weights(experts.gate)
    _, width, hidden = gate.shape
    if not by_token.fits(hidden, width, top_k):
        return True
    if forced is not None:
        return forced == REQUEST_LISTS
    return by_list.pays(gate, tokens * top_k, program.device.multiprocessors)


def _by_token(
    program: Program,
    x: Tensor,
    experts: ExpertWeights,
    ids: Indices,
    weights: Tensor | None,
    out: Tensor,
    shared: SharedOutput,
) -> None:
    gate, up, down = _matrices(experts)
    hidden = program.empty((x.shape[0] * ids.width, gate.shape[1]), FLOAT32)
    by_token.gate_and_up(program, x, ids, gate, up, experts.activation, hidden)
    by_token.down_and_sum(program, hidden, ids, weights, down, out, shared)


def _by_list(program: Program, x: Tensor, sources: Tensor | None, groups: Groups, experts: ExpertWeights) -> Tensor:
    """Each row's output, unweighted."""
    gate, up, down = _matrices(experts)
    hidden, outputs = (program.empty((groups.rows, size), FLOAT32) for size in gate.shape[1:])
    by_list.gate_and_up(program, x, sources, groups, gate, up, experts.activation, hidden)
    by_list.product(program, hidden, None, groups, down, outputs)
    return outputs
