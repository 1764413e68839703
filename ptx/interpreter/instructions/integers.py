"""Integer arithmetic."""

from collections.abc import Callable

import numpy as np

from ptx.interpreter.block import Block, Run
from ptx.interpreter.decoder import Instruction, instruction
from ptx.interpreter.lanes import Lanes
from ptx.interpreter.syntax import Register
from ptx.interpreter.types import DTYPES, INTEGERS, SIGNED, width

_CARRY = Register("CC.CF", "u32")
BINARY = {"add": np.add, "sub": np.subtract, "min": np.minimum, "max": np.maximum}


@instruction(*BINARY, types=INTEGERS)
def binary(ins: Instruction) -> Run:
    type_, function = ins.choice(*INTEGERS), BINARY[ins.opcode]
    if type_ == "s32" and ins.opcode in ("add", "sub") and ins.flag("sat"):
        return ins.compute(lambda a, b: function(a.astype(np.int64), b).clip(-(2**31), 2**31 - 1), type_, type_, type_)
    return ins.compute(function, type_, type_, type_)


@instruction("abs", "neg", types=SIGNED)
def unary(ins: Instruction) -> Run:
    type_ = ins.choice(*SIGNED)
    return ins.compute(np.abs if ins.opcode == "abs" else np.negative, type_, type_)


def product(ins: Instruction, type_: str) -> tuple[Callable[[np.ndarray, np.ndarray], np.ndarray], str]:
    """The low, high or whole product, and its type."""
    bits = width(type_)
    part = ins.choice("lo", "hi") if bits == 64 else ins.choice("lo", "hi", "wide")
    double = f"{type_[0]}{2 * bits}"
    exact = DTYPES.get(double, np.dtype(object))
    if part == "lo":
        return np.multiply, type_
    if part == "wide":
        return lambda a, b: a.astype(exact) * b, double
    return lambda a, b: (a.astype(exact) * b.astype(exact) >> bits).astype(DTYPES[type_]), type_


@instruction("mul", "mad", types=INTEGERS)
def multiply(ins: Instruction) -> Run:
    type_ = ins.choice(*INTEGERS)
    if ins.opcode == "mad" and "cc" in ins.modifiers:
        return multiply_with_carry(ins, type_)
    times, result = product(ins, type_)
    if ins.opcode == "mul":
        return ins.compute(times, result, type_, type_)
    return ins.compute(lambda a, b, c: times(a, b) + c, result, type_, type_, result)


@instruction("madc", types=("u32", "s32"))
def multiply_and_add_carry(ins: Instruction) -> Run:
    return multiply_with_carry(ins, ins.choice("u32", "s32"))


def multiply_with_carry(ins: Instruction, type_: str) -> Run:
    """`madc` adds the thread's carry flag, and `.cc` sets it."""
    times, result = product(ins, type_)
    if width(result) != 32 or result != type_:
        raise ins.error("the interpreter knows carries only of 32-bit halves")
    takes_carry, sets_carry, flag = ins.opcode == "madc", ins.flag("cc"), ins.program.row(_CARRY)
    write, a, b, c = ins.write("u32"), ins.read(type_), ins.read(type_), ins.read("u32")

    def run(block: Block, lanes: Lanes) -> None:
        flags = block.registers["u32"][flag]
        total = times(a(block, lanes), b(block, lanes)).view(np.uint32).astype(np.uint64) + c(block, lanes)
        if takes_carry:
            total += flags[lanes.index] & 1
        write(block, lanes, total.astype(np.uint32))
        if sets_carry:
            flags[lanes.index] = total >> 32

    return run


@instruction("div", "rem", types=INTEGERS)
def divide(ins: Instruction) -> Run:
    """Rounds toward zero. The ISA leaves division by zero to the machine; here both results are all ones."""
    type_, wants_remainder = ins.choice(*INTEGERS), ins.opcode == "rem"

    def divided(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        remainder = np.fmod(a, b)
        return np.where(b == 0, ~b, remainder if wants_remainder else (a - remainder) // b)

    return ins.compute(divided, type_, type_, type_)


@instruction("dp2a", "dp4a")
def dot_with_bytes(ins: Instruction) -> Run:
    terms = 2 if ins.opcode == "dp2a" else 4
    first = 2 if terms == 2 and ins.choice("lo", "hi") == "hi" else 0
    a_part, b_byte = (DTYPES[f"{ins.choice('u32', 's32')[0]}{bits}"] for bits in (32 // terms, 8))

    def dot(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        factors = b.copy().view(b_byte).reshape(-1, 4)[:, first : first + terms]
        return (a.copy().view(a_part).reshape(-1, terms).astype(np.int64) * factors).sum(axis=1) + c

    return ins.compute(dot, "b32", "b32", "b32", "b32")
