"""The launches of each stage but the GEMMs. Results go to tensors that the caller made."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from emulate.activations import Resolved
from emulate.formats import quantizers
from emulate.routing import Routing
from numoe.arrays.tensor import INT32, Encoded, Tensor
from numoe.ops import catalog, quantize, repack, router_fma, routing, scatter, sort
from numoe.ops.arguments import indices_of, per_row, rows_of, scales_of, settled_strides, table_of
from numoe.ops.block_scales import has_byte_scales
from numoe.ops.operands import BLOCK, Choice, LastSlot, Logits
from numoe.ops.program import Program, pointer
from ptx.gemm.arguments import Groups, Indices
from ptx.instructions.threads import WARP

_ONE_BLOCK_SORTS = 2 * sort.THREADS  # Slots. Beyond this a second launch costs less than further rounds.
FEW_TOKENS, MANY_TOKENS = (8, 1), (2, 4)  # Slots at once, and runs.


def logits_by_fma(program: Program, x: Tensor, weight: Tensor, logits: Tensor) -> None:
    (tokens, columns), experts = x.shape, weight.shape[0]
    blocks = math.ceil(math.ceil(tokens / router_fma.SIDE) * math.ceil(experts / router_fma.SIDE) / router_fma.WARPS)
    program.launch(
        catalog.router_by_fma(program.device.arch),
        blocks,
        rows_of(x),
        rows_of(weight),
        pointer(logits),
        tokens,
        experts,
        columns,
    )


def _logits_of(logits: Tensor, bias: Tensor | None) -> Logits:
    """Logits are [T, E], or [segments, T, E] and still to be added up."""
    segments, stride = (1, 0) if len(logits.shape) == 2 else (logits.shape[0], logits.strides[0])
    return Logits(table_of(logits), segments, stride, table_of(bias))


def add_segments(program: Program, segments: Tensor, bias: Tensor | None, logits: Tensor) -> None:
    blocks = math.ceil(logits.shape[0] / routing.WARPS)
    program.launch(
        catalog.add_segments(program.device.arch), blocks, _logits_of(segments, bias), pointer(logits), *logits.shape
    )


def route(
    program: Program,
    logits: Tensor,
    rule: Routing,
    selection_bias: Tensor | None,
    ids: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
) -> None:
    tokens, experts = logits.shape[-2:]
    options = rule.top_k, rule.scoring == "sigmoid", rule.renormalize, rule.groups, rule.top_groups
    choice = Choice(experts, *options, float(np.float32(rule.scale)), pointer(ids), pointer(weights))
    arguments = _logits_of(logits, bias), table_of(selection_bias), choice, tokens
    program.launch(
        catalog.route(program.device.arch),
        math.ceil(tokens / routing.WARPS),
        *arguments,
        shared_bytes=routing.shared_bytes(experts),
    )


def sort_slots(
    program: Program, ids: Tensor, offsets: Tensor, sources: Tensor, positions: Tensor, counters: Tensor | None = None
) -> None:
    slots, experts = math.prod(ids.shape), offsets.shape[0] - 1
    most_blocks = 1 if slots <= _ONE_BLOCK_SORTS else program.device.multiprocessors
    takers = sort.taking_warps(experts)
    rounds = max(math.ceil(slots / (most_blocks * takers * WARP)), 1)
    blocks = max(math.ceil(slots / (rounds * takers * WARP)), 1)
    out = sort.Sorted(*map(pointer, (offsets, sources, positions, program.empty((blocks, experts), INT32), counters)))
    for targets in [out._replace(offsets=0), out] if blocks > 1 else [out]:
        arguments = indices_of(ids, experts), slots, takers, rounds, targets
        program.launch(
            catalog.sort_slots(program.device.arch), blocks, *arguments, shared_bytes=sort.shared_bytes(experts)
        )


def gather(program: Program, x: Tensor, sources: Tensor | None, target: Encoded) -> None:
    """Quantises. x is [rows, columns], or [E, rows, columns] if a matrix has one global scale."""
    *_, rows, columns = target.shape
    if target.global_scale is None:
        arguments = rows_of(x), pointer(sources), rows_of(target), rows, columns
        kernel = catalog.gather(program.device.arch, target.format)
        return program.launch(kernel, quantize.count_pieces(rows, columns), *arguments)
    kernel = catalog.gather(program.device.arch, replace(target.format, global_scale="row"))
    blocks, rows_of_a_block = math.prod(target.global_scale.shape), 1 if target.format.global_scale == "row" else rows
    places = rows_of(x), settled_strides(x)[0], pointer(sources), rows_of(target), pointer(target.global_scale)
    program.launch(kernel, blocks, *places, rows_of_a_block, columns, shared_bytes=quantize.SHARED_BYTES)


def gather_encoded(program: Program, x: Encoded, sources: Tensor, target: Encoded) -> None:
    rows, row_bytes = target.shape[0], target.data.shape[1] * target.data.dtype.itemsize
    arguments = rows_of(x), pointer(sources), rows_of(target), rows, row_bytes
    program.launch(catalog.gather_codes(program.device.arch), quantize.count_pieces(rows, row_bytes // 2), *arguments)
    if target.scales is not None and has_byte_scales(target.format):
        zeros: Any = quantizers.quantize(np.zeros((1, 2), np.float32), target.format)
        zero_global = 0 if zeros.global_scale is None else zeros.global_scale.view(np.int32).item()
        source, into = (repack.ByteScales(scales_of(each.scales), per_row(each.global_scale)) for each in (x, target))
        sizes = *target.scales.shape, zeros.scales.view(np.uint8).item(), zero_global
        kernel = catalog.gather_scales(program.device.arch)
        program.launch(kernel, math.ceil(rows / repack.WARPS), source, pointer(sources), into, *sizes)


def quantize_weights(program: Program, x: Tensor, target: Encoded) -> None:
    *matrices, rows, columns = x.shape
    blocks = math.prod(matrices) * math.ceil(rows / BLOCK) * math.ceil(columns / BLOCK)
    arguments = rows_of(x), settled_strides(x)[0], rows_of(target), rows, columns
    program.launch(
        catalog.quantize_weights(program.device.arch), blocks, *arguments, shared_bytes=quantize.SHARED_BYTES
    )


def activate(
    program: Program,
    gate: Tensor,
    up: Tensor,
    activation: Resolved,
    groups: Groups,
    target: Encoded,
    blocks_per_sm: int,
) -> None:
    (rows, columns), kernel = target.shape, catalog.activate(program.device.arch, target.format, activation)
    if target.global_scale is not None:
        places = rows_of(gate), rows_of(up), rows_of(target), pointer(target.global_scale)
        return program.launch(kernel, rows, *places, groups, columns, shared_bytes=quantize.SHARED_BYTES)
    blocks = min(quantize.count_pieces(rows, columns), blocks_per_sm * program.device.multiprocessors)
    program.launch(kernel, blocks, rows_of(gate), rows_of(up), rows_of(target), groups, columns)


def clear_ungrouped(program: Program, offsets: Tensor, target: Tensor) -> None:
    rows, row_bytes = target.shape[0], target.shape[1] * target.dtype.itemsize
    ends = pointer(offsets), pointer(offsets, (offsets.shape[0] - 1) * offsets.strides[0])
    program.launch(
        catalog.clear_ungrouped(program.device.arch),
        quantize.count_pieces(rows, row_bytes),
        rows_of(target),
        rows,
        row_bytes,
        *ends,
    )


def scatter_rows(
    program: Program,
    rows: Tensor,
    positions: Indices,
    by_slot: bool,
    weights: Tensor,
    out: Tensor,
    shared: tuple[Tensor | None, Tensor | None] = (None, None),
) -> None:
    """`shared` is the shared expert's outputs [T, H] and their weights [T, 1]."""
    tokens, columns = out.shape
    fills_gpu = tokens * columns >= 32 * program.device.multiprocessors * scatter.span_columns(1)
    slots_at_once, runs = MANY_TOKENS if fills_gpu else FEW_TOKENS
    blocks = math.ceil(tokens * math.ceil(columns / scatter.span_columns(runs)) / scatter.WARPS)
    last = LastSlot(rows_of(shared[0]), pointer(shared[1]))
    arguments = rows_of(rows), positions, by_slot, table_of(weights), last, rows_of(out), tokens, columns
    program.launch(catalog.scatter_rows(program.device.arch, rows.dtype.name, slots_at_once, runs), blocks, *arguments)
