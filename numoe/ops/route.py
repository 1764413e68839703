"""From logits to ids and weights. A warp takes a token, and keeps its experts' keys and scores in shared memory."""

import math
from typing import Any, NamedTuple

import numpy as np

from emulate.integers import ceil_div
from emulate.routing import RENORMALIZE_EPSILON, Routing
from numoe.arrays.tensor import Tensor
from numoe.ops.arguments import StridedMatrix, strided_matrix
from numoe.ops.compiled import compiled_as_is
from numoe.ops.elementary import BUTTERFLY, add_across, exp, maximum_across, sigmoid
from numoe.ops.program import Program, pointer
from numoe.ops.values import read_float, read_values
from ptx.device import Kernel, Pointer, Stride
from ptx.instructions.arithmetic import (
    add,
    divide,
    maximum,
    maximum_number,
    minimum,
    multiply,
    quotient,
    smaller,
    subtract,
)
from ptx.instructions.memory import (
    load_shared_float,
    load_shared_float_if,
    store_float_if,
    store_int_if,
    store_shared_float,
    store_shared_float_if,
)
from ptx.instructions.threads import (
    WARP,
    ballot,
    block_index,
    float_from_lane,
    lane_index,
    let_next_kernel_start,
    sync_warp,
    wait_for_previous_kernel,
    warp_index,
    warp_largest,
    warp_smallest,
)
from ptx.language import Floats, Words, bits_of, device_function, each, float32, fold, int32, select, shared_memory

THREADS = 128
_WARPS = THREADS // WARP
# A lane takes its experts in batches, as it would otherwise wait for each one's load in turn.
_BATCH_STEP = 8 * WARP
_BATCH_OFFSETS = tuple(range(0, _BATCH_STEP, WARP))
_LOWEST = -math.inf
_OUT = math.nan  # Keys are never NaN, so NaN marks an expert that cannot be chosen.
_NOBODY = 2**31 - 1
_RANK_OF_OUT = -(2**31)
EPSILON = float(RENORMALIZE_EPSILON)


class RouteChoice(NamedTuple):
    """A `Routing`, and where its results go."""

    experts: int
    top_k: int
    sigmoid: int
    renormalize: int
    groups: int
    top_groups: int
    scale: float
    ids: Pointer
    weights: Pointer


class SegmentedLogits(NamedTuple):
    """Logits that are the sum of one matrix for each segment of K, and then of a bias if it has an address."""

    first: StridedMatrix
    segments: int
    segment_stride: Stride
    bias: StridedMatrix


def route(
    program: Program,
    logits: Tensor,
    routing: Routing,
    selection_bias: Tensor | None,
    ids: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
) -> None:
    """Logits are [T, E], or [segments, T, E] and still to be added up."""
    arguments = strided_matrix(selection_bias), choice_of(routing, logits.shape[-1], ids, weights)
    launch_by_token(program, _route(program.device.arch), logits, bias, *arguments)


def choice_of(routing: Routing, experts: int, ids: Tensor | None, weights: Tensor | None) -> RouteChoice:
    options = routing.top_k, routing.scoring == "sigmoid", routing.renormalize, routing.groups, routing.top_groups
    return RouteChoice(experts, *options, float(np.float32(routing.scale)), pointer(ids), pointer(weights))


def launch_by_token(program: Program, kernel: Kernel, logits: Tensor, bias: Tensor | None, *arguments: Any) -> None:
    """The kernel takes the logits first, and the number of tokens last."""
    tokens, experts = logits.shape[-2:]
    arguments = _segmented(logits, bias), *arguments, tokens
    program.launch(kernel, ceil_div(tokens, _WARPS), *arguments, shared_bytes=_WARPS * 8 * experts)


def add_segments(program: Program, segments: Tensor, bias: Tensor | None, logits: Tensor) -> None:
    """The logits themselves, for callers who ask for them."""
    tokens, experts = logits.shape
    arguments = _segmented(segments, bias), pointer(logits), tokens, experts
    program.launch(_add_segments(program.device.arch), ceil_div(tokens, _WARPS), *arguments)


