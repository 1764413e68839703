"""Integer atomics. Threads that meet at one address take their turns in a seeded order."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ptx.interpreter.block import Block, Run
from ptx.interpreter.decoder import SINK, Instruction, instruction
from ptx.interpreter.instructions.bits import LOGIC, NUMBERS, WORDS
from ptx.interpreter.instructions.fences import SCOPES, Flags
from ptx.interpreter.instructions.spaces import SHARED, cache_policy, generic, load, state_space, store
from ptx.interpreter.lanes import Lanes
from ptx.interpreter.types import DTYPES

OPERATIONS: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {
    **{name: (function, WORDS) for name, function in LOGIC.items()},
    "add": (np.add, NUMBERS),
    "min": (np.minimum, NUMBERS),
    "max": (np.maximum, NUMBERS),
    "inc": (lambda old, b: np.where(old >= b, 0, old + 1), ("u32",)),
    "dec": (lambda old, b: np.where((old == 0) | (old > b), b, old - 1), ("u32",)),
    "exch": (lambda _, b: b, WORDS),
    "cas": (lambda old, b, c: np.where(old == b, c, old), ("b16", *WORDS)),
}


@instruction("atom", "red")
def atomic(ins: Instruction) -> Run:
    ordering, space = ins.option("relaxed", "acquire", "release", "acq_rel"), state_space(ins, "global", *SHARED)
    ins.option(*SCOPES)
    cache_policy(ins)
    name = ins.choice(*OPERATIONS)
    function, types = OPERATIONS[name]
    type_ = ins.choice(*types)
    write = ins.write(type_, ins.vector(1)[0] if ins.opcode == "atom" else SINK)
    address, dtype = ins.address(space), DTYPES[type_]
    reads = [ins.read(type_) for _ in range(2 if name == "cas" else 1)]

    def run(block: Block, lanes: Lanes) -> None:
        addresses, operands = address(block, lanes), [read(block, lanes) for read in reads]
        values = load(block, space, addresses, lanes.ids, dtype.itemsize, strong=True).view(dtype)[:, 0]
        _, first, location = np.unique(addresses, return_index=True, return_inverse=True)
        memory, olds = values[first], np.empty_like(values)
        waiting = np.random.default_rng(block.launch.rng.getrandbits(32)).permutation(lanes.count)
        flags, flag_addresses = block.unit(Flags), generic(addresses, space)
        for turn in turns(waiting, location):
            olds[turn] = memory[location[turn]]
            memory[location[turn]] = function(olds[turn], *(operand[turn] for operand in operands))
            if ins.opcode == "atom":
                flags.read(flag_addresses[turn], lanes.ids[turn], ordering in ("acquire", "acq_rel"))
            flags.write(flag_addresses[turn], lanes.ids[turn], ordering in ("release", "acq_rel"))
        store(block, space, addresses, lanes.ids, memory[location, None].view(np.uint8), strong=True)
        write(block, lanes, olds)

    return run


def turns(order: np.ndarray, location: np.ndarray) -> list[np.ndarray]:
    """Splits lanes into turns, in each of which no location comes twice."""
    by_location = order[np.argsort(location[order], kind="stable")]
    rank = np.arange(len(order)) - np.searchsorted(location[by_location], location[by_location])
    return np.split(by_location[np.argsort(rank, kind="stable")], np.bincount(rank).cumsum()[:-1])
