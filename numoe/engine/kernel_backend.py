"""The backend that launches kernels, on a GPU or in the interpreter."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

from emulate.activations import Resolved, Untraced
from emulate.formats import Format, resolve_format
from emulate.recipe import Recipe, Recipes
from emulate.routing import Routing
from numoe.arrays.tensor import BFLOAT16, FLOAT16, FLOAT32, INT32, Encoded, Memory, Tensor
from numoe.engine import block_scaled, forward
from numoe.engine.protocol import ExpertWeights, Router
from numoe.ops.activate import activate
from numoe.ops.arguments import check_address, check_rows, indices_of, sorted_groups, whole_groups
from numoe.ops.clear_ungrouped import clear_ungrouped
from numoe.ops.compiled import kernel_source
from numoe.ops.gather import gather
from numoe.ops.gemm import Projection, TokenRows, fits_wide_tiles, gemm
from numoe.ops.layouts import empty_encoded
from numoe.ops.program import Prepared, Program
from numoe.ops.quantize import quantize
from numoe.ops.route import add_segments, route
from numoe.ops.scatter import scatter
from numoe.ops.sort import sort
from numoe.tactics import table
from numoe.tactics.choice import choose
from numoe.tactics.model import Problem
from ptx.device import Device

_REMEMBERED_CALLS = 512  # Kinds of call for each set of experts, and for routing; a new kind costs about a millisecond.


class KernelBackend:
    def __init__(self, name: str, target: Device, ordinal: int | None) -> None:
        self.name, self.arch, self.device, self.target = name, target.arch, ordinal, target
        self._routes: dict[Any, Prepared] = {}

    def refusal(self, weights: Format, recipe: Recipe, activation: Resolved = "silu") -> str | None:
        if reason := table.refusal(self.arch, weights, recipe):
            return reason
        return activation.refusal if isinstance(activation, Untraced) else None

    def arrange(self, memory: Any, weights: Encoded) -> Encoded:
        return block_scaled.arrange_weights(self.target, memory, weights)

    def quantize_refusal(self, format: Format) -> str | None:
        presets = table.presets_with_kernels(self.arch)
        if any(format == resolve_format(name, role) for name in presets for role in ("weight", "activation")):
            return None
        return f"no kernel quantises to {format}; there are kernels for {', '.join(presets)}"

    def quantize(self, memory: Memory, x: Tensor, format: Format) -> Encoded:
        target = empty_encoded(memory, x.shape, format)
        self._run(memory, quantize, x, target)
        return target

    def router_logits(self, memory: Memory, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        check_rows("x", x)
        logits, program = memory.empty((x.shape[0], weight.shape[0]), FLOAT32), Program(self.target)
        add_segments(program, forward.partial_logits(program, x, weight), bias, logits)
        program.finish().run(memory)
        return logits

    def route(self, memory: Memory, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        ids, weights = (memory.empty((logits.shape[0], routing.top_k), dtype) for dtype in (INT32, FLOAT32))

        def write(program: Program, logits: Tensor, ids: Tensor, weights: Tensor, bias: Tensor | None = None) -> None:
            route(program, logits, routing, bias, ids, weights)

        inputs = (logits, ids, weights) if bias is None else (logits, ids, weights, bias)
        self._prepared(self._routes, routing, write, inputs).run(memory, inputs)
        return ids, weights

    def sort(self, memory: Memory, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
        offsets, sources, positions = (
            memory.empty(s, INT32) for s in ((experts + 1,), (math.prod(ids.shape),), ids.shape)
        )
        self._run(memory, sort, ids, offsets, sources, positions)
        return offsets, sources, positions

    def gather(self, memory: Memory, x: Tensor | Encoded, sources: Tensor, format: Format) -> Encoded:
        target = empty_encoded(memory, (sources.shape[0], x.shape[1]), format)
        self._run(memory, gather, x, sources, target)
        return target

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
        check_rows("b", b.data)
        rows, (count, columns, depth) = a.data.shape[0], b.shape
        shapes = ((columns, depth, False),)
        problem = Problem(table.gemm_kernels(self.arch, b.format, recipe), count, shapes, rows, fits_wide_tiles(b.data))
        config = choose(self.target, problem, tactic, kernel_source()).config
        out, program = memory.empty((rows, columns), b.format.result_dtype), Program(self.target)
        clear_ungrouped(program, offsets, out)
        tokens = TokenRows(block_scaled.arrange_tokens(program, a))
        gemm(program, config, tokens, [Projection(b, bias)], sorted_groups(offsets, rows), out)
        program.finish().run(memory)
        return out

    def activate(self, memory: Memory, gate: Tensor, up: Tensor, activation: Resolved, format: Format) -> Encoded:
        target = empty_encoded(memory, gate.shape, format)
        self._run(memory, activate, gate, up, activation, whole_groups(1, gate.shape[0]), target, 64)
        return target

    def scatter(self, memory: Memory, rows: Tensor, positions: Tensor, weights: Tensor, out: Tensor) -> None:
        self._run(memory, scatter, rows, indices_of(positions, rows.shape[0]), weights, out)

    def fused_experts(
        self,
        memory: Memory,
        x: Tensor | Encoded,
        experts: ExpertWeights,
        ids: Tensor,
        weights: Tensor,
        recipe: Recipes,
        tactic: str | None,
        out: Tensor,
    ) -> None:
        def write(program: Program, data: Tensor, out: Tensor, ids: Tensor, weights: Tensor, *scales: Tensor) -> None:
            rows = Encoded(data, scales[0], recipe.activations, *scales[1:]) if scales else data
            forward.run_experts(program, rows, experts, ids, weights, recipe, tactic, out)

        inputs = (x, out, ids, weights) if isinstance(x, Tensor) else (x.data, out, ids, weights, *_scales_of(x))
        self._replay(memory, experts, (tactic, recipe.gate.activations.element), write, inputs)

    def layer(
        self,
        memory: Memory,
        x: Tensor,
        router: Router,
        experts: ExpertWeights,
        recipe: Recipes,
        tactic: str | None,
        out: Tensor,
    ) -> None:
        def write(program: Program, x: Tensor, out: Tensor) -> None:
            forward.run_experts(program, x, experts, *forward.route_tokens(program, x, router), recipe, tactic, out)

        self._replay(memory, experts, (tactic, router, recipe.gate.activations.element), write, (x, out))

    def warmup(self, router: Router | None, experts: ExpertWeights, recipe: Recipes, max_tokens: int) -> None:
        """Writes down, and never runs, calls of each kind. Given a tactic, kernels differ for few and many tokens."""
        program = Program(self.target)
        for tokens, dtype in product((1, max(max_tokens, 1)), (BFLOAT16, FLOAT16, FLOAT32)):
            x = program.empty((tokens, experts.gate.shape[2]), dtype)
            slots = program.empty((tokens, 1), INT32), program.empty((tokens, 1), FLOAT32)
            if router is not None:
                slots = forward.route_tokens(program, x, router)
                logits = program.empty((tokens, router.weight.shape[0]), FLOAT32)
                add_segments(program, logits, None, logits)  # For a routing function, which takes the logits.
            self._write_each_tactic(program, x, experts, *slots, recipe)
        for launch in program.launches:
            self.target.load(launch.kernel)

    def _write_each_tactic(
        self, program: Program, x: Tensor, experts: ExpertWeights, ids: Tensor, weights: Tensor, recipe: Recipes
    ) -> None:
        block_scaled.arrange_tokens(program, empty_encoded(program, x.shape, recipe.activations))
        for tactic in forward.tactic_names(self.arch, experts, recipe):
            forward.run_experts(program, x, experts, ids, weights, recipe, tactic, x)
        if experts.shared is not None:  # It may take tiles that the others cannot.
            self._write_each_tactic(program, x, experts.shared.experts, ids, weights, recipe.shared or recipe)

    def _run(self, memory: Memory, op: Callable[..., None], *arguments: Any) -> None:
        program = Program(self.target)
        op(program, *arguments)
        program.finish().run(memory)

    def _replay(
        self, memory: Memory, experts: ExpertWeights, options: Any, write: Callable[..., None], inputs: Sequence[Tensor]
    ) -> None:
        """Runs the launches that `write` gives for such inputs, the first two of which are x and out.

        Recipes are slow to hash. Those that have kernels differ in their activations' element, so `options` has that.
        """

        def write_checked(program: Program, x: Tensor, out: Tensor, *others: Tensor) -> None:
            check_rows("x", x)
            check_rows("out", out)
            if x.shape[0]:
                write(program, x, out, *others)

        prepared = self._prepared(experts.prepared, options, write_checked, inputs)
        check_address("x", inputs[0])
        check_address("out", inputs[1])
        prepared.run(memory, inputs)

    def _prepared(
        self, remembered: dict[Any, Prepared], options: Any, write: Callable[..., None], inputs: Sequence[Tensor]
    ) -> Prepared:
        """Written anew only for inputs of another shape, layout or type."""
        key = (self.name, options, *[tensor[1:4] for tensor in inputs])
        if (prepared := remembered.get(key)) is None:
            program = Program(self.target)
            write(program, *map(program.placeholder, inputs))
            if len(remembered) >= _REMEMBERED_CALLS:
                remembered.clear()
            prepared = remembered[key] = program.finish()
        return prepared


def _scales_of(x: Encoded) -> list[Tensor]:
    return [scales for scales in (x.scales, x.global_scale) if scales is not None]
