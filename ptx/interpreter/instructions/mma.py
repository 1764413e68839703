"""`mma.sync`: a warp's matrix product, from and into registers."""

from collections.abc import Callable

import numpy as np

from emulate.accumulators import FP8
from emulate.architectures import ARCHITECTURES
from ptx.interpreter import usage
from ptx.interpreter.block import Block, Run
from ptx.interpreter.decoder import Instruction, instruction
from ptx.interpreter.errors import Fault, Kind
from ptx.interpreter.instructions import fragments
from ptx.interpreter.instructions.collectives import aligned, uniform
from ptx.interpreter.instructions.elements import (
    K_BYTES,
    KINDS,
    ProductKind,
    element_name,
    scales_in_a_row,
    selected_scales,
)
from ptx.interpreter.instructions.fragments import INPUT_TYPES, Arithmetic
from ptx.interpreter.lanes import Lanes, lanes_of, teams
from ptx.interpreter.types import DTYPES, WARP
from ptx.targets import Target

M, N = 16, 8
WARP_KINDS = [name for name, kind in KINDS.items() if "e2m1" in kind.types]
WARPS_AT_ONCE = 8  # One call of the emulator for all of them costs less, though it also multiplies across warps.

ReadScales = Callable[[Block, Lanes], np.ndarray]


def scale_reader(ins: Instruction, rows: int, count: int, type_: str) -> ReadScales:
    """Takes a register of scales and its selectors. Quad q gives row q, and for A its next thread gives row q + 8."""
    data, (byte_id, thread_id) = ins.read("b32"), (ins.read("u16", item) for item in ins.vector(2))
    name, givers = "A" if rows == M else "B", rows // 8

    def read(block: Block, lanes: Lanes) -> np.ndarray:
        bytes_, threads = byte_id(block, lanes), thread_id(block, lanes)
        if np.count_nonzero(bytes_ != bytes_[0]) or np.count_nonzero(threads != threads[0]):
            if lanes.count > WARP:
                return np.concatenate([read(block, lanes_of(warp)) for warp in teams(lanes.mask, WARP)])
            uniform(bytes_, "a byte selector", lanes)
            uniform(threads, "a thread selector", lanes)
        byte, thread = int(bytes_[0]), int(threads[0])
        if thread * givers >= 4:
            raise Fault(Kind.UNDEFINED, f"the thread selector of {name} is {thread}; it must be under {4 // givers}")
        usage.note(block, f"{name} scales from byte {byte}", f"{name} scales from thread selector {thread}")
        words = data(block, lanes).reshape(-1, 8, 4)[:, :, thread * givers : (thread + 1) * givers]
        return selected_scales(words.transpose(0, 2, 1).ravel(), byte, count, type_)

    return read


def types_and_arithmetic(ins: Instruction, kind: ProductKind | None) -> tuple[str, str, str, Arithmetic]:
    if kind:
        ins.needs_target(lambda target: target.has_mma_kinds)
        return ins.choice("f32"), ins.choice(*kind.types), ins.choice(*kind.types), kind.name
    result, a_type, b_type = ins.choice("f32", "s32"), ins.choice(*INPUT_TYPES), ins.choice(*INPUT_TYPES)
    if not fragments.are_multipliable(result, a_type, b_type):
        raise ins.error("the interpreter does not know these types together")

    def arithmetic(target: Target) -> Arithmetic:
        return ARCHITECTURES[target.name].mma_sync(element_name(a_type), element_name(b_type))

    return result, a_type, b_type, arithmetic(ins.needs_target(lambda target: result == "s32" or arithmetic(target)))


@instruction("mma")
def multiply(ins: Instruction) -> Run:
    ins.choice("row")
    ins.choice("col")
    kind = KINDS.get(ins.option(*WARP_KINDS) or "")
    result, a_type, b_type, accumulator = types_and_arithmetic(ins, kind)
    ins.choice(result)
    saturates, packed = result == "s32" and ins.flag("satfinite"), bool(kind and kind.packed)
    full_k = (1 + packed) * K_BYTES // DTYPES[a_type].itemsize
    shapes = {f"m16n8k{full_k}": 2} | ({} if kind or a_type in FP8 else {f"m16n8k{full_k // 2}": 1})
    halves = shapes[ins.choice(*shapes)]
    writes = [ins.write("b32", item) for item in ins.vector(4)]
    sources = [[ins.read(type_, item) for item in ins.vector(length)] for type_, length in
               (("b32", 2 * halves), ("b32", halves), (result, 4))]  # fmt: skip
    scale_readers = []
    if kind and kind.scalings:
        count = scales_in_a_row(ins, kind)
        scale_type = ins.choice(*(type_ for its_count, type_ in kind.scalings if its_count == count))
        scale_readers = [scale_reader(ins, rows, count, scale_type) for rows in (M, N)]

    def run(block: Block, lanes: Lanes) -> None:
        a, b, c = (np.array([read(block, lanes) for read in reads]).view(np.uint32) for reads in sources)
        factors = [fragments.matrix_a(a, a_type, packed), fragments.matrix_b(b, b_type, packed)]
        factors += [read(block, lanes) for read in scale_readers]
        sums = fragments.matrix_d(c).reshape(-1, M, N)
        for first in range(0, len(sums), WARPS_AT_ONCE):
            warps, own = slice(first, first + WARPS_AT_ONCE), np.arange(min(len(sums) - first, WARPS_AT_ONCE))
            a, b, *scales = (
                each.reshape(len(sums), -1, each.shape[1])[warps].reshape(-1, each.shape[1]) for each in factors
            )
            all_pairs = np.zeros((len(own), M, len(own), N), np.uint32)
            all_pairs[own, :, own] = sums[warps]
            d = fragments.multiply(a, b, all_pairs.reshape(len(a), len(b)), accumulator, saturates, *scales)
            sums[warps] = d.reshape(all_pairs.shape)[own, :, own]
        for write, values in zip(writes, fragments.fragment_d(sums.reshape(-1, N)), strict=True):
            write(block, lanes, values)

    return aligned(ins, run, WARP)
