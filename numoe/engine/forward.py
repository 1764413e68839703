"""The launches of a forward pass, with its steps fused."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from emulate.formats import Format
from emulate.recipe import Recipes
from emulate.routing import Routing
from numoe.arrays.tensor import FLOAT32, INT32, Encoded, Tensor, narrow
from numoe.engine.block_scaled import arrange_tokens
from numoe.engine.protocol import ExpertWeights, Router, Shared
from numoe.ops.activate import activate
from numoe.ops.arguments import check_rows, indices_of, slot_groups, sorted_groups, whole_groups
from numoe.ops.compiled import kernel_source
from numoe.ops.gather import gather
from numoe.ops.gemm import Projection, TokenRows, fits_wide_tiles, gemm, gemm_swiglu, logit_segments
from numoe.ops.layouts import empty_tokens
from numoe.ops.program import Program, pointer
from numoe.ops.route import route
from numoe.ops.router_fma import logits_by_fma
from numoe.ops.scatter import scatter
from numoe.ops.slots import NO_SHARED_OUTPUT, SharedOutput
from numoe.ops.sort import COUNTERS, sort
from numoe.ops.swiglu_epilogue import can_fuse
from numoe.tactics.choice import choose, usable_tactics
from numoe.tactics.model import Problem
from numoe.tactics.table import gemm_kernels
from numoe.tactics.tiles import Tactic
from ptx.gemm.arguments import Groups
from ptx.gemm.config import GemmConfig

_SHARED_GATE = Routing(top_k=1, scoring="sigmoid", renormalize=False)  # Of one expert: its logit's sigmoid.
_WIDTH_TO_GATHER_FIRST = 8192  # So many column tiles read each row that TMA saves more than a copy costs.

Inputs = dict[Format, Encoded]  # The tokens, in each format that a GEMM takes them in.


class _Rows(NamedTuple):
    """Which token each row is, and which expert it meets."""

    groups: Groups
    sources: Tensor | None = None
    repeats: int = 1
    counters: Iterator[Any] = iter(())  # Pointers to zeros, each good for one launch.

    def for_launch(self) -> Groups:
        return self.groups._replace(counter=next(self.counters, 0))


def partial_logits(program: Program, x: Tensor, weight: Tensor) -> Tensor:
    """[T, E], or [segments, T, E] and still to be added up."""
    check_rows("router_weight", weight)
    if x.dtype == weight.dtype != FLOAT32:
        return logit_segments(program, x, weight)
    logits = program.empty((x.shape[0], weight.shape[0]), FLOAT32)
    logits_by_fma(program, x, weight, logits)
    return logits


def route_tokens(program: Program, x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    logits = partial_logits(program, x, router.weight)
    ids, weights = (program.empty((x.shape[0], router.routing.top_k), dtype) for dtype in (INT32, FLOAT32))
    route(program, logits, router.routing, router.selection_bias, ids, weights, router.bias)
    return ids, weights


def run_experts(
    program: Program,
    x: Tensor | Encoded,
    experts: ExpertWeights,
    ids: Tensor,
    weights: Tensor,
    recipes: Recipes,
    forced: str | None,
    out: Tensor,
) -> None:
    formats = [recipe.activations for each in (recipes, recipes.shared or recipes) for recipe in each[:2]]
    inputs = {format: _encoded(program, x, format) for format in dict.fromkeys(formats)}
    shared = NO_SHARED_OUTPUT
    if experts.shared is not None and isinstance(x, Tensor):
        shared = _run_shared(program, x, inputs, experts.shared, recipes.shared or recipes, forced)

    count, slots = experts.gate.shape[0], math.prod(ids.shape)
    tactics = _tactics(program, experts, recipes, slots, forced, ids.shape[1])
    if sorts := tactics[0].sorts:
        offsets, sources, positions = (program.empty(shape, INT32) for shape in ((count + 1,), (slots,), ids.shape))
        zeros = program.empty((COUNTERS,), INT32)
        sort(program, ids, offsets, sources, positions, zeros)
        counters = (pointer(narrow(zeros, 0, index, 1)) for index in range(COUNTERS))
        rows, slot_rows = _Rows(sorted_groups(offsets, slots), sources, 1, counters), indices_of(positions, slots)
    else:
        rows, slot_rows = _Rows(slot_groups(ids, count), repeats=ids.shape[1]), indices_of(ids, count)
    outputs = _run_network(program, inputs, rows, experts, recipes, tactics)
    scatter(program, outputs, slot_rows, weights, out, shared, by_slot=not sorts)


def _run_shared(
    program: Program, x: Tensor, inputs: Inputs, shared: Shared, recipes: Recipes, forced: str | None
) -> SharedOutput:
    weights = shared.gate and route_tokens(program, x, Router(shared.gate, _SHARED_GATE, None))[1]
    tactics = _tactics(program, shared.experts, recipes, x.shape[0], forced)
    rows = _Rows(whole_groups(1, x.shape[0]))
    return SharedOutput(_run_network(program, inputs, rows, shared.experts, recipes, tactics), weights)


def tactic_names(arch: str, experts: ExpertWeights, recipes: Recipes) -> list[str]:
    """Those that can run these experts."""
    problems = _problems(arch, experts, recipes, 1)
    if experts.shared is not None:
        problems += _problems(arch, experts.shared.experts, recipes.shared or recipes, 1)
    usable = [usable_tactics(problem) for problem in problems]
    return [name for name in usable[0] if all(name in tactics for tactics in usable)]


def _fits_wide_tiles(experts: ExpertWeights) -> bool:
    return fits_wide_tiles(experts.gate.data, experts.up.data) and fits_wide_tiles(experts.down.data)


def _problems(arch: str, experts: ExpertWeights, recipes: Recipes, slots: int, top_k: int = 1) -> list[Problem]:
    """For gate, up and down. They differ only where their formats do."""
    count, width, hidden = experts.gate.shape
    wide = _fits_wide_tiles(experts)
    return [
        Problem.of_experts(gemm_kernels(arch, matrix.format, recipe), count, hidden, width, slots, wide, top_k)
        for matrix, recipe in zip((experts.gate, experts.up, experts.down), recipes, strict=False)
    ]


def _tactics(
    program: Program, experts: ExpertWeights, recipes: Recipes, slots: int, forced: str | None, top_k: int = 1
) -> list[Tactic]:
    for name in ("gate", "up", "down"):
        check_rows(name, getattr(experts, name).data)
    problems = _problems(program.device.arch, experts, recipes, slots, top_k)
    return [choose(program.device, problem, forced, kernel_source()) for problem in problems]


def _run_network(
    program: Program, inputs: Inputs, rows: _Rows, experts: ExpertWeights, recipes: Recipes, tactics: list[Tactic]
) -> Tensor:
    """Each row's output, unweighted."""
    hidden = _hidden(program, inputs, rows, experts, recipes, tactics)
    # GEMM 1 lets later kernels start only once the routing is complete, so they need not wait to read it.
    in_order = _Rows(rows.groups._replace(settled=1), counters=rows.counters)
    return _product(program, hidden, in_order, [Projection(experts.down, experts.down_bias)], tactics[2])[0]


