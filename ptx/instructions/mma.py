"""`mma.sync`: the matrix product of one warp, 16 rows by 8 columns, on fragments in registers."""

from functools import cache

from ptx.instructions.operand_types import OperandTypes, ptx_type
from ptx.language import Operation, Words, b32, device_function, each, f32, instruction, int32, registers

COLUMNS = 8

# Lanes 8i to 8i + 7 each name 16 bytes in shared memory, which become register i of the warp.
_load_matrices = instruction("ldmatrix.sync.aligned.m8n8.x4.shared.b16 $0, [$1];", registers(b32, 4), b32)
_load_transposed = instruction("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 $0, [$1];", registers(b32, 4), b32)
_load_nibbles = instruction("ldmatrix.sync.aligned.m8n16.x4.shared.b8x16.b4x16_p64 $0, [$1];", registers(b32, 4), b32)


@device_function
def _centred(word: int) -> int:
    """`ldmatrix` leaves FP4 in bits 0 to 3 of each byte, and `mma` wants it in bits 2 to 5."""
    return int32(word << 2)


@device_function
def _load_padded_fp4(address: int) -> Words:
    return each(_centred, _load_nibbles(address))


def fragment_loader(padded_fp4: bool, transposed: bool = False) -> Operation:
    """`words = load(address)`"""
    return _load_padded_fp4 if padded_fp4 else _load_transposed if transposed else _load_matrices


@cache
def step(types: OperandTypes) -> Operation:
    """One instruction, `sums = step(sums, a, b, a_scales, b_scales)`.

    Scales start in the low byte. Lane 4q gives those of A's row q and of B's, and lane 4q + 1 those of A's row q + 8.
    """
    opcode = f"mma.sync.aligned.m16n8k{types.depth}.row.col"
    elements = f"f32.{ptx_type(types.a)}.{ptx_type(types.b)}.f32"
    text = f"{opcode}.{elements} $0, $1, $2, $0;"
    if types.scale:
        kind = "mxf4nvf4" if types.dense_fp4 else types.kind  # The same instruction as mxf4, as Triton spells it.
        scaling = f"kind::{kind}.block_scale.scale_vec::{types.step_scales}X"
        text = f"{opcode}.{scaling}.{elements}.u{types.scale} $0, $1, $2, $0, $3, {{0, 0}}, $4, {{0, 0}};"
    return instruction(text, registers(f32, 4), registers(b32, 4), registers(b32, 2), b32, b32, in_place=True)
