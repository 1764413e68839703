"""The launches of a forward pass on repacked GGUF weights."""

import math
from typing import Any, NamedTuple

from emulate.activations import Resolved
from emulate.formats.ggml import SEGMENT
from numoe.arrays.tensor import FLOAT32, INT32, Encoded, Tensor
from numoe.engine.gguf import tactics
from numoe.engine.protocol import ExpertWeights
from numoe.ops import stages
from numoe.ops.arguments import NO_INDICES, indices_of, rows_of, sorted_groups, table_of, whole_groups
from numoe.ops.fma import by_list, by_token, catalog
from numoe.ops.fma.layout import TILE, layout_of
from numoe.ops.fma.operands import GateAndUp, Matrix, Sizes, Slots
from numoe.ops.fma.slots import VALUE_THREADS
from numoe.ops.program import Program, pointer
from ptx.device import Kernel, Stride
from ptx.gemm.arguments import Groups, Indices

_SHARED_BYTES = 96 * 1024  # What a block can have on every architecture.


class Repacked(Encoded):
    """`data` is bytes, in the order of `numoe.ops.fma.layout`."""

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.data.shape[:2], layout_of(self.format.element).columns(self.data.shape[2])


class Operand(NamedTuple):
    weights: Encoded
    bias: Tensor | None

    @property
    def name(self) -> str:
        return str(self.weights.format.element)

    @property
    def matrix(self) -> Matrix:
        data = self.weights.data
        return Matrix(pointer(data), Stride(data.strides[0]), Stride(TILE * data.strides[1]), table_of(self.bias))

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.weights.shape[1] // TILE, self.weights.shape[2], tactics.distance(self.name))


def _operands(experts: ExpertWeights) -> list[Operand]:
    return [Operand(getattr(experts, name), getattr(experts, f"{name}_bias")) for name in ("gate", "up", "down")]


def slots_of(ids: Indices, weights: Tensor | None, shared: Tensor | None = None, logits: Tensor | None = None) -> Slots:
    return Slots(ids, table_of(weights), table_of(shared), table_of(logits))


def run_experts(
    program: Program, x: Tensor, experts: ExpertWeights, ids: Tensor, weights: Tensor, forced: str | None, out: Tensor
) -> None:
    shared = logits = None
    if experts.shared is not None:
        if experts.shared.gate is not None:
            logits = program.empty((x.shape[0], 1), FLOAT32)
            stages.logits_by_fma(program, x, experts.shared.gate, logits)
        shared = _run_shared(program, x, experts.shared.experts, forced)

    count, total = experts.gate.shape[0], math.prod(ids.shape)
    slots = slots_of(indices_of(ids, count), weights, shared, logits)
    if not _takes_lists(program, experts, x.shape[0], ids.shape[1], forced):
        return _by_token(program, x, experts, slots, out)
    offsets, sources, positions = (program.empty(shape, INT32) for shape in ((count + 1,), (total,), ids.shape))
    stages.sort_slots(program, ids, offsets, sources, positions)
    rows = _by_list(program, x, sources, sorted_groups(offsets, total), experts)
    sum_slots(program, rows, slots._replace(ids=indices_of(positions, total)), out)


def _run_shared(program: Program, x: Tensor, expert: ExpertWeights, forced: str | None) -> Tensor:
    if _takes_lists(program, expert, x.shape[0], 1, forced):
        return _by_list(program, x, None, whole_groups(1, x.shape[0]), expert)
    out = program.empty(x.shape, FLOAT32)
    _by_token(program, x, expert, slots_of(NO_INDICES, None), out)
    return out


def _takes_lists(program: Program, experts: ExpertWeights, tokens: int, top_k: int, forced: str | None) -> bool:
    """Lists also serve where a block could not hold the sums of all of a token's segments."""
    chosen = tactics.takes_lists(experts.gate, tokens * top_k, program.device.multiprocessors, forced)
    return chosen or max(_by_token_shared_bytes(experts, top_k)) > _SHARED_BYTES


