"""Experts on tensor cores: a grouped GEMM for gate and up, with the activation if it can, and one for down."""

import numpy as np

from emulate.formats import Format
from emulate.recipe import Recipe, Recipes
from numoe.arrays.tensor import FLOAT32, Encoded, Tensor, narrow
from numoe.engine.family import Inputs, KernelFamily, SlotRows
from numoe.engine.layouts import AS_STORED, WeightLayout
from numoe.engine.layouts.scale_atoms import ScaleAtoms, pack_tokens
from numoe.engine.layouts.strips import Strips
from numoe.engine.protocol import ExpertWeights
from numoe.ops.activate import activate
from numoe.ops.arguments import check_rows
from numoe.ops.buffers import empty_tokens
from numoe.ops.compiled import kernel_source
from numoe.ops.gather import gather
from numoe.ops.gemm import Projection, TokenRows, fits_wide_tiles, gemm, gemm_swiglu
from numoe.ops.program import Program
from numoe.ops.swiglu_epilogue import can_fuse
from numoe.tactics.choice import choose, usable_tactics
from numoe.tactics.model import Problem
from numoe.tactics.table import gemm_kernels
from ptx.device import Device
from ptx.gemm.arguments import Groups
from ptx.gemm.config import GemmConfig

_WIDTH_TO_GATHER_FIRST = 8192  # So many column tiles read each row that TMA saves more than a copy costs.


class TensorCoreKernels(KernelFamily):
    takes_counters = True

    @staticmethod
    def layout(device: Device, weights: Format, recipe: Recipe) -> WeightLayout:
        config = gemm_kernels(device.arch, weights, recipe).tactics["wide"].config
        if config.spec.packing is not None:
            return Strips(config.spec.packing)
        if config.spec.block_scaled:
            return ScaleAtoms(device, config.atom_rows, config.spec.padded)
        return AS_STORED

    @staticmethod
    def tactic_names(arch: str, experts: ExpertWeights, recipes: Recipes) -> list[str]:
        usable = [usable_tactics(problem) for problem in _problems(arch, experts, recipes, 1, 1)]
        return [name for name in usable[0] if all(name in tactics for tactics in usable)]

    @staticmethod
    def take_tokens(program: Program, x: Tensor | Encoded, format: Format) -> Encoded:
        if isinstance(x, Encoded):
            return pack_tokens(program, x)
        if x.dtype == format.dtype:
            return Encoded(x, None, format)
        quantized = empty_tokens(program, x.shape, format)
        gather(program, x, None, quantized)
        return quantized

    @staticmethod
    def grouped_gemm(
        program: Program,
        x: Encoded,
        matrix: Projection,
        groups: Groups,
        recipe: Recipe,
        tactic: str | None,
        out: Tensor,
    ) -> None:
        weights = matrix.weights
        count, columns, depth = weights.shape
        kernels = gemm_kernels(program.device.arch, weights.format, recipe)
        if not kernels.spec.decoded:
            check_rows("b", weights.data)
        problem = Problem(kernels, count, ((columns, depth, False),), groups.rows, fits_wide_tiles(weights.data))
        config = choose(program.device, problem, tactic, kernel_source()).config
        gemm(program, config, TokenRows(x), [matrix], groups, out)

    def choose_tactics(self, tokens: int, top_k: int, forced: str | None) -> bool:
        device = self.program.device
        problems = _problems(device.arch, self.experts, self.recipes, tokens, top_k)
        for name, problem in zip(("gate", "up", "down"), problems, strict=True):
            if not problem.kernels.spec.decoded:
                check_rows(name, getattr(self.experts, name).data)
        tactics = [choose(device, problem, forced, kernel_source()) for problem in problems]
        self._gate_config, self._up_config, self._down_config = (tactic.config for tactic in tactics)
        return tactics[0].sorts

    def hidden(self, inputs: Inputs, rows: SlotRows) -> Encoded:
        experts = self.experts
        config = self._gate_config
        x = _token_rows(inputs[self.recipes.gate.activations], rows)
        hidden = _empty_hidden(self.program, rows.groups.rows, experts.gate.shape[1], self.recipes.down.activations)
        alike = not config.permuted or fits_wide_tiles(experts.gate.data, experts.up.data)
        if experts.gate.format != experts.up.format or not alike:
            (gate,) = self._products(config, x, [self.gate], rows)
            up_x = _token_rows(inputs[self.recipes.up.activations], rows)
            (up,) = self._products(self._up_config, up_x, [self.up], rows)
        elif not can_fuse(config, hidden.format):
            gate, up = self._products(config, x, [self.gate, self.up], rows)
        else:
            x = self._gathered_if_wide(x)
            gemm_swiglu(self.program, config, x, [self.gate, self.up], _with_counter(rows), experts.activation, hidden)
            return hidden
        activate(self.program, gate, up, experts.activation, rows.groups, hidden)
        return hidden

    def outputs(self, hidden: Encoded, rows: SlotRows) -> Tensor:
        # GEMM 1 lets later kernels start only once the routing is complete, so they need not wait to read it.
        settled = rows._replace(groups=rows.groups._replace(settled=1))
        return self._products(self._down_config, TokenRows(hidden), [self.down], settled)[0]

    def _products(self, config: GemmConfig, x: TokenRows, matrices: list[Projection], rows: SlotRows) -> list[Tensor]:
        """The 16-bit product with each of one or two matrices, in one launch."""
        columns = matrices[0].weights.shape[1]
        out = self.program.empty((rows.groups.rows, len(matrices) * columns), np.dtype(config.spec.result))
        gemm(self.program, config, x, matrices, _with_counter(rows), out)
        return [narrow(out, 1, index * columns, columns) for index in range(len(matrices))]

    def _gathered_if_wide(self, rows: TokenRows) -> TokenRows:
        """GEMM 1 gathers its tokens itself, unless the experts are very wide."""
        is_wide = self.experts.gate.shape[1] >= _WIDTH_TO_GATHER_FIRST
        if rows.sources is None or not self._gate_config.maps_tokens or not is_wide:
            return rows
        gathered = empty_tokens(self.program, (rows.sources.shape[0], rows.x.shape[1]), rows.x.format)
        gather(self.program, rows.x, rows.sources, gathered)
        return TokenRows(gathered)


def _problems(arch: str, experts: ExpertWeights, recipes: Recipes, tokens: int, top_k: int) -> list[Problem]:
    """For gate, up and down. They differ only where their formats do."""
    count, width, hidden = experts.gate.shape
    wide = fits_wide_tiles(experts.gate.data, experts.up.data) and fits_wide_tiles(experts.down.data)
    return [
        Problem.of_experts(gemm_kernels(arch, matrix.format, recipe), count, hidden, width, tokens * top_k, wide, top_k)
        for matrix, recipe in ((experts.gate, recipes.gate), (experts.up, recipes.up), (experts.down, recipes.down))
    ]


def _token_rows(x: Encoded, rows: SlotRows) -> TokenRows:
    return TokenRows(x, repeats=rows.slots.width) if rows.sources is None else TokenRows(x, rows.sources)


def _with_counter(rows: SlotRows) -> Groups:
    return rows.groups._replace(counter=next(rows.counters, 0))


def _empty_hidden(program: Program, rows: int, width: int, format: Format) -> Encoded:
    """Its float scales lie block by block, so that those of one stage of GEMM 2 are neighbours."""
    hidden = empty_tokens(program, (rows, width), format)
    if (scales := hidden.scales) is None or scales.dtype != FLOAT32:
        return hidden
    return hidden._replace(scales=scales._replace(strides=(scales.dtype.itemsize, rows * scales.dtype.itemsize)))
