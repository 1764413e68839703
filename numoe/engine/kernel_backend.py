"""The backend that launches kernels, on a GPU or in the interpreter."""

import math
from collections.abc import Callable, Hashable, Sequence
from itertools import product
from typing import Any

import numpy as np

from emulate.activations import ResolvedActivation, Untraced
from emulate.formats import Format, resolve_format
from emulate.recipe import Recipe, gemm_arithmetic
from emulate.routing import Routing
from numoe.arrays.tensor import BFLOAT16, FLOAT16, FLOAT32, INT32, Encoded, Memory, Tensor
from numoe.engine import forward
from numoe.engine.layouts import WeightLayout
from numoe.engine.protocol import Plan
from numoe.ops.activate import activate
from numoe.ops.arguments import check_address, check_rows, indices_of, sorted_groups, whole_groups
from numoe.ops.buffers import empty_encoded
from numoe.ops.clear_ungrouped import clear_ungrouped
from numoe.ops.gather import gather
from numoe.ops.gemm import Projection
from numoe.ops.program import Prepared, Program
from numoe.ops.quantize import QUANTIZED_PRESETS, quantize
from numoe.ops.route import add_segments, route
from numoe.ops.scatter import scatter
from numoe.ops.sort import sort
from numoe.tactics import table
from ptx.device import Device

_REMEMBERED_CALLS = 512  # Kinds of call for each plan, and for routing; a new kind costs about a millisecond.
_FLOATS = Format("fp32")
_TOKEN_DTYPES: tuple[np.dtype, ...] = BFLOAT16, FLOAT16, FLOAT32


