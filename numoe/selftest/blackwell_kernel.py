"""One step of `tcgen05.mma` or `mma.sync` for each block, by the GEMMs' own instructions and layouts."""

from collections.abc import Callable
from functools import cache

import numpy as np

from emulate.formats.quantizers import pack
from numoe.selftest.instructions import ProbedInstruction, Products
from ptx.device import Kernel, Pointer
from ptx.gemm.config import FRAGMENT_ROWS, WORD_SCALES
from ptx.gemm.layout import place_in_atom, swizzled
from ptx.instructions import mbarrier, memory, mma, tcgen05, tma
from ptx.instructions.operand_types import STEP_BYTES, SWIZZLE_BYTES, OperandTypes
from ptx.instructions.threads import WARP, WARPGROUP, block_index, lane_index, sync_block, thread_index, warp_index
from ptx.language import (
    Floats,
    b32,
    device_function,
    each,
    f32,
    flatten,
    in_groups_of,
    instruction,
    int32,
    registers,
    shared_memory,
)
from ptx.runtime.compiler import compile_kernel

N = 16
_ATOM_BYTES = 4 * WARPGROUP
# Shared memory has room for 128 rows of each operand, and their scales.
_B_TILE = WARPGROUP * SWIZZLE_BYTES
_A_SCALES = 2 * _B_TILE
_B_SCALES, _BARRIER = _A_SCALES + _ATOM_BYTES, _A_SCALES + 2 * _ATOM_BYTES
_ALLOCATION, _SHARED_BYTES = _BARRIER + 8, _BARRIER + 16
_COLUMNS, _A_COLUMN, _B_COLUMN = 32, N, N + 4  # Of tensor memory.

_load_pair, _store_pair = memory.loader("global", f32, 2), memory.storer("global", f32, 2)
_store_fragment = instruction(
    "tcgen05.st.sync.aligned.16x256b.x2.b32 [$0], $1;\ntcgen05.wait::st.sync.aligned;", None, b32, registers(f32, 8)
)
_PAIR_OFFSETS = tuple(4 * (row * N + column) for column in (0, 8) for row in (0, 8))
_in_pairs = in_groups_of(2)


@device_function
def _stage(tile: int, atom: int, codes: int, scales: int, rows: int) -> None:
    """A thread brings one row and its word of scales."""
    row, word = thread_index(), int32(0)
    if row < rows:
        number = block_index() * rows + row
        word = memory.load_int(scales + 4 * number)
        for byte in range(0, STEP_BYTES, 16):
            words = memory.load_4_words(codes + number * STEP_BYTES + byte)
            memory.store_shared_4_ints(shared_memory() + tile + swizzled(row, byte), words)
    memory.store_shared_int(shared_memory() + atom + 4 * place_in_atom(row, WARPGROUP), word)


@device_function
def _pair_address(offset: int, d: int, first_row: int) -> int:
    return d + 4 * ((first_row + (lane_index() >> 2)) * N + 2 * (lane_index() & 3)) + offset


@device_function
def _read_sums(d: int, first_row: int) -> Floats:
    return flatten(each(_load_pair, each(_pair_address, _PAIR_OFFSETS, d, first_row)))


@device_function
def _write_sums(sums: Floats, d: int, first_row: int) -> None:
    each(_store_pair, each(_pair_address, _PAIR_OFFSETS, d, first_row), _in_pairs(sums))


@device_function
def _sync_around_tensor_memory() -> None:
    tcgen05.fence_before_barrier()
    sync_block()
    tcgen05.fence_after_barrier()


