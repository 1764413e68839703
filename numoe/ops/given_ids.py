"""Routing where the ids are given: their weights, and the logits' gradient. A warp takes a token, and a lane a slot."""

from emulate.routing import Routing
from numoe.arrays.tensor import Tensor
from numoe.ops.arguments import StridedMatrix, indices_of, strided_matrix
from numoe.ops.compiled import compiled_as_is
from numoe.ops.program import Program, pointer
from numoe.ops.route import (
    EPSILON,
    THREADS,
    RouteChoice,
    SegmentedLogits,
    choice_of,
    in_slot_order,
    launch_by_token,
    place_of_token,
    score,
    write_weight,
)
from numoe.ops.values import read_value
from ptx.device import Pointer
from ptx.gemm.arguments import Indices
from ptx.gemm.tables import read_index
from ptx.instructions.arithmetic import add, divide, multiply, subtract
from ptx.instructions.memory import load_shared_float, store_float_if
from ptx.instructions.threads import WARP, float_from_lane, from_lane, lane_index, sync_warp, wait_for_previous_kernel
from ptx.language import device_function, float32, int32, select


def weigh(program: Program, logits: Tensor, routing: Routing, ids: Tensor, weights: Tensor) -> None:
    experts = logits.shape[1]
    arguments = indices_of(ids, experts), choice_of(routing, experts, None, weights)._replace(top_k=ids.shape[1])
    launch_by_token(program, _weigh(program.device.arch), logits, None, *arguments)


def route_backward(
    program: Program, by_weight: Tensor, logits: Tensor, routing: Routing, ids: Tensor, by_logit: Tensor
) -> None:
    experts = logits.shape[1]
    slots = indices_of(ids, experts), strided_matrix(by_weight)
    arguments = *slots, pointer(by_logit), choice_of(routing, experts, None, None)
    launch_by_token(program, _route_backward(program.device.arch), logits, None, *arguments)


@device_function
def _read_slot(
    logits: SegmentedLogits, ids: Indices, choice: RouteChoice, token: int, keys: int
) -> tuple[int, float, float]:
    """The lane's expert and its score, which are -1 and 0 for none, and the divisor of what lies after the keys."""
    scores = int32(keys + 4 * choice.experts)
    divisor = score(logits, token, choice, keys, scores)
    sync_warp()
    expert = read_index(ids, token, lane_index()) if lane_index() < ids.width else int32(-1)
    return expert, divide(load_shared_float(scores + 4 * expert), divisor) if expert >= 0 else float32(0), divisor


@compiled_as_is(THREADS, "weigh")
def _weigh(logits: SegmentedLogits, ids: Indices, choice: RouteChoice, tokens: int) -> None:
    token, keys = place_of_token(choice)
    wait_for_previous_kernel()
    if token < tokens:
        write_weight(_read_slot(logits, ids, choice, token, keys)[1], token, choice)


@compiled_as_is(THREADS, "route_backward")
def _route_backward(
    logits: SegmentedLogits, ids: Indices, by_weight: StridedMatrix, out: Pointer, choice: RouteChoice, tokens: int
) -> None:
    token, keys = place_of_token(choice)
    wait_for_previous_kernel()
    if token >= tokens:
        return
    expert, chosen, divisor = _read_slot(logits, ids, choice, token, keys)
    by_chosen = multiply(read_value(by_weight, token, lane_index()) if expert >= 0 else float32(0), choice.scale)
    if choice.renormalize:
        total = add(in_slot_order(chosen, ids.width), EPSILON)
        mean = divide(in_slot_order(multiply(by_chosen, chosen), ids.width), total)
        by_chosen = select(expert >= 0, divide(subtract(by_chosen, mean), total), 0.0)
    common = in_slot_order(multiply(by_chosen, chosen), ids.width)

    for first in range(0, choice.experts, WARP):
        column = int32(first + lane_index())
        by_score = float32(0)
        for slot in range(ids.width):
            term = float_from_lane(by_chosen, slot)
            by_score = select(from_lane(expert, slot) == column, add(by_score, term), by_score)
        if column < choice.experts:
            value = divide(load_shared_float(keys + 4 * (choice.experts + column)), divisor)
            by_softmax = multiply(subtract(by_score, common), value)
            by_sigmoid = multiply(by_score, multiply(value, subtract(1.0, value)))
            address = out + 4 * (token * choice.experts + column)
            store_float_if(address, select(choice.sigmoid, by_sigmoid, by_softmax), True)
