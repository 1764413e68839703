"""The launches of a backward pass. Every product is on 16-bit tensor cores, whatever the forward pass took."""

from collections.abc import Iterable

from emulate.formats import Format
from emulate.integers import round_up
from emulate.layer.backward import PARTIAL_COLUMNS, ExpertGradients, LogitGradients, router_format
from emulate.recipe import Recipe
from numoe.arrays.tensor import FLOAT32, INT32, Encoded, Tensor, narrow
from numoe.engine.family import projections_of, single_slots, sorted_rows
from numoe.engine.layouts import AS_STORED, WeightLayout
from numoe.engine.layouts.strips import Strips
from numoe.engine.protocol import SHARED_GATE, ExpertWeights, Plan, SavedSlots, empty_kept
from numoe.engine.tensor_cores import gathered_if_wide
from numoe.ops.add import add
from numoe.ops.arguments import check_rows, whole_groups
from numoe.ops.backward.column_sums import column_sums
from numoe.ops.backward.derivative_epilogue import RowGradients
from numoe.ops.backward.gemms import data_gradient, hidden_gradient, weight_gradient
from numoe.ops.backward.slots import finish_weight_gradients, sort_weights
from numoe.ops.decode import Chunk, decodes_as_stored, in_decoded_chunks
from numoe.ops.gemm import Projection, TokenRows
from numoe.ops.given_ids import route_backward, weigh
from numoe.ops.program import Program, pointer
from numoe.ops.scatter import scatter
from numoe.ops.slots import SharedOutput
from numoe.tactics.table import gemm_kernels
from ptx.gemm.arguments import ALL_INPUTS, NOTHING, Groups
from ptx.targets import target_named


def decodable_layout(arch: str, weights: Format) -> WeightLayout:
    """The cheapest to make, of those that can be decoded into scratch."""
    if decodes_as_stored(weights):
        return AS_STORED
    packing = gemm_kernels(arch, weights, Recipe(activations="bf16")).spec.packing
    assert packing is not None
    return Strips(packing)