def _segmented(logits: Tensor, bias: Tensor | None) -> SegmentedLogits:
    segments, stride = (1, 0) if len(logits.shape) == 2 else (logits.shape[0], logits.strides[0])
    return SegmentedLogits(strided_matrix(logits), segments, stride, strided_matrix(bias))


@device_function
def place_of_token(choice: RouteChoice) -> tuple[int, int]:
    """This warp's token, and the shared address of its keys. Its scores follow them."""
    warp = warp_index()
    return int32(block_index() * _WARPS + warp), int32(shared_memory() + warp * 8 * choice.experts)


@device_function
def _within(offset: int, first: int, experts: int) -> int:
    return smaller(first + offset, experts - 1)


@device_function
def _batch(first: int, experts: int) -> Words:
    """A lane's next experts. Past the end the last one comes again, so that their loads need no branch."""
    return each(_within, _BATCH_OFFSETS, first, experts)


@device_function
def _logits_of(logits: SegmentedLogits, token: int, experts: Words) -> Floats:
    first = logits.first
    totals = read_values(first, token, experts)
    for segment in range(1, logits.segments):
        matrix = StridedMatrix(first.address + segment * logits.segment_stride, *first[1:])
        totals = each(add, totals, each(read_float, matrix, token, experts))
    return each(add, totals, read_values(logits.bias, 0, experts)) if logits.bias.address != 0 else totals


@device_function
def _store_entry(value: float, offset: int, first: int, experts: int, table: int) -> None:
    store_shared_float_if(table + 4 * first + 4 * offset, value, offset < int32(experts - first))


@device_function
def _load_entry(offset: int, first: int, experts: int, table: int) -> float:
    return load_shared_float_if(_OUT, table + 4 * first + 4 * offset, offset < int32(experts - first))


@device_function
def _add_entry(total: float, value: float, offset: int, experts_left: int) -> float:
    return select(offset < experts_left, add(total, value), total)


@device_function
def score(logits: SegmentedLogits, token: int, choice: RouteChoice, keys: int, scores: int) -> float:
    """Leaves the logits in `keys`, and in `scores` what gives the scores when divided by the result."""
    largest = float32(_LOWEST)
    total = float32(0)
    for first in range(lane_index(), choice.experts, _BATCH_STEP):
        batch = _logits_of(logits, token, _batch(first, choice.experts))
        each(_store_entry, batch, _BATCH_OFFSETS, first, choice.experts, keys)
        largest = fold(maximum, largest, batch)
    largest = fold(maximum_across, largest, BUTTERFLY)
    for first in range(lane_index(), choice.experts, _BATCH_STEP):
        batch = each(_load_entry, _BATCH_OFFSETS, first, choice.experts, keys)
        batch = each(sigmoid, batch) if choice.sigmoid else each(exp, each(subtract, batch, largest))
        each(_store_entry, batch, _BATCH_OFFSETS, first, choice.experts, scores)
        total = fold(_add_entry, total, batch, _BATCH_OFFSETS, int32(choice.experts - first))
    return float32(1) if choice.sigmoid else fold(add_across, total, BUTTERFLY)


@device_function
def in_slot_order(term: float, slots: int) -> float:
    """The sum of so many lanes' terms."""
    total = float32(0)
    for slot in range(slots):
        total = add(total, float_from_lane(term, slot))
    return total


@device_function
def write_weight(chosen: float, token: int, choice: RouteChoice) -> None:
    """Each lane has the score of one of the token's slots."""
    if choice.renormalize:
        chosen = divide(chosen, add(in_slot_order(chosen, choice.top_k), EPSILON))
    address = choice.weights + 4 * (token * choice.top_k + lane_index())
    store_float_if(address, multiply(chosen, choice.scale), lane_index() < choice.top_k)


@device_function
def _best_two(best: float, second: float, key: float) -> tuple[float, float]:
    return maximum(best, key), maximum(second, minimum(best, key))


