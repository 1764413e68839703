"""The launches of a forward pass. The GEMMs' arithmetic decides which family of kernels multiplies."""

from dataclasses import replace
from itertools import product

from emulate.formats import Format
from emulate.layer.experts import NOTHING_KEPT, Kept
from emulate.recipe import Recipe, Recipes, gemm_arithmetic
from numoe.arrays.tensor import FLOAT32, INT32, Encoded, Tensor
from numoe.engine.family import HALF_FORMATS, Inputs, KernelFamily, SlotRows, single_slots, sorted_rows
from numoe.engine.fma import FmaKernels
from numoe.engine.protocol import SHARED_GATE, ExpertWeights, Plan, Router, Shared, empty_kept
from numoe.engine.tensor_cores import TensorCoreKernels
from numoe.ops.arguments import check_rows, indices_of, slot_groups, whole_groups
from numoe.ops.buffers import empty_encoded
from numoe.ops.gemm import logit_segments
from numoe.ops.program import Program
from numoe.ops.route import add_segments, route
from numoe.ops.router_fma import logits_by_fma
from numoe.ops.slots import NO_SHARED_OUTPUT, SharedOutput
from numoe.tactics.table import sums_by_fma
from ptx.gemm.arguments import ALL_INPUTS, NOTHING, TABLES


def family_for(weights: Format, recipe: Recipe) -> type[KernelFamily]:
    """All the GEMMs of a layer have the same; the planner refuses any other."""
    return FmaKernels if sums_by_fma(weights, recipe) else TensorCoreKernels


def partial_logits(program: Program, x: Tensor, weight: Tensor, settled: int = NOTHING) -> Tensor:
    """[T, E], or [segments, T, E] and still to be added up."""
    check_rows("router_weight", weight)
    if x.dtype == weight.dtype != FLOAT32:
        return logit_segments(program, x, weight, settled)
    logits = program.empty((x.shape[0], weight.shape[0]), FLOAT32)
    logits_by_fma(program, x, weight, logits)
    return logits


def route_tokens(program: Program, x: Tensor, router: Router, settled: int = NOTHING) -> tuple[Tensor, Tensor]:
    logits = partial_logits(program, x, router.weight, settled)
    ids, weights = (program.empty((x.shape[0], router.routing.top_k), dtype) for dtype in (INT32, FLOAT32))
    route(program, logits, router.routing, router.selection_bias, ids, weights, router.bias)
    return ids, weights


def run_experts(
    program: Program,
    x: Tensor | Encoded,
    experts: ExpertWeights,
    slots: tuple[Tensor, Tensor] | Router,
    recipes: Recipes,
    tactic: str | None,
    out: Tensor,
    kept: Kept[Tensor] = NOTHING_KEPT,
) -> None:
    """`slots` are the ids and their weights, or what chooses them. No earlier launch may write them, or x."""
    family = family_for(experts.gate.format, recipes.gate)
    shape = (x.shape[0], slots.routing.top_k) if isinstance(slots, Router) else slots[0].shape
    kernels = family(program, experts, recipes, shape, tactic, kept.routed)
    if isinstance(x, Tensor) and experts.shared is None and kernels.takes_unquantized(x):
        inputs = {format: Encoded(x, None, format) for format in HALF_FORMATS if format.dtype == x.dtype}
    else:
        inputs = _take_tokens(
            program, family, x, *filter(None, (None if experts.weigh_inputs else recipes, recipes.shared))
        )
    if isinstance(slots, Router):  # The router runs beside the quantiser.
        assert isinstance(x, Tensor)
        ids, weights = route_tokens(program, x, slots, ALL_INPUTS)
    else:
        ids, weights = slots
    shared = NO_SHARED_OUTPUT
    if experts.shared is not None:
        assert isinstance(x, Tensor) and recipes.shared is not None
        shared = _run_shared(program, x, inputs, experts.shared, recipes.shared, tactic, kept.shared)

    if experts.weigh_inputs:
        assert isinstance(x, Tensor)
        x, single_ids = single_slots(program, x, ids, weights, experts.gate.shape[0])
        inputs, rows = _take_tokens(program, family, x, recipes), _rows_for(kernels, single_ids)
        kernels.weighted_sum(kernels.hidden(inputs, rows), rows.by_token(ids.shape[1]), None, shared, out)
    else:
        rows = _rows_for(kernels, ids, NOTHING if isinstance(slots, Router) else TABLES)
        kernels.weighted_sum(kernels.hidden(inputs, rows), rows, weights, shared, out)


