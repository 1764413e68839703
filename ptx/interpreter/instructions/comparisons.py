"""Comparison and selection."""

from collections.abc import Callable

import numpy as np

from ptx.interpreter.block import Block, Run
from ptx.interpreter.decoder import Instruction, instruction
from ptx.interpreter.instructions.bits import LOGIC
from ptx.interpreter.lanes import Lanes
from ptx.interpreter.rounding import flush_subnormals
from ptx.interpreter.syntax import Pair
from ptx.interpreter.types import FLOATS, REGISTER_TYPES

Comparison = Callable[[np.ndarray, np.ndarray], np.ndarray]

EQUALITY: dict[str, Comparison] = {"eq": np.equal, "ne": np.not_equal}
ORDER: dict[str, Comparison] = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
BY_KIND: dict[str, dict[str, Comparison]] = {
    "b": EQUALITY,
    "s": EQUALITY | ORDER,
    "u": EQUALITY | ORDER | dict(zip(("lo", "ls", "hi", "hs"), ORDER.values(), strict=True)),
}
OF_FLOATS: dict[str, Comparison] = ORDER | {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


def comparison(ins: Instruction) -> tuple[Comparison, str]:
    type_ = ins.choice(*REGISTER_TYPES, "f16", "bf16")
    known = OF_FLOATS if type_ in FLOATS else BY_KIND[type_[0]]
    compare = known[ins.choice(*known)]
    if type_ in ("f16", "f32") and ins.flag("ftz"):
        return lambda a, b: compare(flush_subnormals(a, type_), flush_subnormals(b, type_)), type_
    return compare, type_


@instruction("setp")
def set_predicate(ins: Instruction) -> Run:
    compare, type_ = comparison(ins)
    logic = ins.option(*LOGIC)
    if not logic and not any(isinstance(operand, Pair) for operand in ins.operands):
        return ins.compute(compare, "pred", type_, type_)
    write, write_opposite = ins.write_pair("pred")
    a, b = ins.read(type_), ins.read(type_)
    combine, c = LOGIC[logic or "and"], ins.read("pred") if logic else ins.read_constant(1, "pred")

    def run(block: Block, lanes: Lanes) -> None:
        holds, other = compare(a(block, lanes), b(block, lanes)), c(block, lanes).copy()
        write(block, lanes, combine(holds, other))
        write_opposite(block, lanes, combine(~holds, other))

    return run


@instruction("set")
def set_register(ins: Instruction) -> Run:
    result = ins.choice("u32", "s32", "f32")
    compare, type_ = comparison(ins)
    return ins.compute(lambda a, b: np.where(compare(a, b), 1 if result == "f32" else -1, 0), result, type_, type_)


@instruction("selp")
def select(ins: Instruction) -> Run:
    type_ = ins.choice(*REGISTER_TYPES)
    return ins.compute(lambda a, b, chosen: np.where(chosen, a, b), type_, type_, type_, "pred")