def _tcgen05_kernel(types: OperandTypes, m: int) -> Callable[..., None]:
    step, load = tcgen05.step(types, m, N), tcgen05.load_fragment(N)

    def one_tcgen05(a: Pointer, b: Pointer, a_scales: Pointer, b_scales: Pointer, d: Pointer) -> None:
        shared, warp = shared_memory(), warp_index()
        _stage(0, _A_SCALES, a, a_scales, m)
        _stage(_B_TILE, _B_SCALES, b, b_scales, N)
        if thread_index() == 0:
            mbarrier.initialize(shared + _BARRIER, 1)
        if warp == 0:
            tcgen05.allocate(shared + _ALLOCATION, _COLUMNS)
            tcgen05.stop_allocating()
        tma.fence_async_proxy()
        _sync_around_tensor_memory()
        sums = memory.load_shared_int(shared + _ALLOCATION)
        for lane in range(WARP * warp, WARP * (warp + 1), FRAGMENT_ROWS):
            _store_fragment(tcgen05.address(sums, lane, 0), _read_sums(d, block_index() * m + lane))
        _sync_around_tensor_memory()

        if thread_index() == 0:
            tcgen05.copy_scales(sums + _A_COLUMN, shared + _A_SCALES)
            tcgen05.copy_scales(sums + _B_COLUMN, shared + _B_SCALES)
            left, right = tcgen05.descriptor(shared, 0), tcgen05.descriptor(shared + _B_TILE, 0)
            step(sums, left, right, sums + _A_COLUMN, sums + _B_COLUMN, 0, True)
            tcgen05.arrive_when_done(shared + _BARRIER)
        mbarrier.wait(shared + _BARRIER, 0)
        _sync_around_tensor_memory()
        for lane in range(WARP * warp, WARP * (warp + 1), FRAGMENT_ROWS):
            _write_sums(load(tcgen05.address(sums, lane, 0)), d, block_index() * m + lane)
        _sync_around_tensor_memory()
        if warp == 0:
            tcgen05.free(sums, _COLUMNS)

    return one_tcgen05


def _mma_kernel(types: OperandTypes, m: int) -> Callable[..., None]:
    step, load_a, load_b = (
        mma.step(types),
        mma.fragment_loader(False),
        mma.fragment_loader(types.a != types.b == "e2m1"),
    )

    @device_function
    def scales_of(atom: int, row: int) -> int:
        return memory.load_shared_int(shared_memory() + atom + 4 * place_in_atom(row, WARPGROUP))

    def one_mma(a: Pointer, b: Pointer, a_scales: Pointer, b_scales: Pointer, d: Pointer) -> None:
        _stage(0, _A_SCALES, a, a_scales, m)
        _stage(_B_TILE, _B_SCALES, b, b_scales, N)
        sync_block()
        first_row, lane = FRAGMENT_ROWS * warp_index(), lane_index()
        left = load_a(int32(shared_memory() + swizzled(first_row + (lane & 15), lane & 16)))
        right = load_b(int32(shared_memory() + _B_TILE + swizzled((lane & 7) + (lane >> 1 & 8), lane << 1 & 16)))
        left_scales = scales_of(_A_SCALES, first_row + (lane >> 2) + 8 * (lane & 1))
        sums = _read_sums(d, block_index() * m + first_row)
        low = step(sums[:4], left, right[:2], left_scales, scales_of(_B_SCALES, lane >> 2))
        high = step(sums[4:], left, right[2:], left_scales, scales_of(_B_SCALES, 8 + (lane >> 2)))
        _write_sums(flatten(low, high), d, block_index() * m + first_row)

    return one_mma


@cache
def _kernel(arch: str, family: str, types: OperandTypes, m: int) -> Kernel:
    build = _tcgen05_kernel if family == "tcgen05" else _mma_kernel
    return compile_kernel(build(types, m), threads=WARPGROUP, arch=arch)


def _as_stored(codes: np.ndarray) -> np.ndarray:
    """Rows of 32 bytes. Where FP4 does not fill them, each 8 bytes are followed by 8 that nothing reads."""
    if codes.dtype.name != "float4_e2m1fn":
        return codes
    halves = pack(codes).reshape(*codes.shape[:2], -1, 8)
    return np.ascontiguousarray(halves) if codes.shape[2] > STEP_BYTES else np.pad(halves, [(0, 0)] * 3 + [(0, 8)])


def _as_words(scales: np.ndarray | None, codes: np.ndarray) -> np.ndarray:
    words = np.zeros((*codes.shape[:2], WORD_SCALES), np.uint8)
    if scales is not None:
        words[..., : scales.shape[2]] = scales.view(np.uint8)
    return words


def multiply(run: Callable[..., None], tried: ProbedInstruction, products: Products) -> None:
    """Adds each tile's a @ b.T to its d. `run` is `ptx.interpret` or `ptx.runtime.cuda.run`."""
    a, b, _, d, a_scale, b_scale = products
    kernel = _kernel(tried.arch, tried.family, OperandTypes(tried.a, tried.b, tried.scale, tried.span), d.shape[1])
    arguments = [_as_stored(a), _as_stored(b), _as_words(a_scale, a), _as_words(b_scale, b), d]
    run(kernel.ptx, arguments, (len(d), 1, 1), (kernel.threads, 1, 1), _SHARED_BYTES)