def _by_token_shared_bytes(experts: ExpertWeights, top_k: int) -> tuple[int, int]:
    _, width, hidden = experts.gate.shape
    return (
        by_token.shared_bytes(tactics.GATE_AND_UP, 2 * math.ceil(hidden / SEGMENT)),
        by_token.shared_bytes(tactics.DOWN, top_k * math.ceil(width / SEGMENT)),
    )


def _by_token(program: Program, x: Tensor, experts: ExpertWeights, slots: Slots, out: Tensor) -> None:
    (gate, up, down), arch, tokens = _operands(experts), program.device.arch, x.shape[0]
    total, shared_bytes = tokens * slots.ids.width, _by_token_shared_bytes(experts, slots.ids.width)
    hidden = program.empty((total, experts.gate.shape[1]), FLOAT32)

    kernel = catalog.gate_and_up(
        (gate.name, up.name), experts.activation, tactics.gate_and_up_team(gate.name, up.name), arch
    )
    arguments = GateAndUp(gate.matrix, up.matrix), gate.sizes, rows_of(x), slots.ids, total, table_of(hidden)
    program.launch(kernel, total * gate.sizes.tiles, *arguments, shared_bytes=shared_bytes[0])

    kernel = catalog.down_and_sum(down.name, tactics.down_team(down.name), arch)
    others = down.matrix, down.sizes, rows_of(hidden), slots, tokens, table_of(out)
    program.launch(kernel, tokens * down.sizes.tiles, *others, shared_bytes=shared_bytes[1])


def _by_list(program: Program, x: Tensor, sources: Tensor | None, groups: Groups, experts: ExpertWeights) -> Tensor:
    """Each row's output, unweighted."""
    gate, up, down = _operands(experts)
    hidden, outputs = (program.empty((groups.rows, size), FLOAT32) for size in experts.gate.shape[1:])
    multiply_lists(program, x, sources, groups, [gate, up], experts.activation, hidden)
    multiply_lists(program, hidden, None, groups, [down], None, outputs)
    return outputs


def multiply_lists(
    program: Program,
    x: Tensor,
    sources: Tensor | None,
    groups: Groups,
    operands: list[Operand],
    activation: Resolved | None,
    out: Tensor,
) -> None:
    """The product with one matrix, or the activation of those with two."""
    team, sizes = tactics.PLAIN_LISTS if activation is None else tactics.GATE_AND_UP_LISTS, operands[0].sizes
    kernel = catalog.list_product(tuple(operand.name for operand in operands), activation, team, program.device.arch)
    most_lists = min(groups.rows, groups.rows // team.tokens + groups.total)
    most_work = most_lists * math.ceil(sizes.tiles / (team.warps * team.tiles))
    blocks = min(program.device.multiprocessors * team.resident, most_work)
    arguments = *(operand.matrix for operand in operands), sizes, rows_of(x), pointer(sources), groups, table_of(out)
    program.launch(kernel, blocks, *arguments, shared_bytes=by_list.shared_bytes(team))


def sum_slots(program: Program, rows: Tensor, slots: Slots, out: Tensor) -> None:
    _by_value(program, catalog.sum_slots(program.device.arch), table_of(rows), slots, out)


def gather_floats(program: Program, x: Tensor, sources: Tensor | None, out: Tensor) -> None:
    _by_value(program, catalog.gather_floats(program.device.arch), table_of(x), pointer(sources), out)


def activate_floats(program: Program, gate: Tensor, up: Tensor, activation: Resolved, out: Tensor) -> None:
    _by_value(program, catalog.activate_floats(activation, program.device.arch), table_of(gate), table_of(up), out)


def _by_value(program: Program, kernel: Kernel, first: Any, second: Any, out: Tensor) -> None:
    rows, columns = out.shape[-2:]
    program.launch(kernel, rows * math.ceil(columns / VALUE_THREADS), first, second, columns, table_of(out))