def _hidden(
    program: Program, inputs: Inputs, rows: _Rows, experts: ExpertWeights, recipes: Recipes, tactics: list[Tactic]
) -> Encoded:
    gate, up = Projection(experts.gate, experts.gate_bias), Projection(experts.up, experts.up_bias)
    x = inputs[recipes.gate.activations]
    config = tactics[0].config
    hidden = _empty_hidden(program, rows.groups.rows, experts.gate.shape[1], recipes.down.activations)
    alike = not config.permuted or fits_wide_tiles(experts.gate.data, experts.up.data)
    if experts.gate.format != experts.up.format or not alike:
        halves = _product(program, x, rows, [gate], tactics[0])
        halves += _product(program, inputs[recipes.up.activations], rows, [up], tactics[1])
    elif not can_fuse(config, hidden.format):
        halves = _product(program, x, rows, [gate, up], tactics[0])
    else:
        tokens = _tokens_for(program, x, rows, config, hidden)
        gemm_swiglu(program, config, tokens, [gate, up], rows.for_launch(), experts.activation, hidden)
        return hidden
    activate(program, halves[0], halves[1], experts.activation, rows.groups, hidden, 2)
    return hidden


def _tokens_for(program: Program, x: Encoded, rows: _Rows, config: GemmConfig, hidden: Encoded) -> TokenRows:
    """GEMM 1 gathers its tokens itself, unless the experts are very wide."""
    if rows.sources is None or not config.maps_tokens or hidden.shape[1] < _WIDTH_TO_GATHER_FIRST:
        return TokenRows(x, rows.sources, rows.repeats)
    gathered = empty_tokens(program, (rows.groups.rows, x.shape[1]), x.format)
    gather(program, x, rows.sources, gathered)
    return TokenRows(gathered)


def _product(program: Program, x: Encoded, rows: _Rows, matrices: list[Projection], tactic: Tactic) -> list[Tensor]:
    """The 16-bit product with each of one or two matrices, in one launch."""
    columns, dtype = matrices[0].weights.shape[1], matrices[0].weights.format.result_dtype
    out = program.empty((rows.groups.rows, len(matrices) * columns), dtype)
    gemm(program, tactic.config, TokenRows(x, rows.sources, rows.repeats), matrices, rows.for_launch(), out)
    return [narrow(out, 1, index * columns, columns) for index in range(len(matrices))]


def _encoded(program: Program, x: Tensor | Encoded, format: Format) -> Encoded:
    if isinstance(x, Encoded):
        return arrange_tokens(program, x)
    if x.dtype == format.dtype:
        return Encoded(x, None, format)
    quantized = empty_tokens(program, x.shape, format)
    gather(program, x, None, quantized)
    return quantized


def _empty_hidden(program: Program, rows: int, width: int, format: Format) -> Encoded:
    """Its float scales lie block by block, so that those of one stage of GEMM 2 are neighbours."""
    hidden = empty_tokens(program, (rows, width), format)
    if (scales := hidden.scales) is None or scales.dtype != FLOAT32:
        return hidden
    return hidden._replace(scales=scales._replace(strides=(scales.dtype.itemsize, rows * scales.dtype.itemsize)))
