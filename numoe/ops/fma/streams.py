"""Finding, prefetching, loading and decoding a warp's weights, of one matrix or of gate and up together."""

from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

from emulate.integers import ceil_div
from numoe.ops.fma.arguments import GateAndUp, GemvMatrix
from numoe.ops.fma.decoders import chunk_decoder
from numoe.ops.fma.fragments import Chunk, Factors, first_words
from numoe.ops.fma.layout import TILE, layout_of
from ptx.instructions.threads import lane_index
from ptx.language import Operation, Words, b32, b64, device_function, each, instruction, int32, pred, registers
from ptx.targets import Target

StreamAddress: TypeAlias = int | tuple[int, int]  # Of a segment of a tile, in each matrix.

_prefetch_if = instruction("@$2 cp.async.bulk.prefetch.L2.global [$0], $1;", None, b64, b32, pred)


class WeightStream(NamedTuple):
    """Device functions on a `StreamAddress`. With two matrices, each gives a pair of results."""

    locate: Callable[..., Any]  # (matrices, expert, tile, segment) -> address
    prefetch: Callable[..., None]  # (address, first chunk, end) asks L2 for some chunks.
    factors: Operation  # (address) -> what the header holds
    words: Operation  # (address, chunk) -> the lane's part of it
    weights: Operation  # (words, factors) -> 32 floats
    matrices: int = 1


@cache
def weight_stream(target: Target, types: tuple[str, ...]) -> WeightStream:
    """Of a `GemvMatrix`, or of a `GateAndUp`, whose types may differ."""
    streams = [_single_stream(name, prefetches=target.has_tma) for name in types]
    return streams[0] if len(streams) == 1 else _paired_stream(*streams)


def _weight_loader(size: int) -> Operation:
    """Weights are read once by a multiprocessor, so they pass L1 by."""
    shape, value = {2: ("u16", b32), 4: ("b32", b32)}.get(size) or (f"v{size // 4}.b32", registers(b32, size // 4))
    return instruction(f"ld.global.nc.L1::no_allocate.{shape} $0, [$1];", value, b64)


@cache
def _plane_loader(size: int) -> Operation:
    """`load(start, address)` gives the lane's part of a plane, or 0 if that has no size."""
    load_part = _weight_loader(size) if size else int32

    @device_function
    def load(start: int, address: int) -> int | Words:
        return load_part((address + size * lane_index() + start) * (size > 0))

    return load


@cache
def _single_stream(type_name: str, prefetches: bool) -> WeightStream:
    layout = layout_of(type_name)
    header_bytes = TILE * layout.header
    chunk_bytes = layout.chunk_bytes
    segment_bytes = layout.segment_bytes
    starts = [TILE * start for start in accumulate(layout.planes, initial=layout.header)]
    wide = tuple(starts[: layout.planes.count(layout.planes[0])])
    load_wide = _plane_loader(layout.planes[0])
    # At most two planes are narrower than the first. A load that stands in for a missing one is never used.
    second, third, *_ = *starts[len(wide) : -1], 0, 0
    load_second, load_third, *_ = map(_plane_loader, (*layout.planes[len(wide) :], 0, 0))
    load_header = _plane_loader(layout.header)
    as_words = first_words(ceil_div(sum(layout.planes), 4))
    decode_header, decode = chunk_decoder(type_name)

    @device_function
    def locate(matrix: GemvMatrix, expert: int, tile: int, segment: int) -> int:
        return matrix.address + expert * matrix.expert_stride + tile * matrix.tile_stride + segment * segment_bytes

    @device_function
    def prefetch(address: int, first: int, end: int) -> None:
        if prefetches:
            start = address + header_bytes + first * chunk_bytes
            _prefetch_if(start, (end - first) * chunk_bytes, (first < end) & (lane_index() == 0))

    @device_function
    def factors(address: int) -> Factors:
        return decode_header(load_header(0, address))

    @device_function
    def words(address: int, chunk: int) -> Words:
        address += chunk * chunk_bytes
        return as_words(each(load_wide, wide, address), load_second(second, address), load_third(third, address))

    return WeightStream(locate, prefetch, factors, words, decode)


def _paired_stream(gate: WeightStream, up: WeightStream) -> WeightStream:
    locate_gate, prefetch_gate, gate_factors, gate_words, gate_weights, _ = gate
    locate_up, prefetch_up, up_factors, up_words, up_weights, _ = up

    @device_function
    def locate(both: GateAndUp, expert: int, tile: int, segment: int) -> tuple[int, int]:
        return locate_gate(both.gate, expert, tile, segment), locate_up(both.up, expert, tile, segment)

    @device_function
    def prefetch(addresses: tuple[int, int], first: int, end: int) -> None:
        prefetch_gate(addresses[0], first, end)
        prefetch_up(addresses[1], first, end)

    @device_function
    def factors(addresses: tuple[int, int]) -> tuple[Factors, Factors]:
        return gate_factors(addresses[0]), up_factors(addresses[1])

    @device_function
    def words(addresses: tuple[int, int], chunk: int) -> tuple[Words, Words]:
        return gate_words(addresses[0], chunk), up_words(addresses[1], chunk)

    @device_function
    def weights(both_words: tuple[Words, Words], both_factors: tuple[Factors, Factors]) -> tuple[Chunk, Chunk]:
        return gate_weights(both_words[0], both_factors[0]), up_weights(both_words[1], both_factors[1])

    return WeightStream(locate, prefetch, factors, words, weights, matrices=2)
