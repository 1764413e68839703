"""Decodes weights to bf16 in scratch, some experts at a time, for a GEMM that takes only 16-bit types."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from emulate.formats import Format
from emulate.integers import ceil_div
from numoe.arrays.tensor import BFLOAT16, Encoded, narrow
from numoe.ops.arguments import DenseRows, check_rows, dense_rows, packed_bytes, per_row, scales_of, settled_strides
from numoe.ops.compiled import KernelDefinition, compiled
from numoe.ops.fragments import RUN, FloatRun
from numoe.ops.gemm import Projection
from numoe.ops.grids import THREADS, count_pieces, place_of_run
from numoe.ops.program import Program, moved, pointer
from numoe.ops.values import read_run
from ptx.device import Pointer, Stride
from ptx.gemm.arguments import NOTHING, Groups, PerRow, Scales
from ptx.gemm.decoders.fields import TO_FLOAT
from ptx.gemm.decoders.packing import LANE_PAIRS, QUAD, SLAB, STRIP_ROWS, Packing
from ptx.gemm.decoders.reading import place_of_row, row_decoder
from ptx.gemm.tables import read_per_row
from ptx.instructions.arithmetic import multiply, pack_bf16, quotient, subtract, unpack_bf16
from ptx.instructions.memory import (
    load_2_words,
    load_4_words,
    load_byte_if,
    load_half,
    load_int,
    store_4_words_if,
    store_shared_4_ints,
    store_shared_int,
)
from ptx.instructions.threads import block_index, sync_block, thread_index, transposed_in_quad, wait_for_previous_kernel
from ptx.language import (
    Operation,
    Words,
    device_function,
    each,
    evens,
    float32,
    from_bits,
    in_groups_of,
    int32,
    int64,
    odds,
    shared_memory,
    stretched,
)
from ptx.targets import Target

_SCRATCH_BYTES = 128 << 20  # For one GEMM, unless a single expert needs more.
_DECODED = Format("bf16")
_RECORD_THREADS = STRIP_ROWS * QUAD
_NIBBLES = tuple(range(0, 4 * RUN, 4))
_BYTES_OF_TWO_WORDS = (0, 8, 16, 24) * 2
_RUNS_OF_A_LANE = tuple(range(0, SLAB, QUAD * RUN))
_for_each_byte = stretched(4)
_in_fours = in_groups_of(LANE_PAIRS // len(_RUNS_OF_A_LANE))
_widen_e4m3 = TO_FLOAT["e4m3"]


class Chunk(NamedTuple):
    """Some experts' weights, and the groups that meet them."""

    matrices: Sequence[Projection]
    groups: Groups


class _Target(NamedTuple):
    """Dense [experts, rows, columns]. An expert that no row meets is left out."""

    address: Pointer
    experts: int
    rows: int
    columns: int
    offsets: Pointer
    offset_stride: Stride
    global_scales: PerRow


def decodes_as_stored(format: Format) -> bool:
    """Whether the kernel here reads the plain layout. Any other format is packed first."""
    element = format.element_type
    if format.block_type or not format.has_scales:
        return element.name in ("bf16", "fp16", "fp32") and not format.block_type
    has_codes = element.name == "e4m3" or (format.packed and element.name in ("e2m1", "int4", "uint4"))
    return bool(has_codes) and (format.block is None or (format.block[1] % RUN == 0 and format.scale in TO_FLOAT))


