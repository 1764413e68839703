"""Logic, shifts and bit fields. NumPy's shifts clamp their amounts as PTX's do."""

import numpy as np

from ptx.interpreter.block import Run
from ptx.interpreter.decoder import Instruction, instruction
from ptx.interpreter.types import BITS, DTYPES, INTEGERS, bit_type, width

LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
WORDS = ("b32", "b64")
NUMBERS = ("u32", "u64", "s32", "s64")
NOT_FOUND = 0xFFFFFFFF


@instruction(*LOGIC)
def logic(ins: Instruction) -> Run:
    type_ = ins.choice("pred", *BITS)
    return ins.compute(LOGIC[ins.opcode], type_, type_, type_)


@instruction("not", "cnot")
def complement(ins: Instruction) -> Run:
    type_ = ins.choice("pred", *BITS)
    return ins.compute(np.invert if ins.opcode == "not" else np.logical_not, type_, type_)


@instruction("lop3")
def lookup_logic(ins: Instruction) -> Run:
    ins.choice("b32")

    def combine(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        result = np.zeros_like(a)
        for row in true_rows:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    run = ins.compute(combine, "b32", "b32", "b32", "b32")
    table = ins.immediate(*range(256))
    true_rows = [row for row in range(8) if table >> row & 1]
    return run


@instruction("shl", "shr")
def shift(ins: Instruction) -> Run:
    type_ = ins.choice(*BITS) if ins.opcode == "shl" else ins.choice(*BITS, *INTEGERS)
    function, dtype = np.left_shift if ins.opcode == "shl" else np.right_shift, DTYPES[type_]
    return ins.compute(lambda a, b: function(a, np.minimum(b, 64).astype(dtype)), type_, type_, "u32")


@instruction("shf")
def funnel_shift(ins: Instruction) -> Run:
    left, clamps = ins.choice("l", "r") == "l", ins.choice("clamp", "wrap") == "clamp"

    def funnel(low: np.ndarray, high: np.ndarray, amount: np.ndarray) -> np.ndarray:
        amount = np.minimum(amount, 32) if clamps else amount & 31
        return high << amount | low >> 32 - amount if left else high << 32 - amount | low >> amount

    return ins.compute(funnel, ins.choice("b32"), "b32", "b32", "u32")


def bit_length(values: np.ndarray) -> np.ndarray:
    for step in (1, 2, 4, 8, 16, 32):
        values = values | values >> step
    return np.bitwise_count(values).astype(np.int64)


def bit_matrix(values: np.ndarray) -> np.ndarray:
    """[lanes, bits], lowest bit first."""
    return np.unpackbits(values.copy().view(np.uint8), bitorder="little").reshape(len(values), -1)


@instruction("popc")
def population_count(ins: Instruction) -> Run:
    return ins.compute(np.bitwise_count, "u32", ins.choice(*WORDS))


@instruction("clz")
def leading_zeros(ins: Instruction) -> Run:
    type_ = ins.choice(*WORDS)
    return ins.compute(lambda a: width(type_) - bit_length(a), "u32", type_)


@instruction("brev")
def reverse(ins: Instruction) -> Run:
    type_ = ins.choice(*WORDS)
    return ins.compute(
        lambda a: np.packbits(bit_matrix(a)[:, ::-1].ravel(), bitorder="little").view(a.dtype), type_, type_
    )


@instruction("bfind")
def highest_bit(ins: Instruction) -> Run:
    as_shift, type_ = ins.flag("shiftamt"), ins.choice(*NUMBERS)

    def find(a: np.ndarray) -> np.ndarray:
        length = bit_length(np.where(a < 0, ~a, a))
        return np.where(length == 0, NOT_FOUND, width(type_) - length if as_shift else length - 1)

    return ins.compute(find, "u32", type_)


@instruction("fns")
def nth_set_bit(ins: Instruction) -> Run:
    def find(mask: np.ndarray, base: np.ndarray, offset: np.ndarray) -> np.ndarray:
        distance, wanted = np.arange(32) - base[:, None].astype(np.int64), offset[:, None].astype(np.int64)
        counted = bit_matrix(mask).astype(bool) & np.where(wanted == 0, distance == 0, distance * wanted >= 0)
        rank = np.where(wanted < 0, counted[:, ::-1].cumsum(axis=1)[:, ::-1], counted.cumsum(axis=1))
        found = counted & (rank == np.maximum(np.abs(wanted), 1))
        return np.where(found.any(axis=1), found.argmax(axis=1), NOT_FOUND)

    return ins.compute(find, ins.choice("b32"), "b32", "u32", "s32")


def low_ones(count: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return ~(~dtype.type(0) << count.astype(dtype))


@instruction("bfe")
def extract(ins: Instruction) -> Run:
    type_ = ins.choice(*NUMBERS)

    def field(a: np.ndarray, position: np.ndarray, length: np.ndarray) -> np.ndarray:
        position, length = (position & 0xFF).astype(a.dtype), (length & 0xFF).astype(a.dtype)
        above = width(type_) - np.minimum(length, width(type_))
        return a >> position << above >> above  # Signed shifts extend the field's sign.

    return ins.compute(field, type_, type_, "u32", "u32")


@instruction("bfi")
def insert(ins: Instruction) -> Run:
    type_ = ins.choice(*WORDS)

    def inserted(a: np.ndarray, b: np.ndarray, position: np.ndarray, length: np.ndarray) -> np.ndarray:
        field = low_ones(length & 0xFF, DTYPES[bit_type(type_)]) << (position & 0xFF)
        return b & ~field | a << (position & 0xFF) & field

    return ins.compute(inserted, type_, type_, type_, "u32", "u32")


@instruction("bmsk")
def bit_mask(ins: Instruction) -> Run:
    kept = 31 if ins.choice("clamp", "wrap") == "wrap" else 0xFFFFFFFF
    return ins.compute(lambda a, b: low_ones(b & kept, b.dtype) << (a & kept), ins.choice("b32"), "u32", "u32")


@instruction("prmt")
def permute(ins: Instruction) -> Run:
    nibbles = np.arange(0, 16, 4, dtype=np.uint32)

    def permuted(a: np.ndarray, b: np.ndarray, control: np.ndarray) -> np.ndarray:
        selectors = control[:, None] >> nibbles
        chosen = ((b.astype(np.uint64) << 32 | a)[:, None] >> 8 * (selectors & 7)).astype(np.int8)
        return np.where(selectors & 8, chosen >> 7, chosen).view(np.uint32)[:, 0]

    return ins.compute(permuted, ins.choice("b32"), "b32", "b32", "b32")
