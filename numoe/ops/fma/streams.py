"""A warp's walk through one segment of its tiles: loading, decoding and the chain of FMAs."""

from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

from emulate.formats.ggml import SEGMENT
from numoe.ops.fma.decoders import decoder
from numoe.ops.fma.layout import STRIP, STRIPS, TILE, WIDEST_LOAD, layout_of
from numoe.ops.fma.operands import GateAndUp, Matrix, Team
from numoe.ops.operands import Rows
from numoe.ops.values import RUN, read_run
from ptx.instructions.arithmetic import fma, smaller
from ptx.instructions.memory import loader, storer
from ptx.instructions.threads import lane_index
from ptx.language import (
    Operation,
    Whole,
    arrangement,
    b32,
    b64,
    device_function,
    each,
    f32,
    float32,
    fold,
    instruction,
    int32,
    pred,
    registers,
)

SEGMENT_BYTES = 4 * SEGMENT  # Of one token, staged in shared memory.
_QUADS = tuple(range(0, 4 * STRIP, 16))

_load_shared_4_floats, _store_shared_4_floats = loader("shared", f32, 4), storer("shared", f32, 4)
_prefetch_if = instruction("@$2 cp.async.bulk.prefetch.L2.global [$0], $1;", None, b64, b32, pred)
_as_strip, _as_quads = arrangement(list(range(STRIP))), arrangement([[0, 1, 2, 3], [4, 5, 6, 7]])