class KernelBackend:
    """See `Backend`."""

    def __init__(self, name: str, target: Device, ordinal: int | None) -> None:
        self.name = name
        self.arch = target.arch
        self.device = ordinal
        self.target = target
        self._routes: dict[Hashable, Prepared] = {}

    def refusal(self, weights: Format, recipe: Recipe, activation: ResolvedActivation = "silu") -> str | None:
        if reason := table.refusal(self.arch, weights, recipe):
            return reason
        return activation.refusal if isinstance(activation, Untraced) else None

    def layout(self, weights: Format, recipe: Recipe) -> WeightLayout:
        return forward.family_for(weights, recipe).layout(self.target, weights, recipe)

    def quantize_refusal(self, format: Format) -> str | None:
        presets = [name for name in table.presets_with_kernels(self.arch) if name in QUANTIZED_PRESETS]
        if format in (_FLOATS, *(resolve_format(name, role) for name in presets for role in ("weight", "activation"))):
            return None
        if not presets:
            return f"no kernel quantises on {self.arch}"
        return f"no kernel quantises to {format}; there are kernels for {', '.join(presets)}"

    def quantize(self, memory: Memory, x: Tensor, format: Format) -> Encoded:
        out = empty_encoded(memory, x.shape, format)
        self._run(memory, quantize, x, out)
        return out

    def router_logits(self, memory: Memory, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        check_rows("x", x)
        logits = memory.empty((x.shape[0], weight.shape[0]), FLOAT32)
        program = Program(self.target)
        add_segments(program, forward.partial_logits(program, x, weight), bias, logits)
        program.finish().run(memory)
        return logits

    def route(self, memory: Memory, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        ids, weights = (memory.empty((logits.shape[0], routing.top_k), dtype) for dtype in (INT32, FLOAT32))
        inputs = (logits, ids, weights) if bias is None else (logits, ids, weights, bias)
        self._prepared(self._routes, _write_route, None, routing, inputs).run(memory, inputs)
        return ids, weights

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
        check_rows("a", a.data)
        rows = a.shape[0]
        out = memory.empty((rows, b.shape[1]), gemm_arithmetic(b.format, recipe).result_dtype)
        family = forward.family_for(b.format, recipe)
        program = Program(self.target)
        clear_ungrouped(program, offsets, out)
        x = family.take_tokens(program, a, a.format)
        family.grouped_gemm(program, x, Projection(b, bias), sorted_groups(offsets, rows), recipe, tactic, out)
        program.finish().run(memory)
        return out

    def activate(
        self, memory: Memory, gate: Tensor, up: Tensor, activation: ResolvedActivation, format: Format
    ) -> Encoded:
        out = empty_encoded(memory, gate.shape, format)
        groups = whole_groups(1, gate.shape[0])
        self._run(memory, activate, gate, up, activation, groups, out)
        return out

    def scatter(self, memory: Memory, rows: Tensor, positions: Tensor, weights: Tensor, out: Tensor) -> None:
        self._run(memory, scatter, rows, indices_of(positions, rows.shape[0]), weights, out)

    def fused_experts(
        self,
        memory: Memory,
        x: Tensor | Encoded,
        plan: Plan,
        ids: Tensor,
        weights: Tensor,
        tactic: str | None,
        out: Tensor,
    ) -> Prepared:
        inputs: tuple[Tensor, ...]
        if isinstance(x, Tensor):
            inputs = x, out, ids, weights
        else:
            inputs = x.data, out, ids, weights, *filter(None, (x.scales, x.global_scale))
        return self._replay(memory, _write_experts, plan, tactic, inputs)

    def layer(self, memory: Memory, x: Tensor, plan: Plan, tactic: str | None, out: Tensor) -> Prepared:
        return self._replay(memory, _write_layer, plan, tactic, (x, out))

    def warmup(self, plan: Plan, max_tokens: int) -> None:
        """Given a tactic, kernels differ only for few and many tokens, and by their type."""
        program = Program(self.target)
        for tokens, dtype in product((1, max(max_tokens, 1)), _TOKEN_DTYPES):
            forward.run_every_tactic(program, program.empty((tokens, plan.weights.gate.shape[2]), dtype), plan)
        for launch in program.launches:
            self.target.load(launch.kernel)

    def _run(self, memory: Memory, op: Callable[..., None], *arguments: Any) -> None:
        program = Program(self.target)
        op(program, *arguments)
        program.finish().run(memory)

    def _replay(
        self, memory: Memory, write: Callable[..., None], plan: Plan, tactic: str | None, inputs: Sequence[Tensor]
    ) -> Prepared:
        """The first two inputs are x and out. Their strides were checked when the launches were written."""
        prepared = self._prepared(plan.launches, write, plan, tactic, inputs)
        check_address("x", inputs[0])
        check_address("out", inputs[1])
        prepared.run(memory, inputs)
        return prepared

    def _prepared(
        self,
        remembered: dict[Hashable, Prepared],
        write: Callable[..., None],
        plan: Plan | None,
        option: Hashable,
        inputs: Sequence[Tensor],
    ) -> Prepared:
        """The launches that `write` gives. They are written anew only for inputs of another shape, layout or type.

        Each plan has its own `remembered`, so no call replays those of other weights or of another recipe.
        """
        key = (write, option, *[tensor[1:4] for tensor in inputs])
        if (prepared := remembered.get(key)) is None:
            program = Program(self.target)
            write(program, plan, option, *map(program.placeholder, inputs))
            if len(remembered) >= _REMEMBERED_CALLS:
                remembered.clear()
            prepared = remembered[key] = program.finish()
        return prepared


def _write_route(
    program: Program,
    plan: None,
    routing: Routing,
    logits: Tensor,
    ids: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
) -> None:
    route(program, logits, routing, bias, ids, weights)


def _write_layer(program: Program, plan: Plan, tactic: str | None, x: Tensor, out: Tensor) -> None:
    assert plan.router is not None
    if _has_rows(x, out):
        ids, weights = forward.route_tokens(program, x, plan.router)
        forward.run_experts(program, x, plan.weights, ids, weights, plan.recipes, tactic, out)


def _write_experts(
    program: Program,
    plan: Plan,
    tactic: str | None,
    data: Tensor,
    out: Tensor,
    ids: Tensor,
    weights: Tensor,
    *scales: Tensor,
) -> None:
    x: Tensor | Encoded = data
    if scales:
        format = plan.recipes.activations
        x = Encoded(data, scales[0] if format.block else None, format, scales[-1] if format.global_scale else None)
    if _has_rows(data, out):
        forward.run_experts(program, x, plan.weights, ids, weights, plan.recipes, tactic, out)


def _has_rows(x: Tensor, out: Tensor) -> bool:
    """Raises if kernels cannot read or write them."""
    check_rows("x", x)
    check_rows("out", out)
    return x.shape[0] > 0
