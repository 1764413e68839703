"""sm_100's tensor memory, and the products that one thread starts in it.

An address has a lane in its high half and a column of words in its low half. Operands are tiles in shared memory whose
rows are 128 swizzled bytes of K.
"""

from functools import cache

from ptx.instructions.operand_types import SWIZZLE_BYTES, OperandTypes
from ptx.language import Operation, b32, b64, device_function, f32, instruction, int32, pred, registers

_TYPE_CODES = {"fp16": 0, "bf16": 1, "e4m3": 0, "e2m1": 5}
_DENSE_FP4_CODE = 1
_FLOAT32_SUMS = 1 << 4
# Where an instruction descriptor says which byte of a word of scales comes first.
_A_SCALE_BYTE = 29
_B_SCALE_BYTE = 4

# A shared-memory descriptor counts in 16 bytes. Its high word has the distance between groups of eight rows, a
# version and the swizzle.
_VERSION = 1 << 14
_TILE_WORD = 8 * SWIZZLE_BYTES >> 4 | _VERSION | 1 << 30
_SCALES_WORD = 8 * 16 >> 4 | _VERSION
_join_words = instruction("mov.b64 $0, {$1, $2};", b64, b32, b32, pure=True)

# These three are for a whole warp. `allocate(shared, columns)` leaves the address in shared memory.
allocate = instruction("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [$0], $1;", None, b32, b32)
stop_allocating = instruction("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;")
free = instruction("tcgen05.dealloc.cta_group::1.sync.aligned.b32 $0, $1;", None, b32, b32)

# Barriers order work on tensor memory only between these two.
fence_before_barrier = instruction("tcgen05.fence::before_thread_sync;")
fence_after_barrier = instruction("tcgen05.fence::after_thread_sync;")
# Arrives on a barrier once all the products and copies that this thread has started are complete.
arrive_when_done = instruction("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [$0];", None, b32)

_copy_to_each_quarter = instruction("tcgen05.cp.cta_group::1.warpx4.32x128b [$0], $1;", None, b32, b64)


@device_function
def address(first: int, lane: int, column: int) -> int:
    return int32(first + (lane << 16) + column)


@device_function
def descriptor(tile: int, byte: int) -> int:
    """Names a step of K in the tile at a shared address, which is a multiple of 1024."""
    return _join_words((tile >> 4) + (byte >> 4), _TILE_WORD)


@device_function
def copy_scales(target: int, shared: int) -> None:
    """Copies a word of scales for each of 128 rows, laid out as [row % 32][row // 32], to four columns."""
    _copy_to_each_quarter(target, _join_words(shared >> 4, _SCALES_WORD))


@cache
def load_fragment(columns: int) -> Operation:
    """`sums = load(address)` reads 16 lanes of the warp's own quarter, dealt to its threads as by `wgmma`."""
    text = f"tcgen05.ld.sync.aligned.16x256b.x{columns // 8}.b32 $0, [$1];\ntcgen05.wait::ld.sync.aligned;"
    return instruction(text, registers(f32, columns // 2), b32)


def _instruction_descriptor(types: OperandTypes, m: int, n: int) -> int:
    a, b = (_DENSE_FP4_CODE if types.dense_fp4 else _TYPE_CODES[name] for name in (types.a, types.b))
    shape_and_types = a << 7 | b << 10 | n >> 3 << 17 | m >> 4 << 24
    return shape_and_types | ((types.scale == "e8m0") << 23 if types.scale else _FLOAT32_SUMS)


@cache
def step(types: OperandTypes, m: int, n: int) -> Operation:
    """One instruction, `step(sums, a, b, a_scales, b_scales, scale_byte, accumulate)`.

    Sums and scales are addresses in tensor memory, and a product without block scales ignores the latter.
    """
    opcode = f"tcgen05.mma.cta_group::1.kind::{types.kind}"
    bits = _instruction_descriptor(types, m, n)
    block_scaled = types.scale is not None
    scaling = f".block_scale.scale_vec::{types.step_scales}X [$0], $1, $2, $3, [$4], [$5], $6;"
    text = opcode + (scaling if block_scaled else " [$0], $1, $2, $3, $6;")
    start = instruction(text, None, b32, b64, b64, b32, b32, b32, pred)

    @device_function
    def multiply(sums: int, a: int, b: int, a_scales: int, b_scales: int, scale_byte: int, accumulate: bool) -> None:
        first_bytes = scale_byte << _A_SCALE_BYTE | scale_byte << _B_SCALE_BYTE if block_scaled else 0
        start(sums, a, b, int32(bits | first_bytes), a_scales, b_scales, accumulate)

    return multiply