def _take_tokens(program: Program, family: type[KernelFamily], x: Tensor | Encoded, *takers: Recipes) -> Inputs:
    formats = dict.fromkeys(recipe.activations for each in takers for recipe in (each.gate, each.up))
    return {format: family.take_tokens(program, x, format) for format in formats}


def _rows_for(kernels: KernelFamily, ids: Tensor, settled: int = NOTHING) -> SlotRows:
    program = kernels.program
    experts = kernels.experts.gate.shape[0]
    if not kernels.sorts:
        return SlotRows(slot_groups(ids, experts)._replace(settled=settled), indices_of(ids, experts))
    return sorted_rows(program, ids, experts, kernels.takes_counters)[0]


def _run_shared(
    program: Program,
    x: Tensor,
    inputs: Inputs,
    shared: Shared,
    recipes: Recipes,
    tactic: str | None,
    kept: Tensor | None,
) -> SharedOutput:
    gating = _gate_shared(program, x, shared, recipes)
    family = family_for(shared.experts.gate.format, recipes.gate)
    kernels = family(program, shared.experts, recipes, (x.shape[0], 1), tactic, kept)
    rows = SlotRows(whole_groups(1, x.shape[0]))
    return gating._replace(rows=kernels.outputs(kernels.hidden(inputs, rows), rows))


def _gate_shared(program: Program, x: Tensor, shared: Shared, recipes: Recipes) -> SharedOutput:
    """The kernels that add up float32 outputs take the sigmoid themselves, which saves a launch."""
    if shared.gate is None:
        return NO_SHARED_OUTPUT
    if gemm_arithmetic(shared.experts.down.format, recipes.down).result_dtype == FLOAT32:
        return SharedOutput(logits=partial_logits(program, x, shared.gate))
    return SharedOutput(weights=route_tokens(program, x, Router(shared.gate, SHARED_GATE, None))[1])


def run_every_tactic(program: Program, x: Tensor, plan: Plan, keeps: bool) -> None:
    """Launches each kernel that a call with such tokens may take. The program is for loading them, not for running."""
    tokens = x.shape[0]
    slots = program.empty((tokens, 1), INT32), program.empty((tokens, 1), FLOAT32)
    if plan.router is not None:
        slots = route_tokens(program, x, plan.router)
        logits = program.empty((tokens, plan.router.weight.shape[0]), FLOAT32)
        add_segments(program, logits, None, logits)  # For a routing function, which takes the logits.
    # Apart, as one of them may take tiles that the other cannot.
    networks = [(replace(plan.weights, shared=None), plan.recipes._replace(shared=None))]
    if (shared := plan.weights.shared) is not None:
        assert plan.recipes.shared is not None
        _gate_shared(program, x, shared, plan.recipes.shared)
        networks.append((shared.experts, plan.recipes.shared))
    for experts, recipes in networks:
        family = family_for(experts.gate.format, recipes.gate)
        family.take_tokens(program, empty_encoded(program, x.shape, recipes.activations), recipes.activations)
        kept = [Kept(empty_kept(program, experts, tokens))] * keeps
        for tactic, each in product(
            [None, *family.tactic_names(program.device, experts, recipes)], [NOTHING_KEPT, *kept]
        ):
            run_experts(program, x, experts, slots, recipes, tactic, x, each)
