"""Loads, stores and `cp.async`. Global addresses have 64 bits and shared ones 32."""

from typing import Any

from ptx.language import Operation, b16, b32, b64, f32, instruction, pred, registers

_ADDRESS = {"global": b64, "shared": b32}
_SUFFIX = {b16: "b16", b32: "b32", b64: "b64", f32: "f32"}


def _operand(space: str, element: Any, count: int) -> tuple[str, Any]:
    if count == 1:
        return f"{space}.{_SUFFIX[element]}", element
    return f"{space}.v{count}.{_SUFFIX[element]}", registers(element, count)


def loader(space: str, element: Any, count: int = 1) -> Operation:
    """`load(address)`"""
    suffix, value = _operand(space, element, count)
    return instruction(f"ld.{suffix} $0, [$1];", value, _ADDRESS[space])


def guarded_loader(space: str, element: Any, count: int = 1) -> Operation:
    """`load(otherwise, address, condition)`. It has no branch, so many can be in flight."""
    suffix, value = _operand(space, element, count)
    return instruction(f"@$2 ld.{suffix} $0, [$1];", value, _ADDRESS[space], pred, in_place=True)


def storer(space: str, element: Any, count: int = 1) -> Operation:
    """`store(address, value)`"""
    suffix, value = _operand(space, element, count)
    return instruction(f"st.{suffix} [$0], $1;", None, _ADDRESS[space], value)


def guarded_storer(space: str, element: Any, count: int = 1) -> Operation:
    """`store(address, value, condition)`"""
    suffix, value = _operand(space, element, count)
    return instruction(f"@$2 st.{suffix} [$0], $1;", None, _ADDRESS[space], value, pred)


load_half = loader("global", b16)
load_int = loader("global", b32)
load_long = loader("global", b64)
load_float = loader("global", f32)
load_2_words = loader("global", b32, 2)
load_4_words = loader("global", b32, 4)
load_4_floats = loader("global", f32, 4)
load_int_if = guarded_loader("global", b32)
load_float_if = guarded_loader("global", f32)
# A miss brings the neighbouring 256 bytes into L2.
load_byte_if = instruction("@$2 ld.global.L2::256B.u8 $0, [$1];", b32, b64, pred, in_place=True)
load_4_words_if = guarded_loader("global", b32, 4)
# For the last read of some bytes, whose lines are then the first to leave L2.
stream_4_words_if = instruction("@$2 ld.global.cs.v4.b32 $0, [$1];", registers(b32, 4), b64, pred, in_place=True)
# For a table in shared memory that nothing writes any more, so that equal look-ups can be merged.
look_up_float = instruction("ld.shared.f32 $0, [$1];", f32, b32, pure=True)

store_byte_if = instruction("@$2 st.global.u8 [$0], $1;", None, b64, b32, pred)
store_half_if = guarded_storer("global", b16)
store_int_if = guarded_storer("global", b32)
store_float_if = guarded_storer("global", f32)
store_2_words_if = guarded_storer("global", b32, 2)
store_4_words_if = guarded_storer("global", b32, 4)
store_4_floats_if = guarded_storer("global", f32, 4)

load_shared_int = loader("shared", b32)
load_shared_4_ints = loader("shared", b32, 4)
load_shared_float = loader("shared", f32)
load_shared_float_if = guarded_loader("shared", f32)
load_shared_2_floats = loader("shared", f32, 2)
load_shared_4_floats = loader("shared", f32, 4)
store_shared_4_floats = storer("shared", f32, 4)
store_shared_int = storer("shared", b32)
store_shared_2_ints = storer("shared", b32, 2)
store_shared_4_ints = storer("shared", b32, 4)
store_shared_float = storer("shared", f32)
store_shared_float_if = guarded_storer("shared", f32)
# Lanes 8i to 8i + 7 each name the 16 bytes for one row of the warp's register i.
store_matrices = instruction("stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], $1;", None, b32, registers(b32, 4))
take_ticket_if = instruction("@$2 atom.relaxed.gpu.global.add.s32 $0, [$1], 1;", b32, b64, pred, in_place=True)
add_to_shared = instruction("red.shared.add.s32 [$0], $1;", None, b32, b32)

# `copy(shared, global, missing)` reads nothing and writes zeros where `missing` holds.
copy_16_bytes = instruction("cp.async.cg.shared.global [$0], [$1], 16, $2;", None, b32, b64, pred)
copy_4_bytes = instruction("cp.async.ca.shared.global [$0], [$1], 4, $2;", None, b32, b64, pred)
copy_part_of_4_bytes = instruction("cp.async.ca.shared.global [$0], [$1], 4, $2;", None, b32, b64, b32)  # Then zeros.
finish_copies = instruction("cp.async.wait_all;")

# `base + index * stride` in one machine instruction. Of `mad.wide` the assembler makes three.
_MULTIPLY_AND_ADD = """{
.reg .b32 low, high;
mov.b64 {low, high}, $1;
mad.lo.cc.u32 low, $2, $3, low;
madc.hi.u32 high, $2, $3, high;
mov.b64 $0, {low, high};
}"""
element_address = instruction(_MULTIPLY_AND_ADD, b64, b64, b32, b32, pure=True)
