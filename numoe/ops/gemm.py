"""The grouped GEMM on tensor cores, with each of its epilogues: plain stores, the activation, and the router's."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from emulate.activations import ResolvedActivation
from emulate.formats import Format
from emulate.integers import ceil_div, round_up
from emulate.recipe import first_hidden_format
from emulate.routing import ROUTER_SEGMENT
from numoe.arrays.tensor import FLOAT16, FLOAT32, Encoded, Tensor
from numoe.ops.arguments import packed_bytes, per_row, scales_of, settled_strides, whole_groups
from numoe.ops.compiled import KernelDefinition, compiled
from numoe.ops.program import Program, pointer
from numoe.ops.swiglu_epilogue import HiddenAndKept, can_fuse, swiglu_epilogue
from numoe.ops.token_prologue import Prologue, token_prologue
from numoe.tactics.table import GemmKernels, gemm_kernels
from numoe.tactics.tiles import router_config
from ptx.device import Kernel
from ptx.gemm.arguments import (
    Groups,
    MappedOperands,
    MappedResults,
    MappedSquares,
    MatrixTerms,
    Operands,
    Outputs,
    Results,
    StridedCodes,
    StridedOperands,
    StridedSquares,
    Tokens,
    Weights,
)
from ptx.gemm.config import GemmConfig
from ptx.gemm.decoders.packing import Packing
from ptx.gemm.epilogues import Epilogue, plain_stores
from ptx.gemm.kernels import grouped_gemm
from ptx.gemm.loaders.hooks import LoadTokens
from ptx.gemm.loaders.maps import PERMUTED_ROWS, result_map, token_map, weight_map
from ptx.gemm.mainloops import for_columns
from ptx.gemm.staged_stores import staged_stores
from ptx.targets import Target, target_named
from ptx.tensor_map import TensorMap


class Projection(NamedTuple):
    """Weights [E, N, K], and the biases of their sums. An MN-major GEMM takes them as [E, K, N]."""

    weights: Encoded
    biases: Tensor | None = None
    packing: Packing | None = None  # Of weights that are packed for a decoder.


class TokenRows(NamedTuple):
    """Row r is token `sources[r]`, or token `r // repeats` where there are no sources."""

    x: Encoded
    sources: Tensor | None = None
    repeats: int = 1
    prologue: Prologue | None = None  # If there is one, x is what it reads.


@compiled
def plain_kernel(target: Target, config: GemmConfig) -> KernelDefinition:
    spec = config.spec
    name = (
        "gemm" if spec.weight_major == "K" else "gemm_data_gradient" if spec.ragged == "M" else "gemm_weight_gradient"
    )
    if config.stages_results:
        return gemm_definition(name, config, staged_stores(config), MappedResults)
    return gemm_definition(name, config, plain_stores(config))


@compiled
def _computing_kernel(target: Target, config: GemmConfig, prologue: Prologue) -> KernelDefinition:
    name = "quantize_gemm" if prologue.activation is None else "swiglu_gemm"
    return gemm_definition(name, config, plain_stores(config), prologue=token_prologue(config, prologue))


@compiled
def _swiglu_kernel(
    target: Target, config: GemmConfig, hidden: Format, activation: ResolvedActivation
) -> KernelDefinition:
    return gemm_definition("gemm_swiglu", config, swiglu_epilogue(config, hidden, activation, keeps=False))


@compiled
def _keeping_kernel(
    target: Target, config: GemmConfig, hidden: Format, activation: ResolvedActivation
) -> KernelDefinition:
    epilogue = swiglu_epilogue(config, hidden, activation, keeps=True)
    return gemm_definition("gemm_swiglu_keeping", config, epilogue, HiddenAndKept)


def gemm_definition(
    name: str, config: GemmConfig, epilogue: Epilogue, outputs: type = Results, prologue: LoadTokens | None = None
) -> KernelDefinition:
    name = "router_gemm" if config.spec.split_k else f"{name}_{config.shape.rows}x{config.shape.columns}"
    function = grouped_gemm(config, epilogue, outputs, prologue)
    return KernelDefinition(function, config.warps.threads, name, config.shape.blocks_per_sm, config.spec.cluster)


def swiglu_kernels(kernels: GemmKernels, tactic: str) -> list[Kernel]:
    """The GEMMs that SwiGLU experts take."""
    config = kernels.tactics[tactic].config
    hidden = first_hidden_format(kernels.recipe.activations)
    fused = [_swiglu_kernel(kernels.arch, _in_two_panels(config), hidden, "silu")] if can_fuse(config, hidden) else []
    return [plain_kernel(kernels.arch, config), *fused]


def gemm(
    program: Program, config: GemmConfig, rows: TokenRows, matrices: Sequence[Projection], groups: Groups, out: Tensor
) -> None:
    """Multiplies by one matrix or by two, whose products lie side by side in `out`.

    Where the groups cut K, `out` is [groups, M, N].
    """
    operands = operands_of(config, rows, matrices)
    if rows.prologue is None:
        return launch_plain_gemm(program, config, operands, groups, out)
    results = _plain_results(out, operands.weights.columns)
    launch_gemm(program, _computing_kernel, config, operands, groups, results, rows.prologue)


def launch_plain_gemm(program: Program, config: GemmConfig, operands: Operands, groups: Groups, out: Tensor) -> None:
    weights = operands.weights
    outputs: Outputs = _plain_results(out, weights.columns)
    if config.stages_results:
        parts = out.shape[0] if len(out.shape) == 3 else 1 + weights.gated
        outputs = MappedResults(
            outputs, result_map(outputs, parts, out.shape[-2], weights.columns * out.dtype.itemsize)
        )
    launch_gemm(program, plain_kernel, config, operands, groups, outputs)


def _plain_results(out: Tensor, columns: int) -> Results:
    strides = settled_strides(out)
    part_stride = strides[0] if len(out.shape) == 3 else columns * out.dtype.itemsize
    return Results(pointer(out), strides[-2], part_stride, scales_of(None))


def gemm_swiglu(
    program: Program,
    config: GemmConfig,
    rows: TokenRows,
    matrices: Sequence[Projection],
    groups: Groups,
    activation: ResolvedActivation,
    hidden: Encoded,
    kept: Tensor | None = None,
) -> None:
    """Multiplies by gate and up, applies the activation and quantises, where `can_fuse` says so.

    A wide tile can also leave the two products side by side in `kept`.
    """
    config = _in_two_panels(config)
    results = Results(pointer(hidden.data), hidden.data.strides[0], 0, scales_of(hidden.scales))
    outputs = HiddenAndKept(results, _plain_results(kept, hidden.shape[1])) if kept else results
    kernel = _keeping_kernel if kept else _swiglu_kernel
    launch_gemm(
        program, kernel, config, operands_of(config, rows, matrices), groups, outputs, hidden.format, activation
    )


def _in_two_panels(config: GemmConfig) -> GemmConfig:
    """So that a tile has both gate and up. Wide tiles always do."""
    return replace(config, panels=2) if config.decodes_in_registers else config


def logit_segments(program: Program, x: Tensor, weight: Tensor, settled: int) -> Tensor:
    """[segments, T, E]. Cutting K lets a few tokens use many multiprocessors."""
    tokens, depth = x.shape
    arch = program.device.arch
    kernels = gemm_kernels(arch, "fp16" if x.dtype == FLOAT16 else "bf16")
    spec = replace(kernels.spec, split_k=ROUTER_SEGMENT, result="float32")
    segments = program.empty((ceil_div(depth, ROUTER_SEGMENT), tokens, weight.shape[0]), FLOAT32)
    one_expert = weight._replace(shape=(1, *weight.shape), strides=(0, *weight.strides))
    rows = TokenRows(Encoded(x, None, kernels.weights))
    matrices = [Projection(Encoded(one_expert, None, kernels.weights))]
    config = router_config(target_named(arch), spec, tokens)
    gemm(program, config, rows, matrices, whole_groups(segments.shape[0], tokens)._replace(settled=settled), segments)
    return segments


def fits_wide_tiles(*matrices: Tensor) -> bool:
    """A wide tile's tensor map has no axis left for experts, so they must lie a whole number of 32 rows apart."""
    pitches = {divmod(strides[0], PERMUTED_ROWS * strides[1]) for strides in map(settled_strides, matrices)}
    return len(pitches) == 1 and pitches.pop()[1] == 0