@device_function
def _drop_groups(choice: RouteChoice, biased: bool, keys: int) -> None:
    lane = lane_index()
    size = quotient(choice.experts, choice.groups)
    best = second = float32(_LOWEST)
    sync_warp()
    if lane < choice.groups:
        for member in range(size):
            key = load_shared_float(keys + 4 * (lane * size + member))
            best, second = _best_two(best, second, key)
    if biased and size > 1:
        best = maximum_number(add(best, second), _LOWEST)
    better = int32(0)
    for group in range(choice.groups):
        other = float_from_lane(best, group)
        better = int32(better + ((other > best) | ((other == best) & (group < lane))))
    kept = ballot(better < choice.top_groups)
    sync_warp()
    for expert in range(lane, choice.experts, WARP):
        if kept >> quotient(expert, size) & 1 == 0:
            store_shared_float(keys + 4 * expert, _OUT)


@device_function
def _rank(key: float) -> int:
    """An integer in the keys' order."""
    bits = bits_of(add(key, 0.0))  # Adding 0 turns -0 into +0.
    return select(key == key, int32(bits ^ (bits >> 31 & 0x7FFFFFFF)), int32(_RANK_OF_OUT))


@device_function
def _better(so_far: tuple[int, int], key: float, offset: int, first: int) -> tuple[int, int]:
    return select(_rank(key) > so_far[0], (_rank(key), int32(first + offset)), so_far)


@device_function
def _best_of_warp(rank: int, expert: int) -> tuple[int, int]:
    best = warp_largest(rank)
    return best, warp_smallest(select(rank == best, expert, _NOBODY))


@device_function
def _top_k(choice: RouteChoice, keys: int) -> int:
    """Lane s gets slot s's expert. Each lane offers its best, and the whole warp finds the winning lane's next."""
    lane = lane_index()
    offer = int32(_RANK_OF_OUT), int32(_NOBODY)
    for first in range(lane, choice.experts, _BATCH_STEP):
        batch = each(_load_entry, _BATCH_OFFSETS, first, choice.experts, keys)
        offer = fold(_better, offer, batch, _BATCH_OFFSETS, first)
    sync_warp()
    chosen = int32(0)
    for slot in range(choice.top_k):
        winner = _best_of_warp(offer[0], offer[1])[1]
        chosen = select(lane == int32(slot), winner, chosen)
        expert = int32(WARP * lane + (winner & WARP - 1))
        key = load_shared_float_if(_OUT, keys + 4 * expert, (expert < choice.experts) & (expert != winner))
        store_shared_float_if(keys + 4 * expert, _OUT, expert == winner)
        offer = select(lane == winner & WARP - 1, _best_of_warp(_rank(key), expert), offer)
    return chosen


@compiled_as_is(THREADS, "route")
def _route(logits: SegmentedLogits, bias: StridedMatrix, choice: RouteChoice, tokens: int) -> None:
    let_next_kernel_start()
    token, keys = place_of_token(choice)
    if token >= tokens:
        return
    wait_for_previous_kernel()
    lane = lane_index()
    scores = int32(keys + 4 * choice.experts)
    divisor = score(logits, token, choice, keys, scores)
    for first in range(lane, choice.experts, _BATCH_STEP):
        batch = each(_load_entry, _BATCH_OFFSETS, first, choice.experts, scores if bias.address != 0 else keys)
        if bias.address != 0:
            terms = read_values(bias, 0, _batch(first, choice.experts))
            batch = each(add, batch if choice.sigmoid else each(divide, batch, divisor), terms)
        each(_store_entry, each(maximum_number, batch, _LOWEST), _BATCH_OFFSETS, first, choice.experts, keys)
    if choice.groups > 1:
        _drop_groups(choice, bias.address != 0, keys)
    chosen = _top_k(choice, keys)
    store_int_if(choice.ids + 4 * (token * choice.top_k + lane), chosen, lane < choice.top_k)
    write_weight(divide(load_shared_float(scores + 4 * chosen), divisor), token, choice)


@compiled_as_is(THREADS, "add_segments")
def _add_segments(logits: SegmentedLogits, out: Pointer, tokens: int, experts: int) -> None:
    token = int32(block_index() * _WARPS + warp_index())
    wait_for_previous_kernel()
    if token < tokens:
        for expert in range(lane_index(), experts, WARP):
            store_float_if(out + 4 * (token * experts + expert), _logits_of(logits, token, (expert,))[0], True)