def in_decoded_chunks(
    program: Program, matrices: Sequence[Projection], groups: Groups, *, with_global_scales: bool
) -> Iterator[Chunk]:
    """Launches each chunk's decoding as it is asked for. All take the same scratch, so launch its GEMM at once.

    Global scales are multiplied in, as the backward pass needs them, or else left for the GEMM's epilogue.
    """
    count, rows, columns = matrices[0].weights.shape
    chunks = ceil_div(count, max(_SCRATCH_BYTES // (len(matrices) * rows * columns * BFLOAT16.itemsize), 1))
    size = ceil_div(count, chunks)
    scratch = [program.empty((size, rows, columns), BFLOAT16) for _ in matrices]
    for first in range(0, count, size):
        length = min(size, count - first)
        own = groups._replace(settled=NOTHING)
        if length < count:
            own = own._replace(total=length, offsets=moved(groups.offsets, first * groups.offset_stride), counter=0)
        decoded = []
        for (weights, biases, packing), room in zip(matrices, scratch, strict=True):
            # Packed weights have their decoder's one table in place of scales.
            part = weights.map(lambda tensor: narrow(tensor, 0, first, length))  # noqa: B023
            part = part._replace(scales=weights.scales) if packing else part
            inner, outer = (part.global_scale, None) if with_global_scales else (None, part.global_scale)
            out = narrow(room, 0, 0, length)
            target = _Target(pointer(out), length, rows, columns, own.offsets, own.offset_stride, per_row(inner))
            _decode(program, part, packing, target)
            decoded.append(Projection(Encoded(out, None, _DECODED, outer), biases and narrow(biases, 0, first, length)))
        yield Chunk(decoded, own)


def _decode(program: Program, weights: Encoded, packing: Packing | None, target: _Target) -> None:
    arch = program.device.arch
    if packing is not None:
        records = target.experts * target.rows // STRIP_ROWS * ceil_div(target.columns, SLAB)
        arguments = pointer(packed_bytes(weights.data)), pointer(weights.scales), target
        shared_bytes = packing.record_bytes + packing.table_bytes
        return program.launch(_decode_records(arch, packing), records, *arguments, shared_bytes=shared_bytes)
    data = weights.data
    check_rows("a weight", data)
    codes = _bytes(weights) if weights.format.has_scales else dense_rows(data)
    source = codes, settled_strides(data)[0], scales_of(weights.zero_points)
    blocks = count_pieces(target.experts * target.rows, target.columns)
    program.launch(_decode_stored(arch, weights.format), blocks, *source, target)


def _bytes(weights: Encoded) -> DenseRows:
    return DenseRows(pointer(weights.data), settled_strides(weights.data)[1], 0, scales_of(weights.scales))


@device_function
def _is_met(target: _Target, expert: int) -> bool:
    address = target.offsets + expert * target.offset_stride
    return target.offsets == 0 or load_int(address) < load_int(address + target.offset_stride)


@device_function
def _times(pair: int, factor: float) -> int:
    first, second = each(multiply, unpack_bf16(pair), factor)
    return pack_bf16(first, second)


@device_function
def _store(pairs: Words, column: int, target: _Target, expert: int, row: int) -> None:
    if target.global_scales.address != 0:
        pairs = each(_times, pairs, read_per_row(row, target.global_scales, expert, target.rows, 1.0))
    address = target.address + 2 * ((int64(expert) * target.rows + row) * target.columns + column)
    store_4_words_if(address, pairs, column < target.columns)


@compiled
def _decode_records(target: Target, packing: Packing) -> KernelDefinition:
    record_bytes = packing.record_bytes
    table_bytes = packing.table_bytes
    decode = row_decoder(packing)

    @device_function
    def store_run(pairs: Words, offset: int, column: int, out: _Target, expert: int, row: int) -> None:
        _store(transposed_in_quad(pairs), int32(column + offset), out, expert, row)

    def decode_records(records: Pointer, table: Pointer, out: _Target) -> None:
        """A block takes one record, and reads it from shared memory as a GEMM does."""
        slabs = quotient(out.columns + SLAB - 1, SLAB)
        strip = quotient(block_index(), slabs)
        expert = quotient(strip, out.rows // STRIP_ROWS)
        wait_for_previous_kernel()
        if not _is_met(out, expert):
            return
        source = records + int64(block_index()) * record_bytes
        for place in range(16 * thread_index(), record_bytes, 16 * _RECORD_THREADS):
            store_shared_4_ints(shared_memory() + place, load_4_words(source + place))
        for place in range(4 * thread_index(), table_bytes, 4 * _RECORD_THREADS):
            store_shared_int(shared_memory() + record_bytes + place, load_int(table + place))
        sync_block()
        row = int32(thread_index() // QUAD)
        pairs = decode(shared_memory(), place_of_row(row), True, int32(shared_memory() + record_bytes))
        column = int32((block_index() - strip * slabs) * SLAB + RUN * (thread_index() % QUAD))
        row = int32(strip * STRIP_ROWS - expert * out.rows + row)
        each(store_run, _in_fours(pairs), _RUNS_OF_A_LANE, column, out, expert, row)

    return KernelDefinition(decode_records, _RECORD_THREADS)


@device_function
def _e2m1(word: int, shift: int) -> float:
    """The code goes into the low end of float32's exponent, and a product mends the bias."""
    code = word >> shift
    return multiply(from_bits((code & 7) << 22 | (code & 8) << 28), 2.0**126)


@device_function
def _int4(word: int, shift: int) -> float:
    return float32(int32(int32(word << 28 - shift) >> 28))


@device_function
def _uint4(word: int, shift: int) -> float:
    return float32(int32(word >> shift & 0xF))


@device_function
def _read_e4m3(codes: DenseRows, row: int, column: int) -> FloatRun:
    words = load_2_words(codes.address + row * codes.stride + column)
    return each(_widen_e4m3, _for_each_byte(words), _BYTES_OF_TWO_WORDS)


def _code_reader(element: str) -> Operation:
    value_of = {"e2m1": _e2m1, "int4": _int4, "uint4": _uint4}.get(element, _uint4)

    @device_function
    def read_nibbles(codes: DenseRows, row: int, column: int) -> FloatRun:
        return each(value_of, load_int(codes.address + row * codes.stride + (column >> 1)), _NIBBLES)

    if element in ("bf16", "fp16", "fp32"):
        return read_run
    return _read_e4m3 if element == "e4m3" else read_nibbles


@device_function
def _load_byte(address: int) -> int:
    return load_byte_if(0, address, True)


@compiled
def _decode_stored(target: Target, format: Format) -> KernelDefinition:
    read_codes = _code_reader(format.element_type.name)
    has_scales = format.block is not None
    has_zero_points = bool(format.zero_point)
    block_rows, block_columns = format.block or (1, 1)
    load_scale = {1: _load_byte, 2: load_half, 4: load_int}[format.scale_dtype.itemsize if has_scales else 1]
    widen_scale = TO_FLOAT[format.scale or "uint8"]

    @device_function
    def of_block(table: Scales, expert: int, row: int, column: int) -> int:
        address = table.address + expert * table.expert_stride + quotient(row, block_rows) * table.row_stride
        return address + quotient(column, block_columns) * table.block_stride

    def decode_stored(codes: DenseRows, expert_stride: Stride, zero_points: Scales, out: _Target) -> None:
        row, column = place_of_run(int64(block_index()), out.columns)
        expert = quotient(row, out.rows)
        row = int32(row - expert * out.rows)
        wait_for_previous_kernel()
        if expert < out.experts and column < out.columns and _is_met(out, expert):
            run = read_codes(DenseRows(codes.address + expert * expert_stride, *codes[1:]), row, column)
            if has_zero_points:
                run = each(subtract, run, float32(_load_byte(of_block(zero_points, expert, row, column))))
            if has_scales:
                run = each(
                    multiply, run, widen_scale(int32(load_scale(of_block(codes.scales, expert, row, column))), 0)
                )
            _store(each(pack_bf16, evens(run), odds(run)), column, out, expert, row)

    return KernelDefinition(decode_stored, THREADS)