def _weight_loader(size: int) -> Operation:
    """Weights are read once by a multiprocessor, so they pass L1 by."""
    shape, value = {2: ("u16", b32), 4: ("b32", b32)}.get(size) or (f"v{size // 4}.b32", registers(b32, size // 4))
    return instruction(f"ld.global.nc.L1::no_allocate.{shape} $0, [$1];", value, b64)


class Stream(NamedTuple):
    """Device functions on the address of a segment of a tile."""

    locate: Operation  # (matrix, expert, tile, segment) -> address
    prefetch: Operation  # (address, first strip, end) asks L2 for some strips.
    factors: Operation  # (address) -> what the header holds
    words: Operation  # (address, strip) -> the lane's part of it
    weights: Operation  # (words, factors) -> 32 floats
    matrices: int = 1


@cache
def one_stream(name: str, prefetches: bool) -> Stream:
    layout, (decode_header, decode) = layout_of(name), decoder(name)
    header_bytes, strip_bytes, segment_bytes = TILE * layout.header, layout.strip_bytes, layout.segment_bytes
    starts = [TILE * start for start in accumulate(layout.planes, initial=layout.header)]
    wide = tuple(starts[: layout.planes.count(WIDEST_LOAD)])
    # At most two planes are narrower: high bits, and factors. A load that stands in for a missing one is never used.
    narrow = [*zip(starts[len(wide) :], layout.planes[len(wide) :], strict=False), (0, 0), (0, 0)]
    load_wide, load_header = _plane_loader(WIDEST_LOAD), _plane_loader(layout.header)
    (second, load_second), (third, load_third) = ((start, _plane_loader(size)) for start, size in narrow[:2])
    flattened = arrangement(list(range(-(-sum(layout.planes) // 4))))

    @device_function
    def locate(matrix: Matrix, expert: int, tile: int, segment: int) -> int:
        return matrix.address + expert * matrix.expert_stride + tile * matrix.tile_stride + segment * segment_bytes

    @device_function
    def prefetch(address: int, first: int, end: int) -> None:
        if prefetches:
            start = address + header_bytes + first * strip_bytes
            _prefetch_if(start, (end - first) * strip_bytes, (first < end) & (lane_index() == 0))

    @device_function
    def factors(address: int) -> Any:
        return decode_header(load_header(0, address))

    @device_function
    def words(address: int, strip: int) -> Any:
        address += strip * strip_bytes
        return flattened(each(load_wide, wide, address), load_second(second, address), load_third(third, address))

    return Stream(locate, prefetch, factors, words, decode)


@cache
def _plane_loader(size: int) -> Operation:
    """`load(start, address)` gives the lane's part of a plane, or 0 if that has no size."""
    load_part = _weight_loader(size) if size else int32

    @device_function
    def load(start: int, address: int) -> Any:
        return load_part((address + size * lane_index() + start) * (size > 0))

    return load


@cache
def two_streams(gate: str, up: str, prefetches: bool) -> Stream:
    """Of a `GateAndUp`, whose types may differ. Addresses and results are pairs."""
    locate_gate, prefetch_gate, gate_factors, gate_words, gate_weights, _ = one_stream(gate, prefetches)
    locate_up, prefetch_up, up_factors, up_words, up_weights, _ = one_stream(up, prefetches)

    @device_function
    def locate(both: GateAndUp, expert: int, tile: int, segment: int) -> Any:
        return locate_gate(both.gate, expert, tile, segment), locate_up(both.up, expert, tile, segment)

    @device_function
    def prefetch(addresses: Any, first: int, end: int) -> None:
        prefetch_gate(addresses[0], first, end)
        prefetch_up(addresses[1], first, end)

    @device_function
    def factors(addresses: Any) -> Any:
        return gate_factors(addresses[0]), up_factors(addresses[1])

    @device_function
    def words(addresses: Any, strip: int) -> Any:
        return gate_words(addresses[0], strip), up_words(addresses[1], strip)

    @device_function
    def weights(both_words: Any, both_factors: Any) -> Any:
        return gate_weights(both_words[0], both_factors[0]), up_weights(both_words[1], both_factors[1])

    return Stream(locate, prefetch, factors, words, weights, matrices=2)


@device_function
def strips_of(segment: int, columns: int) -> int:
    return smaller((columns >> 5) - segment * STRIPS, STRIPS)


@device_function
def stage_segment(x: Rows, row: int, segment: int, columns: int, staged: int) -> None:
    """A warp copies one segment of a token to shared memory, as float32."""
    column = int32(segment * SEGMENT + RUN * lane_index())
    if column < columns:
        place = int32(staged + 4 * RUN * lane_index())
        each(_store_shared_4_floats, (place, int32(place + 16)), _as_quads(read_run(x, row, column)))


@device_function
def _add_product(total: float, weight: float, value: float) -> float:
    return fma(weight, value, total)


@device_function
def _add_row(total: float, weights: Any, values: Whole) -> float:
    return fold(_add_product, total, weights, values.items)


@device_function
def _load_quad(offset: int, staged: int) -> Any:
    return _load_shared_4_floats(staged + offset)


@device_function
def _add_token(sums: Any, weights: Any, staged: int) -> Any:
    """All lanes read the same values, which shared memory broadcasts."""
    return each(_add_row, sums, weights, Whole(_as_strip(each(_load_quad, _QUADS, staged))))


@device_function
def _add_token_if_there(sums: Any, token: int, weights: Whole, staged: int, tokens: int) -> Any:
    if token == 0 or token < tokens:
        return _add_token(sums, weights.items, int32(staged + token * SEGMENT_BYTES))
    return sums


def segment_sums(stream: Stream, team: Team) -> Operation:
    """`sums(addresses, strips, distance, staged, tokens)[token][row]`, each a chain of FMAs from zero.

    There is an address for each tile, and a row for each matrix of each. The first `distance` strips are prefetched.
    """
    (_, prefetch, factors_at, words_at, decode, matrices), ahead = stream, team.ahead
    rows, each_token = range(team.tiles * matrices), tuple(range(team.tokens))
    zeros = arrangement([[0] * len(rows)] * team.tokens)
    by_row = arrangement([list(range(row * STRIP, (row + 1) * STRIP)) for row in rows])

    @device_function
    def sums(addresses: Any, strips: int, distance: int, staged: int, tokens: int) -> Any:
        totals, strip = zeros(float32(0)), int32(0)
        words, factors = each(words_at, addresses, strip), each(factors_at, addresses)
        while True:
            each(prefetch, addresses, int32(strip + distance), smaller(strip + distance + 1, strips))
            weights, place = Whole(by_row(each(decode, words, factors))), int32(staged + 4 * STRIP * strip)
            strip = int32(strip + 1)
            if ahead and strip < strips:
                words = each(words_at, addresses, strip)
            totals = each(_add_token_if_there, totals, each_token, weights, place, tokens)
            if strip >= strips:
                return totals
            if not ahead:
                words = each(words_at, addresses, strip)

    return sums
