"""The backend that launches kernels, on a GPU or in the interpreter."""

import math
from collections.abc import Callable, Hashable, Sequence
from itertools import product
from typing import Any

import numpy as np

from emulate.activations import ResolvedActivation, Untraced
from emulate.formats import Format, resolve_format
from emulate.layer.backward import ExpertGradients, LogitGradients
from emulate.layer.experts import NOTHING_KEPT, Kept
from emulate.recipe import Recipe, Recipes, gemm_arithmetic
from emulate.routing import Routing
from numoe.arrays.tensor import BFLOAT16, FLOAT16, FLOAT32, INT32, Encoded, Memory, Tensor
from numoe.engine import backward, forward
from numoe.engine.layouts import SERVING, Usage, WeightLayout
from numoe.engine.layouts.strips import packing_of
from numoe.engine.protocol import ExpertWeights, Plan, SavedSlots
from numoe.ops.activate import activate
from numoe.ops.add import add
from numoe.ops.arguments import ALIGNMENT, check_address, check_rows, indices_of, sorted_groups, whole_groups
from numoe.ops.buffers import empty_encoded
from numoe.ops.clear_ungrouped import clear_ungrouped
from numoe.ops.gather import gather
from numoe.ops.gemm import Projection
from numoe.ops.given_ids import route_backward, weigh
from numoe.ops.program import Prepared, Program
from numoe.ops.quantize import QUANTIZED_PRESETS, quantize
from numoe.ops.route import add_segments, route
from numoe.ops.scatter import scatter
from numoe.ops.sort import sort
from numoe.ops.weigh_tokens import empty_single_slots, weigh_tokens
from numoe.tactics import table
from ptx.device import Device
from ptx.targets import target_named

_REMEMBERED_CALLS = 512  # Kinds of call for each plan, and for the stages; a new kind costs about a millisecond.
_FLOATS = Format("fp32")
_TOKEN_DTYPES: tuple[np.dtype, ...] = BFLOAT16, FLOAT16, FLOAT32
_Inputs = Sequence[Tensor | None]