def launch_gemm(
    program: Program,
    kernel_for: Callable[..., Kernel],
    config: GemmConfig,
    operands: Operands,
    groups: Groups,
    outputs: Outputs,
    *options: Hashable,
) -> None:
    """`kernel_for` takes the architecture, the configuration and the options."""
    most_row_tiles = groups.total * ceil_div(groups.rows, config.shape.rows)
    columns, gated = operands.weights.columns, bool(operands.weights.gated)
    config, column_tiles = for_columns(config, columns, gated), config.column_tiles(columns, gated)
    resident = round_up(program.device.multiprocessors * config.shape.blocks_per_sm, config.spec.cluster)
    blocks = min(resident, most_row_tiles * column_tiles)
    kernel = kernel_for(config.target.name, config, *options)
    program.launch(kernel, blocks, operands, groups, outputs, shared_bytes=config.shared.total_bytes)


def operands_of(config: GemmConfig, rows: TokenRows, matrices: Sequence[Projection]) -> Operands:
    is_mapped = config.loader == "tma" and not config.spec.decoded
    operands = _mapped_operands(config, rows, matrices) if is_mapped else _strided_operands(config, rows, matrices)
    if config.spec.weight_major == "K":
        return operands
    _, depth, columns = matrices[0].weights.shape
    operands = operands._replace(weights=operands.weights._replace(columns=columns, gated=False))
    second_from = operands.tokens.k_bytes // len(matrices)
    if isinstance(operands, MappedOperands):
        return MappedSquares(*operands, second_from)
    return StridedSquares(*operands, second_from, depth)


