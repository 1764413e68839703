"""From logits to ids and weights. A warp takes a token, and keeps its experts' keys and scores in shared memory."""

import math

from emulate.routing import RENORMALIZE_EPSILON
from numoe.ops.elementary import BUTTERFLY, add_across, exp, maximum_across, sigmoid
from numoe.ops.operands import Choice, Logits, Table
from numoe.ops.values import read_value
from ptx.device import Pointer
from ptx.instructions.arithmetic import add, divide, maximum, maximum_number, minimum, multiply, quotient, subtract
from ptx.instructions.memory import (
    load_float,
    load_shared_float,
    store_float_if,
    store_int_if,
    store_shared_float,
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
from ptx.language import bits_of, device_function, float32, fold, int32, select, shared_memory

THREADS = 128
WARPS = THREADS // WARP
_LOWEST, _OUT = -math.inf, math.nan  # Keys are never NaN, so NaN marks an expert that cannot be chosen.
_NOBODY = 2**31 - 1
_EPSILON = float(RENORMALIZE_EPSILON)


def shared_bytes(experts: int) -> int:
    return WARPS * 8 * experts


@device_function
def _logit(logits: Logits, token: int, expert: int) -> float:
    table = logits.first
    total = read_value(table, token, expert)
    address = table.address + token * table.row_stride + expert * table.column_stride
    for segment in range(1, logits.segments):
        total = add(total, load_float(address + segment * logits.segment_stride))
    return add(total, read_value(logits.bias, 0, expert)) if logits.bias.address != 0 else total


@device_function
def _score(logits: Logits, token: int, choice: Choice, keys: int, scores: int) -> None:
    """Leaves the logits in `keys`, and the scores in `scores`."""
    largest, total = float32(_LOWEST), float32(0)
    for expert in range(lane_index(), choice.experts, WARP):
        logit = _logit(logits, token, expert)
        store_shared_float(keys + 4 * expert, logit)
        largest = maximum(largest, logit)
    largest = fold(maximum_across, largest, BUTTERFLY)
    for expert in range(lane_index(), choice.experts, WARP):
        logit = load_shared_float(keys + 4 * expert)
        score = sigmoid(logit) if choice.sigmoid else exp(subtract(logit, largest))
        store_shared_float(scores + 4 * expert, score)
        total = add(total, score)
    total = fold(add_across, total, BUTTERFLY)
    if not choice.sigmoid:
        for expert in range(lane_index(), choice.experts, WARP):
            store_shared_float(scores + 4 * expert, divide(load_shared_float(scores + 4 * expert), total))


@device_function
def _drop_groups(choice: Choice, biased: bool, keys: int) -> None:
    lane, size = lane_index(), quotient(choice.experts, choice.groups)
    best = second = float32(_LOWEST)
    sync_warp()
    if lane < choice.groups:
        for member in range(size):
            key = load_shared_float(keys + 4 * (lane * size + member))
            best, second = maximum(best, key), maximum(second, minimum(best, key))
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
def _take_best(experts: int, keys: int) -> int:
    best, chosen = float32(_LOWEST), int32(_NOBODY)
    for expert in range(lane_index(), experts, WARP):
        key = load_shared_float(keys + 4 * expert)
        if (key > best) | ((key == best) & (chosen == _NOBODY)):
            best, chosen = key, int32(expert)
    bits = bits_of(add(best, 0.0))  # Adding 0 turns -0 into +0.
    rank = int32(bits ^ (bits >> 31 & 0x7FFFFFFF))
    winner = warp_smallest(select(rank == warp_largest(rank), chosen, _NOBODY))
    if winner == chosen:
        store_shared_float(keys + 4 * winner, _OUT)
    return winner


def route(logits: Logits, bias: Table, choice: Choice, tokens: int) -> None:
    let_next_kernel_start()
    warp, lane = warp_index(), lane_index()
    token = int32(block_index() * WARPS + warp)
    if token >= tokens:
        return
    keys = int32(shared_memory() + warp * 8 * choice.experts)
    scores = int32(keys + 4 * choice.experts)
    wait_for_previous_kernel()
    _score(logits, token, choice, keys, scores)
    for expert in range(lane, choice.experts, WARP):
        key = load_shared_float(keys + 4 * expert)
        if bias.address != 0:
            key = add(load_shared_float(scores + 4 * expert), read_value(bias, 0, expert))
        store_shared_float(keys + 4 * expert, maximum_number(key, _LOWEST))
    if choice.groups > 1:
        _drop_groups(choice, bias.address != 0, keys)
    sync_warp()

    chosen, weight, total = int32(0), float32(0), float32(0)
    for slot in range(choice.top_k):
        winner = _take_best(choice.experts, keys)
        score = load_shared_float(scores + 4 * winner)
        total = add(total, score)
        if lane == slot:
            chosen, weight = winner, score
    if choice.renormalize:
        weight = divide(weight, add(total, _EPSILON))
    place = 4 * (token * choice.top_k + lane)
    store_int_if(choice.ids + place, chosen, lane < choice.top_k)
    store_float_if(choice.weights + place, multiply(weight, choice.scale), lane < choice.top_k)


def add_segments(logits: Logits, target: Pointer, tokens: int, experts: int) -> None:
    """The logits themselves, for callers who ask for them."""
    token = int32(block_index() * WARPS + warp_index())
    wait_for_previous_kernel()
    if token < tokens:
        for expert in range(lane_index(), experts, WARP):
            store_float_if(target + 4 * (token * experts + expert), _logit(logits, token, expert), True)
