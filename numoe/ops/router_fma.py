"""Router logits by FMAs in a fixed order, for tokens and a router that share no 16-bit type."""

from typing import Any

from numoe.ops.elementary import BUTTERFLY, add_across
from numoe.ops.operands import BFLOAT16, FLOAT32, Rows
from ptx.device import Pointer
from ptx.instructions.arithmetic import fma, quotient, smaller, unpack_bf16, unpack_fp16
from ptx.instructions.memory import load_2_words, load_4_floats, store_float_if
from ptx.instructions.threads import (
    WARP,
    block_index,
    lane_index,
    let_next_kernel_start,
    wait_for_previous_kernel,
    warp_index,
)
from ptx.language import Whole, arrangement, device_function, each, float32, fold, int32

THREADS = 128
WARPS = THREADS // WARP
SIDE = 4  # A warp takes this many tokens and as many experts.
_OFFSETS = tuple(range(SIDE))
_flattened, _zeros = arrangement([0, 1, 2, 3]), arrangement([[0] * SIDE] * SIDE)


@device_function
def _read_four(offset: int, rows: Rows, row: int, count: int, column: int) -> Any:
    address = rows.address + smaller(row + offset, count - 1) * rows.stride
    if rows.kind == FLOAT32:
        return load_4_floats(address + 4 * column)
    words = load_2_words(address + 2 * column)
    return _flattened(each(unpack_bf16, words)) if rows.kind == BFLOAT16 else _flattened(each(unpack_fp16, words))


@device_function
def _add_product(total: float, a: float, b: float) -> float:
    return fma(a, b, total)


@device_function
def _add_four(total: float, weights: Any, values: Whole) -> float:
    return fold(_add_product, total, values.items, weights)


@device_function
def _add_token(totals: Any, values: Any, weights: Whole) -> Any:
    return each(_add_four, totals, weights.items, Whole(values))


@device_function
def _write_logit(total: float, offset: int, address: int, experts_left: int) -> None:
    total = fold(add_across, total, BUTTERFLY)
    store_float_if(address + 4 * offset, total, (offset < experts_left) & (lane_index() == 0))


@device_function
def _write_token(totals: Any, offset: int, logits: int, token: int, tokens: int, expert: int, experts: int) -> None:
    address = logits + 4 * ((token + offset) * experts + expert)
    each(_write_logit, totals, _OFFSETS, address, (experts - expert) * (token + offset < tokens))


def router_logits(x: Rows, weight: Rows, logits: Pointer, tokens: int, experts: int, columns: int) -> None:
    let_next_kernel_start()
    item, across = int32(block_index() * WARPS + warp_index()), quotient(experts + SIDE - 1, SIDE)
    token = int32(quotient(item, across) * SIDE)
    expert = int32(item * SIDE - token * across)
    wait_for_previous_kernel()
    totals = _zeros(float32(0))
    for column in range(4 * lane_index(), columns, 4 * WARP):
        weights = Whole(each(_read_four, _OFFSETS, weight, expert, experts, column))
        totals = each(_add_token, totals, each(_read_four, _OFFSETS, x, token, tokens, column), weights)
    each(_write_token, totals, _OFFSETS, logits, token, tokens, expert, experts)
