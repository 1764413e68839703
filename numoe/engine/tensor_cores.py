"""Experts on tensor cores: a grouped GEMM for gate and up, with the activation if it can, and one for down."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from emulate.formats import Format
from emulate.integers import ceil_div, round_up
from emulate.recipe import Recipe, Recipes, first_hidden_format
from numoe.arrays.tensor import FLOAT32, Encoded, Tensor, half, narrow
from numoe.engine.family import HALF_FORMATS, Inputs, KernelFamily, SlotRows, projections_of
from numoe.engine.layouts import AS_STORED, WeightLayout
from numoe.engine.layouts.scale_atoms import ScaleAtoms, pack_tokens
from numoe.engine.layouts.strips import Strips
from numoe.engine.protocol import ExpertWeights
from numoe.ops.activate import activate, quantize_hidden
from numoe.ops.arguments import check_rows
from numoe.ops.buffers import empty_tokens
from numoe.ops.compiled import kernel_source
from numoe.ops.decode import in_decoded_chunks
from numoe.ops.gather import gather
from numoe.ops.gemm import Projection, TokenRows, fits_wide_tiles, gemm, gemm_swiglu
from numoe.ops.program import Program
from numoe.ops.scatter import scatter
from numoe.ops.slots import SharedOutput
from numoe.ops.swiglu_epilogue import can_fuse
from numoe.ops.token_prologue import Prologue
from numoe.tactics.choice import choose, usable_tactics
from numoe.tactics.model import Problem
from numoe.tactics.table import gemm_kernels
from numoe.tactics.tiles import Tactic
from numoe.tactics.tuning import ever_tuned
from ptx.device import Device
from ptx.gemm.arguments import ALL_INPUTS, NOTHING, TABLES, Groups
from ptx.gemm.config import GemmConfig
from ptx.gemm.mainloops import for_columns

_WIDTH_TO_GATHER_FIRST = 8192  # So many column tiles read each row that TMA saves more than a copy costs.
_MOST_OUTPUT_BYTES = 640 << 20  # Of GEMM 2 at once. Skipped slots count, as the host cannot know them.
_BAND_STEP = 512  # The columns of a pair of the widest tiles.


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
    def tactic_names(device: Device, experts: ExpertWeights, recipes: Recipes) -> list[str]:
        usable = [usable_tactics(problem) for problem in _problems(device.arch, experts, recipes, 1, 1)]
        likely = [name for name, tactic in usable[0].items() if tactic.by_default or name in ever_tuned()]
        return [name for name in likely if all(name in tactics for tactics in usable)]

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
        chosen = choose(program.device, problem, tactic, kernel_source())
        matrices = [matrix._replace(packing=kernels.spec.packing)]
        for config, some, their_groups in _launches(program, chosen, matrices, SlotRows(groups)):
            gemm(program, config, TokenRows(x), some, their_groups, out)

    def choose_tactics(self, tokens: int, top_k: int, forced: str | None) -> bool:
        device = self.program.device
        problems = _problems(device.arch, self.experts, self.recipes, tokens, top_k)
        for name, problem in zip(("gate", "up", "down"), problems, strict=True):
            if not problem.kernels.spec.decoded:
                check_rows(name, getattr(self.experts, name).data)
        tactics = [choose(device, problem, forced, kernel_source()) for problem in problems]
        self._gate_tactic, self._up_tactic, self._down_tactic = tactics
        return tactics[0].sorts or any(tactic.decodes_first for tactic in tactics)

    def takes_unquantized(self, x: Tensor) -> bool:
        tactics = self._gate_tactic, self._up_tactic
        is_half = any(x.dtype == format.dtype for format in HALF_FORMATS)
        return is_half and not self.sorts and all(tactic.computes_tokens for tactic in tactics)

    def hidden(self, inputs: Inputs, rows: SlotRows) -> Encoded:
        experts, tactic = self.experts, self._gate_tactic
        config, (_, width, _) = tactic.config, experts.gate.shape
        x = _token_rows(inputs, self.recipes.gate.activations, rows)
        hidden = _empty_hidden(self.program, rows.groups.rows, width, self.recipes.down.activations)
        fits = (
            tactic.decodes_first
            or config.spec.decoded
            or not config.permuted
            or fits_wide_tiles(experts.gate.data, experts.up.data)
        )
        together = fits and experts.has_gate and experts.gate.format == experts.up.format and tactic == self._up_tactic
        kept = self.kept if together and self.kept and self.kept.dtype == config.spec.result else None
        fuses = can_fuse(config, first_hidden_format(hidden.format))
        if not experts.has_gate:
            gate = up = self._products(tactic, x, [self.up], rows)
        elif not together:
            gate = self._products(tactic, x, [self.gate], rows)
            up = self._products(
                self._up_tactic, _token_rows(inputs, self.recipes.up.activations, rows), [self.up], rows
            )
        elif fuses and (self.kept is None or (kept and not config.shape.swap_ab)):
            self._activate_in_gemm(x, rows, hidden, kept)
            return hidden
        else:
            both = self._products(tactic, x, [self.gate, self.up], rows, kept)
            if self._down_tactic.computes_tokens and rows.groups.ids.address:
                return Encoded(both, None, Format("bf16"))
            gate, up = half(both, 0), half(both, 1)
        if kept is None:
            self.keep(gate, up)
        activate(self.program, gate, up, experts.activation, rows.groups, hidden)
        return hidden

    def outputs(self, hidden: Encoded, rows: SlotRows) -> Tensor:
        return self._products(self._down_tactic, self._hidden_rows(hidden), [self.down], _settled(rows))

    def weighted_sum(
        self, hidden: Encoded, rows: SlotRows, weights: Tensor | None, shared: SharedOutput, out: Tensor
    ) -> None:
        """A large batch takes its columns in bands, which share one scratch. No weight is read twice for that."""
        tactic, slots, columns = self._down_tactic, rows.groups.rows, out.shape[1]
        dtype = np.dtype(tactic.config.spec.result)
        bands = ceil_div(slots * columns * dtype.itemsize, _MOST_OUTPUT_BYTES)
        if bands <= 1 or tactic.decodes_first:
            return super().weighted_sum(hidden, rows, weights, shared, out)
        # Every band takes the kernel of the whole, which `warmup` has loaded.
        tactic = tactic._replace(config=for_columns(tactic.config, columns, gated=False))
        width = min(round_up(ceil_div(columns, bands), _BAND_STEP), columns)
        scratch = self.program.empty((slots, width), dtype)
        for start in range(0, columns, width):
            length = min(width, columns - start)
            band = partial(narrow, axis=1, start=start, length=length)
            matrix, biases, packing = self.down
            down = Projection(
                self.experts.layouts[2].some_rows(matrix, start, length), biases and band(biases), packing
            )
            room = narrow(scratch, 1, 0, length)
            outputs = self._products(tactic, self._hidden_rows(hidden), [down], _settled(rows), room)
            of_shared = shared._replace(rows=shared.rows and band(shared.rows))
            scatter(self.program, outputs, rows.slots, weights, band(out), of_shared, by_slot=rows.sources is None)

    def _activate_in_gemm(self, x: TokenRows, rows: SlotRows, hidden: Encoded, kept: Tensor | None) -> None:
        program, config, format = self.program, self._gate_tactic.config, first_hidden_format(hidden.format)
        first = hidden if format == hidden.format else empty_tokens(program, hidden.shape, format)
        x = gathered_if_wide(program, x, hidden.shape[1]) if config.maps_tokens else x
        for each, matrices, groups in _launches(program, self._gate_tactic, [self.gate, self.up], rows):
            gemm_swiglu(program, each, x, matrices, groups, self.experts.activation, first, kept)
        if first is not hidden:
            quantize_hidden(program, first.data, rows.groups, hidden)

    def _hidden_rows(self, hidden: Encoded) -> TokenRows:
        """In another format than GEMM 2 takes, it is still gate and up, side by side."""
        if hidden.format == self.recipes.down.activations:
            return TokenRows(hidden)
        return TokenRows(hidden, prologue=Prologue(hidden.data.dtype.name, self.experts.activation))

    def _products(
        self, tactic: Tactic, x: TokenRows, matrices: list[Projection], rows: SlotRows, out: Tensor | None = None
    ) -> Tensor:
        """The 16-bit products with one or two matrices, side by side."""
        shape = rows.groups.rows, len(matrices) * matrices[0].weights.shape[1]
        out = out or self.program.empty(shape, np.dtype(tactic.config.spec.result))
        for config, some, groups in _launches(self.program, tactic, matrices, rows):
            gemm(self.program, config, x, some, groups, out)
        return out


def gathered_if_wide(program: Program, rows: TokenRows, width: int) -> TokenRows:
    """A GEMM gathers its tokens itself, unless the experts are very wide."""
    if rows.sources is None or width < _WIDTH_TO_GATHER_FIRST:
        return rows
    gathered = empty_tokens(program, (rows.sources.shape[0], rows.x.shape[1]), rows.x.format)
    gather(program, rows.x, rows.sources, gathered)
    return TokenRows(gathered)


def _problems(arch: str, experts: ExpertWeights, recipes: Recipes, tokens: int, top_k: int) -> list[Problem]:
    """For gate, up and down. They differ only where their formats do."""
    count, width, hidden = experts.gate.shape
    wide = fits_wide_tiles(experts.gate.data, experts.up.data) and fits_wide_tiles(experts.down.data)
    problems = []
    for matrix, recipe in zip(projections_of(experts), recipes[:3], strict=True):
        kernels = gemm_kernels(arch, matrix.weights.format, recipe)
        problem = Problem.of_experts(kernels, count, hidden, width, tokens * top_k, wide, top_k)
        problems.append(problem._replace(needs_scratch=kernels.spec.decoded and matrix.packing is None))
    return problems


def _launches(
    program: Program, tactic: Tactic, matrices: list[Projection], rows: SlotRows
) -> Iterator[tuple[GemmConfig, Sequence[Projection], Groups]]:
    """What each of a GEMM's launches takes."""
    groups, short = rows.counted_groups(), tactic.for_short_groups
    if tactic.decodes_first:
        for chunk in in_decoded_chunks(program, matrices, groups, with_global_scales=False):
            yield tactic.config, *chunk
    elif short is None or not groups.offsets:
        yield tactic.config, matrices, groups
    else:  # The first waits for all its inputs before it lets the second start.
        yield tactic.config, matrices, groups._replace(least_rows=short.shape.rows + 1, settled=NOTHING)
        yield short, matrices, rows.counted_groups()._replace(most_rows=short.shape.rows, settled=ALL_INPUTS)


def _settled(rows: SlotRows) -> SlotRows:
    """GEMM 1 lets later kernels start only once the routing is complete, so they need not wait to read it."""
    return rows._replace(groups=rows.groups._replace(settled=TABLES))


def _token_rows(inputs: Inputs, format: Format, rows: SlotRows) -> TokenRows:
    if format not in inputs:
        (x,) = inputs.values()
        return TokenRows(x, repeats=rows.slots.width, prologue=Prologue(x.data.dtype.name))
    x = inputs[format]
    return TokenRows(x, repeats=rows.slots.width) if rows.sources is None else TokenRows(x, rows.sources)


def _empty_hidden(program: Program, rows: int, width: int, format: Format) -> Encoded:
    """Its float scales lie block by block, so that those of one stage of GEMM 2 are neighbours."""
    hidden = empty_tokens(program, (rows, width), format)
    if (scales := hidden.scales) is None or scales.dtype != FLOAT32:
        return hidden
    return hidden._replace(scales=scales._replace(strides=(scales.dtype.itemsize, rows * scales.dtype.itemsize)))