class KernelBackend:
    """See `Backend`."""

    def __init__(self, name: str, target: Device, ordinal: int | None) -> None:
        self.name = name
        self.arch = target.arch
        self.device = ordinal
        self.target = target
        self.is_untried = ordinal is not None and not target_named(self.arch).ran_on_silicon
        self._planless: dict[Hashable, Prepared] = {}

    def refusal(self, weights: Format, recipe: Recipe, activation: ResolvedActivation = "silu") -> str | None:
        if weights.hadamard:
            return f"no kernel rotates activations, as hadamard={weights.hadamard} asks; backend 'emulate' does"
        if reason := table.refusal(self.arch, weights, recipe):
            return reason
        return activation.refusal if isinstance(activation, Untraced) else None

    def layout(self, weights: Format, recipe: Recipe, usage: Usage = SERVING) -> WeightLayout:
        """Weights that the forward pass decodes to bf16 need no second copy for the backward pass."""
        layout = forward.family_for(weights, recipe).layout(self.target, weights, recipe)
        is_decoded = (packing := packing_of(layout)) is not None and packing.operand == "bf16"
        goes_through_scratch = usage.changes_often if is_decoded else usage.backward
        return backward.decodable_layout(self.arch, weights) if goes_through_scratch else layout

    def tactics_for(self, experts: ExpertWeights, recipes: Recipes) -> list[str]:
        return forward.family_for(experts.gate.format, recipes.gate).tactic_names(self.target, experts, recipes)

    def quantize_refusal(self, format: Format) -> str | None:
        presets = [name for name in table.presets_with_kernels(self.arch) if name in QUANTIZED_PRESETS]
        if format in (_FLOATS, *(resolve_format(name, role) for name in presets for role in ("weight", "activation"))):
            return None
        return f"no kernel quantises to {format}; there are kernels for {', '.join(presets)}"

    def quantize(self, memory: Memory, x: Tensor, format: Format) -> Encoded:
        out = empty_encoded(memory, x.shape, format)
        self._run(memory, quantize, x, out)
        return out

    def router_logits(self, memory: Memory, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        logits = memory.empty((x.shape[0], weight.shape[0]), FLOAT32)
        self._run(memory, _write_logits, x, weight, bias, logits)
        return logits

    def route(self, memory: Memory, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        ids, weights = (memory.empty((logits.shape[0], routing.top_k), dtype) for dtype in (INT32, FLOAT32))
        self._run(memory, route, logits, routing, bias, ids, weights)
        return ids, weights

    def weigh(self, memory: Memory, logits: Tensor, routing: Routing, ids: Tensor) -> Tensor:
        weights = memory.empty(ids.shape, FLOAT32)
        self._run(memory, weigh, logits, routing, ids, weights)
        return weights

    def weigh_tokens(
        self, memory: Memory, x: Tensor, ids: Tensor, weights: Tensor, experts: int
    ) -> tuple[Tensor, Tensor]:
        out = empty_single_slots(memory, x, ids)
        self._run(memory, weigh_tokens, x, ids, weights, experts, *out)
        return out

    def sort(self, memory: Memory, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
        shapes = (experts + 1,), (math.prod(ids.shape),), ids.shape
        offsets, sources, positions = (memory.empty(shape, INT32) for shape in shapes)
        self._run(memory, sort, ids, offsets, sources, positions)
        return offsets, sources, positions

    def gather(self, memory: Memory, x: Tensor | Encoded, sources: Tensor, format: Format) -> Encoded:
        out = empty_encoded(memory, (sources.shape[0], x.shape[1]), format)
        self._run(memory, gather, x, sources, out)
        return out

    def grouped_gemm(
        self,
        memory: Memory,
        a: Encoded,
        b: Encoded,
        offsets: Tensor,
        recipe: Recipe,
        tactic: str | None,
        bias: Tensor | None = None,
    ) -> Tensor:
        out = memory.empty((a.shape[0], b.shape[1]), gemm_arithmetic(b.format, recipe).result_dtype)
        self._run(memory, _write_gemm, a, b, bias, offsets, recipe, tactic, out)
        return out

    def activate(
        self, memory: Memory, gate: Tensor, up: Tensor, activation: ResolvedActivation, format: Format
    ) -> Encoded:
        out = empty_encoded(memory, gate.shape, format)
        groups = whole_groups(1, gate.shape[0])
        self._run(memory, activate, gate, up, activation, groups, out)
        return out

    def scatter(self, memory: Memory, rows: Tensor, positions: Tensor, weights: Tensor, out: Tensor) -> None:
        self._run(memory, _write_scatter, rows, positions, weights, out)

    def fused_experts(
        self,
        memory: Memory,
        x: Tensor | Encoded,
        plan: Plan,
        ids: Tensor,
        weights: Tensor,
        tactic: str | None,
        out: Tensor,
        kept: Kept[Tensor] = NOTHING_KEPT,
    ) -> Prepared:
        inputs: tuple[Tensor | None, ...]
        if isinstance(x, Tensor):
            inputs = x, out, ids, weights, *kept
        else:
            inputs = x.data, out, ids, weights, *kept, x.scales, x.global_scale
        return self._replay(memory, _write_experts, plan, tactic, inputs)

    def layer(self, memory: Memory, x: Tensor, plan: Plan, tactic: str | None, out: Tensor) -> Prepared:
        return self._replay(memory, _write_layer, plan, tactic, (x, out))

    def experts_backward(
        self, memory: Memory, plan: Plan, of_shared: bool, saved: SavedSlots, out: ExpertGradients[Tensor]
    ) -> None:
        _check_addresses(dy=saved.dy, x=saved.x)
        inputs = *saved, *out
        self._prepared(_write_backward, plan, of_shared, inputs).run(memory, inputs)

    def route_backward(
        self, memory: Memory, by_weight: Tensor, logits: Tensor, routing: Routing, ids: Tensor
    ) -> Tensor:
        by_logit = memory.empty(logits.shape, FLOAT32)
        self._run(memory, route_backward, by_weight, logits, routing, ids, by_logit)
        return by_logit

    def logits_backward(
        self, memory: Memory, by_logit: Tensor, x: Tensor, weight: Tensor, out: LogitGradients[Tensor]
    ) -> None:
        _check_addresses(x=x, router_weight=weight)
        self._run(memory, _write_logits_backward, by_logit, x, weight, *out)

    def add(self, memory: Memory, terms: Sequence[Tensor], out: Tensor, start: float = -0.0) -> None:
        self._run(memory, _write_add, start.hex(), out, *terms)

    def warmup(self, plan: Plan, max_tokens: int, backward_plan: Plan | None = None) -> None:
        """Given a tactic, kernels differ only for few and many tokens, and by their type."""
        program = Program(self.target)
        for tokens, dtype in product((1, max(max_tokens, 1)), _TOKEN_DTYPES):
            x = program.empty((tokens, plan.weights.gate.shape[2]), dtype)
            forward.run_every_tactic(program, x, plan, keeps=backward_plan is not None)
            if backward_plan is not None:
                backward.run_every_kernel(program, x, backward_plan)
        for launch in program.launches:
            self.target.load(launch.kernel)

    def _run(self, memory: Memory, write: Callable[..., None], *arguments: Any) -> None:
        """Runs the launches that `write` gives. They are written anew unless only the tensors' addresses are new."""
        tensors: list[Tensor] = []

        def kind_of(tensor: Tensor) -> Hashable:
            tensors.append(tensor)
            return tensor[1:4], tensor.address % ALIGNMENT

        key = write, *_with_each_tensor(kind_of, arguments)
        if (prepared := self._planless.get(key)) is None:
            if any(tensor.address % ALIGNMENT for tensor in tensors):
                write(Program(self.target), *arguments)  # It may refuse that, which placeholders would hide.
            program = Program(self.target)
            write(program, *_with_each_tensor(program.placeholder, arguments))
            prepared = _remember(self._planless, key, program)
        prepared.run(memory, tensors)

    def _replay(
        self, memory: Memory, write: Callable[..., None], plan: Plan, tactic: str | None, inputs: Sequence[Any]
    ) -> Prepared:
        """The first two inputs are x and out. Their strides were checked when the launches were written."""
        prepared = self._prepared(write, plan, tactic, inputs)
        check_address("x", inputs[0])
        check_address("out", inputs[1])
        prepared.run(memory, inputs)
        return prepared

    def _prepared(self, write: Callable[..., None], plan: Plan, option: Hashable, inputs: _Inputs) -> Prepared:
        """The launches that `write` gives. They are written anew only for inputs of another shape, layout or type.

        Each plan remembers its own, so no call replays those of other weights or of another recipe.
        """
        key = (write, option, *[tensor and tensor[1:4] for tensor in inputs])
        if (prepared := plan.launches.get(key)) is None:
            program = Program(self.target)
            write(program, plan, option, *[tensor and program.placeholder(tensor) for tensor in inputs])
            prepared = _remember(plan.launches, key, program)
        return prepared


def _remember(remembered: dict[Hashable, Prepared], key: Hashable, program: Program) -> Prepared:
    if len(remembered) >= _REMEMBERED_CALLS:
        remembered.clear()
    prepared = remembered[key] = program.finish()
    return prepared


def _with_each_tensor(change: Callable[[Tensor], Any], arguments: Sequence[Any]) -> list[Any]:
    return [
        change(each) if isinstance(each, Tensor) else each.map(change) if isinstance(each, Encoded) else each
        for each in arguments
    ]


def _write_logits(program: Program, x: Tensor, weight: Tensor, bias: Tensor | None, logits: Tensor) -> None:
    check_rows("x", x)
    add_segments(program, forward.partial_logits(program, x, weight), bias, logits)


def _write_logits_backward(program: Program, by_logit: Tensor, x: Tensor, weight: Tensor, *out: Tensor | None) -> None:
    backward.run_logits(program, by_logit, x, weight, LogitGradients(*out))


def _write_gemm(
    program: Program,
    a: Encoded,
    b: Encoded,
    bias: Tensor | None,
    offsets: Tensor,
    recipe: Recipe,
    tactic: str | None,
    out: Tensor,
) -> None:
    check_rows("a", a.data)
    family = forward.family_for(b.format, recipe)
    clear_ungrouped(program, offsets, out)
    x = family.take_tokens(program, a, a.format)
    family.grouped_gemm(program, x, Projection(b, bias), sorted_groups(offsets, a.shape[0]), recipe, tactic, out)


def _write_scatter(program: Program, rows: Tensor, positions: Tensor, weights: Tensor, out: Tensor) -> None:
    scatter(program, rows, indices_of(positions, rows.shape[0]), weights, out)


def _write_add(program: Program, start: str, out: Tensor, *terms: Tensor) -> None:
    """`start` comes as text, in which the two zeros differ."""
    add(program, terms, out, float.fromhex(start))


def _write_layer(program: Program, plan: Plan, tactic: str | None, x: Tensor, out: Tensor) -> None:
    assert plan.router is not None
    if _has_rows(x, out):
        forward.run_experts(program, x, plan.weights, plan.router, plan.recipes, tactic, out)


def _write_experts(
    program: Program,
    plan: Plan,
    tactic: str | None,
    data: Tensor,
    out: Tensor,
    ids: Tensor,
    weights: Tensor,
    kept: Tensor | None,
    kept_of_shared: Tensor | None,
    scales: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> None:
    x = Encoded(data, scales, plan.recipes.activations, global_scale) if scales or global_scale else data
    if _has_rows(data, out):
        forward.run_experts(
            program, x, plan.weights, (ids, weights), plan.recipes, tactic, out, Kept(kept, kept_of_shared)
        )


def _write_backward(program: Program, plan: Plan, of_shared: bool, *tensors: Any) -> None:
    count, shared = len(SavedSlots._fields), plan.weights.shared
    experts = shared.experts if of_shared and shared else plan.weights
    backward.run_experts(program, experts, SavedSlots(*tensors[:count]), ExpertGradients(*tensors[count:]))


def _check_addresses(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        check_address(name, tensor)


def _has_rows(x: Tensor, out: Tensor) -> bool:
    """Raises if kernels cannot read or write them."""
    check_rows("x", x)
    check_rows("out", out)
    return x.shape[0] > 0