def run_experts(program: Program, experts: ExpertWeights, saved: SavedSlots, out: ExpertGradients[Tensor]) -> None:
    format, (count, width, hidden) = experts.backward_format, experts.gate.shape
    gate, up, down = (matrix._replace(biases=None) for matrix in projections_of(experts))
    rows, positions = sorted_rows(program, saved.ids, count, with_counters=True)
    groups, sources = rows.groups, rows.sources
    dy = _in_format(program, "dy", saved.dy, format)
    dy_rows = _token_rows(program, Encoded(dy, None, format), sources, width)
    factors = program.empty((groups.rows,), FLOAT32)
    x, x_sources, through_inputs = saved.x, sources, None
    if experts.weigh_inputs:
        add(program, [], _as_batch(factors), 1.0)
        x, single_ids = single_slots(program, x, saved.ids, saved.weights, count)
        x_sources = sorted_rows(program, single_ids, count, with_counters=False)[0].sources
        through_inputs, out = out.weights, out._replace(weights=None)
    else:
        sort_weights(program, saved.weights, positions, factors)

    padded = round_up(width, PARTIAL_COLUMNS)
    needs_slopes = out.x or through_inputs or out.gate or out.up or out.gate_bias or out.up_bias
    by_both = needs_slopes and program.empty((groups.rows, 2 * padded), format.dtype)
    weighted_hidden = out.down and program.empty((groups.rows, width), format.dtype)
    partial_sums = out.weights and program.empty((groups.rows, padded // PARTIAL_COLUMNS), FLOAT32)
    if by_both or weighted_hidden or partial_sums:
        tables = RowGradients(*map(pointer, (saved.gate_and_up, factors, by_both, weighted_hidden, partial_sums)))
        for (matrix,), some in _chunks(program, format, [down], rows.counted_groups()):
            hidden_gradient(program, dy_rows, matrix, some, experts.activation, tables)

    if out.weights and partial_sums:
        finish_weight_gradients(program, partial_sums, positions, saved.ids, dy, experts.down_bias, out.weights)
    products: list[tuple[Tensor, Tensor, tuple[Tensor | None, Tensor | None], Tensor]] = []
    if out.down and weighted_hidden:
        products.append((dy_rows.x.data, weighted_hidden, (dy_rows.sources, None), out.down))
    if out.down_bias:
        column_sums(program, dy, groups, out.down_bias, sources, factors)
    if out.gate or out.up:
        x_rows = _token_rows(program, Encoded(_in_format(program, "x", x, format), None, format), x_sources, width)
    for start, matrices, bias in (0, out.gate, out.gate_bias), (padded, out.up, out.up_bias):
        if by_both and matrices:
            products.append((narrow(by_both, 1, start, width), x_rows.x.data, (None, x_rows.sources), matrices))
        if by_both and bias:
            column_sums(program, narrow(by_both, 1, start, width), groups, bias)

    # These GEMMs do not read each other's results, so each starts as the last tiles of the one before it run.
    settled = NOTHING
    if by_both and (out.x or through_inputs):
        by_row = program.empty((groups.rows, hidden), FLOAT32 if experts.weigh_inputs else format.dtype)
        for chunk in _chunks(program, format, [gate, up], rows.counted_groups()):
            data_gradient(program, TokenRows(Encoded(by_both, None, format)), *chunk, by_row)
        settled = ALL_INPUTS if groups.rows else NOTHING
    for left, right, gathers, matrices in products:
        some = rows.counted_groups()._replace(settled=settled)
        weight_gradient(program, format, left, right, gathers, some, matrices)
        settled = ALL_INPUTS

    if through_inputs:  # A token's product with its row's gradient is summed as dy's with an expert's bias is.
        finish_weight_gradients(program, narrow(by_row, 1, 0, 0), positions, positions, saved.x, by_row, through_inputs)
    if out.x:
        weights = saved.weights if experts.weigh_inputs else None
        scatter(program, by_row, rows.slots, weights, out.x, SharedOutput(saved.addend))


def run_logits(program: Program, by_logit: Tensor, x: Tensor, weight: Tensor, out: LogitGradients[Tensor]) -> None:
    format, (tokens, count) = router_format(weight.dtype), by_logit.shape
    groups = whole_groups(1, tokens)
    padded = program.empty((tokens, round_up(count, PARTIAL_COLUMNS)), format.dtype)
    add(program, [by_logit], padded)

    def room_for(gradient: Tensor) -> Tensor:
        return gradient if gradient.dtype in (format.dtype, FLOAT32) else program.empty(gradient.shape, FLOAT32)

    by_x, by_weight = out.x and room_for(out.x), out.weight and room_for(out.weight)
    if by_x:
        matrix = Encoded(_as_batch(_in_format(program, "router_weight", weight, format)), None, format)
        data_gradient(program, TokenRows(Encoded(padded, None, format)), [Projection(matrix)], groups, by_x)
    if by_weight:
        rows = _in_format(program, "x", x, format)
        weight_gradient(program, format, padded, rows, (None, None), groups, _as_batch(by_weight))
    if out.bias:
        column_sums(program, padded, groups, _as_batch(out.bias))
    for written, gradient in (by_x, out.x), (by_weight, out.weight):
        if written and gradient and written is not gradient:
            add(program, [written], gradient)


def run_every_kernel(program: Program, x: Tensor, plan: Plan) -> None:
    """Launches each kernel that a backward pass with such tokens may take. The program is only for loading them."""
    tokens, shared = x.shape[0], plan.weights.shared
    ids, weights = program.empty((tokens, 1), INT32), program.empty((tokens, 1), FLOAT32)
    for experts in [plan.weights, *([shared.experts] if shared else [])]:
        saved = SavedSlots(x, x, ids, weights, empty_kept(program, experts, tokens))
        shapes = [matrix.shape for matrix in (experts.gate, experts.up, experts.down)]
        for dtype in experts.backward_format.dtype, FLOAT32:
            by_weights = [program.empty(shape, dtype) for shape in (*shapes, *(shape[:2] for shape in shapes))]
            run_experts(program, experts, saved, ExpertGradients(x, weights, *by_weights))
    for weight in filter(None, (plan.router.weight if plan.router else None, shared.gate if shared else None)):
        logits = program.empty((tokens, weight.shape[0]), FLOAT32)
        weigh(program, logits, SHARED_GATE, ids, weights)
        route_backward(program, weights, logits, SHARED_GATE, ids, logits)
        for dtype in x.dtype, weight.dtype, FLOAT32:
            gradients = LogitGradients(program.empty(x.shape, dtype), program.empty(weight.shape, dtype))
            run_logits(program, logits, x, weight, gradients)


def _token_rows(program: Program, tokens: Encoded, sources: Tensor | None, width: int) -> TokenRows:
    """Only Hopper's weight gradients take rows in order by TMA."""
    rows = TokenRows(tokens, sources)
    return gathered_if_wide(program, rows, width) if target_named(program.device.arch).has_wgmma else rows


def _chunks(program: Program, format: Format, matrices: list[Projection], groups: Groups) -> Iterable[Chunk]:
    if any(matrix.weights.format != format for matrix in matrices):
        return in_decoded_chunks(program, matrices, groups, with_global_scales=True)
    for matrix in matrices:
        check_rows("a weight", matrix.weights.data)
    return [Chunk(matrices, groups)]


def _in_format(program: Program, name: str, rows: Tensor, format: Format) -> Tensor:
    """The quantiser would saturate, and so hide an overflow from a loss scaler."""
    if rows.dtype == format.dtype:
        check_rows(name, rows)
        return rows
    converted = program.empty(rows.shape, format.dtype)
    add(program, [rows], converted)
    return converted


def _as_batch(tensor: Tensor) -> Tensor:
    return tensor._replace(shape=(1, *tensor.shape), strides=(0, *tensor.strides))
