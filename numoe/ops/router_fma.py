"""Router logits by FMAs in a fixed order, for tokens and a router that share no 16-bit type."""

from emulate.integers import ceil_div
from numoe.arrays.tensor import Tensor
from numoe.ops.arguments import BFLOAT16_KIND, FLOAT32_KIND, DenseRows, dense_rows
from numoe.ops.compiled import compiled_as_is
from numoe.ops.elementary import BUTTERFLY, add_across
from numoe.ops.fragments import FloatQuad
from numoe.ops.program import Program, pointer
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
from ptx.language import Floats, Whole, device_function, each, flatten, float32, fold, int32, repeated

_THREADS = 128
_WARPS = _THREADS // WARP
_WARP_TILE = 4  # A warp takes this many tokens and as many experts.
_OFFSETS = tuple(range(_WARP_TILE))
_totals_of = repeated(_WARP_TILE, _WARP_TILE)


def logits_by_fma(program: Program, x: Tensor, weight: Tensor, logits: Tensor) -> None:
    tokens, columns = x.shape
    experts = weight.shape[0]
    blocks = ceil_div(ceil_div(tokens, _WARP_TILE) * ceil_div(experts, _WARP_TILE), _WARPS)
    arguments = dense_rows(x), dense_rows(weight), pointer(logits), tokens, experts, columns
    program.launch(_router_logits(program.device.arch), blocks, *arguments)


@device_function
def _read_four(offset: int, rows: DenseRows, row: int, count: int, column: int) -> FloatQuad:
    address = rows.address + smaller(row + offset, count - 1) * rows.stride
    if rows.kind == FLOAT32_KIND:
        return load_4_floats(address + 4 * column)
    words = load_2_words(address + 2 * column)
    return flatten(each(unpack_bf16, words)) if rows.kind == BFLOAT16_KIND else flatten(each(unpack_fp16, words))


@device_function
def _add_product(total: float, a: float, b: float) -> float:
    return fma(a, b, total)


@device_function
def _add_four(total: float, weights: FloatQuad, values: Whole) -> float:
    return fold(_add_product, total, values.items, weights)


@device_function
def _add_token(totals: Floats, values: FloatQuad, weights: Whole) -> Floats:
    return each(_add_four, totals, weights.items, Whole(values))


@device_function
def _write_logit(total: float, offset: int, address: int, experts_left: int) -> None:
    total = fold(add_across, total, BUTTERFLY)
    store_float_if(address + 4 * offset, total, (offset < experts_left) & (lane_index() == 0))


@device_function
def _write_token(totals: Floats, offset: int, logits: int, token: int, tokens: int, expert: int, experts: int) -> None:
    address = logits + 4 * ((token + offset) * experts + expert)
    each(_write_logit, totals, _OFFSETS, address, (experts - expert) * (token + offset < tokens))


@compiled_as_is(_THREADS, "router_logits")
def _router_logits(x: DenseRows, weight: DenseRows, logits: Pointer, tokens: int, experts: int, columns: int) -> None:
    let_next_kernel_start()
    item = int32(block_index() * _WARPS + warp_index())
    tiles_across = quotient(experts + _WARP_TILE - 1, _WARP_TILE)
    token = int32(quotient(item, tiles_across) * _WARP_TILE)
    expert = int32(item * _WARP_TILE - token * tiles_across)
    wait_for_previous_kernel()
    totals = _totals_of(float32(0))
    for column in range(4 * lane_index(), columns, 4 * WARP):
        weights = Whole(each(_read_four, _OFFSETS, weight, expert, experts, column))
        totals = each(_add_token, totals, each(_read_four, _OFFSETS, x, token, tokens, column), weights)
    each(_write_token, totals, _OFFSETS, logits, token, tokens, expert, experts)
