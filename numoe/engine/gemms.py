"""The launches of the GEMMs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from emulate.formats import Format, resolve_format, stored_forms
from emulate.recipe import Recipe, resolve_recipe
from emulate.routing import ROUTER_SEGMENT
from numoe.arrays.tensor import FLOAT16, FLOAT32, Encoded, Tensor
from numoe.ops import catalog
from numoe.ops.arguments import per_row, scales_of, settled_strides, whole_groups
from numoe.ops.program import Program, pointer
from numoe.tactics.tactic import Tactic, blackwell_tactics, router_tiling
from ptx.blackwell.product import MXFP4_BY_MXFP4
from ptx.device import Kernel
from ptx.gemm.arguments import Groups, Matrix, Results, Tokens, Weights
from ptx.gemm.tiling import Tiling
from ptx.tensor_map import TensorMap

FORMATS = ("fp8_block", "bf16", "fp16", "mxfp8", "mxfp4", "nvfp4")
PRESET_OF = {form: name for name in FORMATS for form in stored_forms(resolve_format(name))}
_MXFP4 = resolve_format("mxfp4")


class Operand(NamedTuple):
    """Weights [E, N, K], and the biases of their sums."""

    weights: Encoded
    biases: Tensor | None = None

    def beside_codes(self) -> Matrix:
        return Matrix(scales_of(self.weights.scales), per_row(self.weights.global_scale), per_row(self.biases))


class TokenRows(NamedTuple):
    """Row r is token `sources[r]`, or token `r // repeats` where there are no sources."""

    x: Encoded
    sources: Tensor | None = None
    repeats: int = 1

    def for_tiling(self, tiling: Tiling, unused: TensorMap) -> Tokens:
        """`unused` is any map, to fill the place of one that the kernel will not read."""
        x, start, stride = self.x, pointer(self.x.data), settled_strides(self.x.data)[0]
        count, row_bytes = x.data.shape[0], x.data.shape[1] * x.data.dtype.itemsize
        scales = scales_of(x.scales), *per_row(x.global_scale)[:2]
        in_order = self.sources is None and self.repeats == 1
        mapped = tiling.maps_tokens and in_order and count >= tiling.rows and stride >= row_bytes
        rows = tiling.token_map(start.address, start.base, count, row_bytes, stride) if mapped else unused
        return Tokens(start, stride, row_bytes, *scales, pointer(self.sources), self.repeats, mapped, rows)


def tiling_for(tactic: Tactic, tokens: Format) -> Tiling:
    """A tactic's own tiling is for the default activations."""
    if tokens == _MXFP4:
        return blackwell_tactics(tactic.tiling.arch, MXFP4_BY_MXFP4)[tactic.name].tiling
    return tactic.tiling


def recipes_for(arch: str, weights: Format) -> list[Recipe]:
    """Those that have kernels, the default first."""
    options = [None, Recipe(activations=_MXFP4)] if weights == _MXFP4 and arch != "sm_90" else [None]
    return [resolve_recipe(option, weights, arch) for option in options]


def results_of(data: Tensor, scales: Tensor | None = None, part_stride: int = 0) -> Results:
    return Results(pointer(data), data.strides[-2], part_stride, scales_of(scales))


def fits_wide_tiles(*matrices: Tensor) -> bool:
    """A wide tile's tensor map has no axis left for experts, so they must lie a whole number of 32 rows apart."""
    pitches = {divmod(strides[0], 32 * strides[1]) for strides in map(settled_strides, matrices)}
    return len(pitches) == 1 and pitches.pop()[1] == 0


def multiply(
    program: Program,
    kernel: Kernel,
    tiling: Tiling,
    rows: TokenRows,
    matrices: Sequence[Operand],
    groups: Groups,
    results: Results,
) -> None:
    """Multiplies by one matrix [E, N, K] or, gated, by two."""
    first, second = matrices[0], matrices[-1]
    (first_map, pitch), (second_map, _) = (
        tiling.weight_map(data.address, data.dtype, data.shape, settled_strides(data))
        for data in (first.weights.data, second.weights.data)
    )
    columns, gated = first.weights.shape[1], len(matrices) == 2
    row_bits, depth_bits = (side.bit_length() - 1 for side in first.weights.format.block or (1, 1))
    weights = Weights(columns, gated, pitch, row_bits, depth_bits, first.beside_codes(), second.beside_codes())
    tokens = rows.for_tiling(tiling, first_map)
    most_row_tiles = groups.total * math.ceil(groups.rows / tiling.rows)
    blocks = min(program.device.multiprocessors * tiling.resident, most_row_tiles * tiling.column_tiles(columns, gated))
    program.launch(
        kernel, blocks, first_map, second_map, weights, tokens, groups, results, shared_bytes=tiling.shared_bytes
    )


def router_kernel(tiling: Tiling, weight: Tensor) -> Kernel:
    return catalog.router_gemm(tiling, weight.dtype.name, ROUTER_SEGMENT * weight.dtype.itemsize)


def logit_segments(program: Program, x: Tensor, weight: Tensor) -> Tensor:
    """[segments, T, E]. Cutting K lets a few tokens use many multiprocessors."""
    (tokens, columns), experts = x.shape, weight.shape[0]
    segments = program.empty((math.ceil(columns / ROUTER_SEGMENT), tokens, experts), FLOAT32)
    format = resolve_format("fp16" if x.dtype == FLOAT16 else "bf16")
    tiling = router_tiling(program.device.arch, str(format), tokens)
    matrix = weight._replace(shape=(1, *weight.shape), strides=(0, *weight.strides))
    groups, results = whole_groups(segments.shape[0], tokens), results_of(segments, None, segments.strides[0])
    operands = TokenRows(Encoded(x, None, format)), [Operand(Encoded(matrix, None, format))]
    multiply(program, router_kernel(tiling, weight), tiling, *operands, groups, results)
    return segments