def _mapped_operands(config: GemmConfig, rows: TokenRows, matrices: Sequence[Projection]) -> MappedOperands:
    first, expert_pitch = _map_of(config, matrices[0].weights.data)
    second, _ = _map_of(config, matrices[-1].weights.data)
    tokens = _tokens(rows)
    count = rows.x.shape[0]
    in_order = rows.sources is None and rows.repeats == 1
    mapped = config.maps_tokens and in_order and count >= config.shape.rows and tokens.stride >= tokens.k_bytes
    boxes = first  # Any map fills the place of one that the kernel will not read.
    if mapped:
        boxes = token_map(config, tokens.address, count, tokens.k_bytes, tokens.stride)
    return MappedOperands(first, second, _weights(matrices, expert_pitch), tokens, mapped, boxes)


def _map_of(config: GemmConfig, codes: Tensor) -> tuple[TensorMap, int]:
    experts, columns, depth = codes.shape
    shape = experts, columns, depth * codes.dtype.itemsize
    tensor_map, pitch = weight_map(config, codes.address, shape, settled_strides(codes))
    return replace(tensor_map, base=pointer(codes).base), pitch


def _strided_operands(config: GemmConfig, rows: TokenRows, matrices: Sequence[Projection]) -> StridedOperands:
    def codes_of(matrix: Projection) -> StridedCodes:
        data = packed_bytes(matrix.weights.data) if config.spec.decoded else matrix.weights.data
        return StridedCodes(pointer(data), *data.strides[:2])

    return StridedOperands(codes_of(matrices[0]), codes_of(matrices[-1]), _weights(matrices, 0), _tokens(rows))


def _weights(matrices: Sequence[Projection], expert_pitch: int) -> Weights:
    def terms_of(matrix: Projection) -> MatrixTerms:
        weights = matrix.weights
        return MatrixTerms(scales_of(weights.scales), per_row(weights.global_scale), per_row(matrix.biases))

    first = matrices[0].weights
    return Weights(first.shape[1], len(matrices) == 2, expert_pitch, terms_of(matrices[0]), terms_of(matrices[-1]))


def _tokens(rows: TokenRows) -> Tokens:
    x = rows.x
    columns = x.data.shape[1]
    global_scales = per_row(x.global_scale)
    return Tokens(
        address=pointer(x.data),
        stride=settled_strides(x.data)[0],
        k_bytes=rows.prologue.k_bytes(columns) if rows.prologue else columns * x.data.dtype.itemsize,
        scales=scales_of(x.scales),
        global_scales=global_scales.address,
        global_stride=global_scales.expert_stride,
        sources=pointer(rows.sources),
        repeats=rows.repeats,
    )
