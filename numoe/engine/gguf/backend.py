"""The backend that launches kernels, with those for GGUF types added."""

from typing import Any

from emulate.accumulators import GGUF_ONLY_ARCHITECTURES
from emulate.activations import Resolved, Untraced
from emulate.formats import Format
from emulate.recipe import Recipe, Recipes, resolve_recipe
from numoe.arrays.host import host_array
from numoe.arrays.tensor import FLOAT32, Encoded, Memory, Tensor
from numoe.engine import forward
from numoe.engine.gguf.forward import Repacked, check_tactic, gemv_weights, run_experts
from numoe.engine.kernel_backend import KernelBackend
from numoe.engine.protocol import ExpertWeights, Router
from numoe.ops.arguments import check_rows, sorted_groups
from numoe.ops.clear_ungrouped import clear_ungrouped
from numoe.ops.fma import by_list
from numoe.ops.fma.layout import repack
from numoe.ops.program import Program
from numoe.tactics.table import FMA_TACTICS

_FLOATS = Format("fp32")


class GgufBackend(KernelBackend):
    def refusal(self, weights: Format, recipe: Recipe, activation: Resolved = "silu") -> str | None:
        if not weights.gguf:
            return super().refusal(weights, recipe, activation)
        if recipe != (default := resolve_recipe(None, weights, self.arch)):
            return f"no kernel has the recipe '{recipe}'; the one for {weights} has '{default}'"
        return activation.refusal if isinstance(activation, Untraced) else None

    def repack(self, memory: Any, weights: Encoded) -> Encoded:
        packed = repack(host_array(weights.data), weights.format.element, weights.shape[2])
        return Repacked(memory.copy_of(packed), None, weights.format)

    def quantize_refusal(self, format: Format) -> str | None:
        if format == _FLOATS:
            return None
        if self.arch in GGUF_ONLY_ARCHITECTURES:
            return f"no kernel quantises on {self.arch}"
        return super().quantize_refusal(format)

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
        if not b.format.gguf:
            return super().grouped_gemm(memory, a, b, offsets, recipe, tactic, bias)
        check_rows("a", a.data)
        check_tactic(tactic)
        out, program = memory.empty((a.shape[0], b.shape[1]), FLOAT32), Program(self.target)
        clear_ungrouped(program, offsets, out)
        groups = sorted_groups(offsets, a.shape[0])
        by_list.product(program, a.data, None, groups, gemv_weights(b, bias), out)
        program.finish().run(memory)
        return out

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
        if not experts.gate.format.gguf:
            return super().fused_experts(memory, x, experts, ids, weights, recipe, tactic, out)

        def write(program: Program, x: Tensor, out: Tensor, ids: Tensor, weights: Tensor) -> None:
            run_experts(program, x, experts, ids, weights, tactic, out)

        self._replay(memory, experts, tactic, write, (_values(x), out, ids, weights))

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
        if not experts.gate.format.gguf:
            return super().layer(memory, x, router, experts, recipe, tactic, out)

        def write(program: Program, x: Tensor, out: Tensor) -> None:
            run_experts(program, x, experts, *forward.route_tokens(program, x, router), tactic, out)

        self._replay(memory, experts, (tactic, router), write, (x, out))

    def _write_each_tactic(
        self, program: Program, x: Tensor, experts: ExpertWeights, ids: Tensor, weights: Tensor, recipe: Recipes
    ) -> None:
        if not experts.gate.format.gguf:
            return super()._write_each_tactic(program, x, experts, ids, weights, recipe)
        for tactic in FMA_TACTICS:
            run_experts(program, x, experts, ids, weights, tactic, x)


def _values(x: Tensor | Encoded) -> Tensor:
    """Tokens that come as a `Quantized` are plain float32 on this path."""
    return x.data if isinstance(x, Encoded) else x
