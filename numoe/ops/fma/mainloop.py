"""A warp's walk through one segment of its tiles: staging the tokens, and the chains of FMAs."""

from emulate.formats.ggml import SEGMENT
from numoe.ops.arguments import DenseRows
from numoe.ops.fma.arguments import GemvBlock
from numoe.ops.fma.fragments import Chunk
from numoe.ops.fma.layout import CHUNK, CHUNKS
from numoe.ops.fma.streams import StreamAddress, WeightStream
from numoe.ops.fragments import RUN, FloatGrid, FloatQuad, quads_of_run
from numoe.ops.values import read_run
from ptx.instructions.arithmetic import fma, smaller
from ptx.instructions.memory import loader, storer
from ptx.instructions.threads import lane_index
from ptx.language import (
    Floats,
    Operation,
    Whole,
    device_function,
    each,
    f32,
    flatten,
    float32,
    fold,
    in_groups_of,
    int32,
    repeated,
)

SEGMENT_BYTES = 4 * SEGMENT  # Of one token, staged in shared memory.
_QUAD_OFFSETS = tuple(range(0, 4 * CHUNK, 16))

_load_shared_quad = loader("shared", f32, 4)
_store_shared_quad = storer("shared", f32, 4)


@device_function
def segments_of(columns: int) -> int:
    return int32((columns + SEGMENT - 1) >> 8)


@device_function
def chunks_of(segment: int, columns: int) -> int:
    return smaller((columns >> 5) - segment * CHUNKS, CHUNKS)


@device_function
def stage_segment(x: DenseRows, row: int, segment: int, columns: int, staged: int) -> None:
    """A warp copies one segment of a token to shared memory, as float32."""
    column = int32(segment * SEGMENT + RUN * lane_index())
    if column < columns:
        place = int32(staged + 4 * RUN * lane_index())
        each(_store_shared_quad, (place, int32(place + 16)), quads_of_run(read_run(x, row, column)))


@device_function
def _add_product(total: float, weight: float, value: float) -> float:
    return fma(weight, value, total)


@device_function
def _add_row(total: float, weights: Chunk, values: Whole) -> float:
    return fold(_add_product, total, weights, values.items)


@device_function
def _load_quad(offset: int, staged: int) -> FloatQuad:
    return _load_shared_quad(staged + offset)


@device_function
def _add_token(sums: Floats, weights: tuple[Chunk, ...], staged: int) -> Floats:
    """All lanes read the same values, which shared memory broadcasts."""
    return each(_add_row, sums, weights, Whole(flatten(each(_load_quad, _QUAD_OFFSETS, staged))))


@device_function
def _add_token_if_there(sums: Floats, token: int, weights: Whole, staged: int, tokens: int) -> Floats:
    if token == 0 or token < tokens:
        return _add_token(sums, weights.items, int32(staged + token * SEGMENT_BYTES))
    return sums


def segment_sums(stream: WeightStream, block: GemvBlock) -> Operation:
    """`sums(addresses, chunks, distance, staged, tokens)[token][row]`, each a chain of FMAs from zero.

    There is an address for each tile, and a row for each matrix of each. The first `distance` chunks are prefetched.
    """
    _, prefetch, factors_at, words_at, decode, matrices = stream
    double_buffered = block.double_buffered
    rows = block.tiles * matrices
    each_token = tuple(range(block.tokens))
    totals_of = repeated(block.tokens, rows)
    by_row = in_groups_of(CHUNK)

    @device_function
    def sums(addresses: tuple[StreamAddress, ...], chunks: int, distance: int, staged: int, tokens: int) -> FloatGrid:
        totals = totals_of(float32(0))
        chunk = int32(0)
        words = each(words_at, addresses, chunk)
        factors = each(factors_at, addresses)
        while True:
            each(prefetch, addresses, int32(chunk + distance), smaller(chunk + distance + 1, chunks))
            weights = Whole(by_row(each(decode, words, factors)))
            place = int32(staged + 4 * CHUNK * chunk)
            chunk = int32(chunk + 1)
            if double_buffered and chunk < chunks:
                words = each(words_at, addresses, chunk)
            totals = each(_add_token_if_there, totals, each_token, weights, place, tokens)
            if chunk >= chunks:
                return totals
            if not double_buffered:
                words = each(words_at, addresses, chunk)

    return sums
