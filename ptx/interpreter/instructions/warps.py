"""Shuffles, votes and reductions within a warp. They exchange registers, and do not order memory."""

from collections.abc import Callable

import numpy as np

from ptx.interpreter.block import Block, Read, Run
from ptx.interpreter.decoder import Instruction, instruction
from ptx.interpreter.instructions.bits import LOGIC
from ptx.interpreter.instructions.collectives import among
from ptx.interpreter.lanes import Lanes, warp_words
from ptx.interpreter.types import MAX_THREADS, UNPREDICTABLE, WARP

LANE_BITS = 1 << np.arange(WARP, dtype=np.uint32)
FROM_ABSENT_LANE = UNPREDICTABLE % 2**32


def by_thread(values: np.ndarray, lanes: Lanes, filler: int = 0) -> np.ndarray:
    spread = np.full(MAX_THREADS, filler, values.dtype)
    spread[lanes.index] = values
    return spread


def warp_values(values: np.ndarray, lanes: Lanes) -> np.ndarray:
    """[lanes, 32]: for each thread, the values of its warp."""
    return by_thread(values, lanes).reshape(-1, WARP)[lanes.ids // WARP]


def present(members: Read, block: Block, lanes: Lanes) -> np.ndarray:
    """Each thread's member mask, less the threads that have exited."""
    return members(block, lanes) & warp_words(lanes.mask)[lanes.ids // WARP]


SOURCE_LANE: dict[str, Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]] = {
    "up": lambda lane, b, _: lane - b,
    "down": lambda lane, b, _: lane + b,
    "bfly": lambda lane, b, _: lane ^ b,
    "idx": lambda lane, b, segment: lane & segment | b & ~segment,
}


@instruction("shfl.sync")
def shuffle(ins: Instruction) -> Run:
    mode = ins.choice(*SOURCE_LANE)
    write, write_in_range = ins.write_pair(ins.choice("b32"))
    a, b, c, members = ins.read("b32"), ins.read("s32"), ins.read("s32"), ins.read("b32")

    def run(block: Block, lanes: Lanes) -> None:
        lane, control = lanes.ids & 31, c(block, lanes)
        segment = control >> 8 & 31
        limit = lane & segment | control & 31 & ~segment
        source = SOURCE_LANE[mode](lane, b(block, lanes) & 31, segment)
        in_range = source >= limit if mode == "up" else source <= limit
        source = np.where(in_range, source, lane)
        values = by_thread(a(block, lanes), lanes, FROM_ABSENT_LANE)[lanes.ids - lane + source]
        write(block, lanes, np.where(members(block, lanes) >> source & 1, values, FROM_ABSENT_LANE))
        write_in_range(block, lanes, in_range)

    return among(members, run)


VOTES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "ballot": lambda ayes, _: ayes,
    "all": lambda ayes, voters: ayes == voters,
    "any": lambda ayes, _: ayes != 0,
    "uni": lambda ayes, voters: (ayes == 0) | (ayes == voters),
}


@instruction("vote.sync")
def vote(ins: Instruction) -> Run:
    mode = ins.choice(*VOTES)
    write = ins.write(ins.choice("b32" if mode == "ballot" else "pred"))
    opinion, members = ins.read("pred"), ins.read("b32")

    def run(block: Block, lanes: Lanes) -> None:
        voters = present(members, block, lanes)
        ayes = warp_words(lanes.where(opinion(block, lanes)))[lanes.ids // WARP] & voters
        write(block, lanes, VOTES[mode](ayes, voters))

    return among(members, run)


@instruction("match")
def match(ins: Instruction) -> Run:
    needs_all, type_ = ins.choice("any", "all") == "all", ins.choice("b32", "b64")
    ins.choice("sync")
    write, write_all_equal = ins.write_pair("b32")
    a, members = ins.read(type_), ins.read("b32")

    def run(block: Block, lanes: Lanes) -> None:
        values, everyone = a(block, lanes), present(members, block, lanes)
        equal = (warp_values(values, lanes) == values[:, None]) @ LANE_BITS & everyone
        write(block, lanes, np.where(equal == everyone, equal, 0) if needs_all else equal)
        write_all_equal(block, lanes, equal == everyone)

    return among(members, run)


@instruction("redux.sync")
def reduce(ins: Instruction) -> Run:
    operations = LOGIC | {"add": np.add, "min": np.minimum, "max": np.maximum}
    name = ins.choice(*operations)
    type_ = ins.choice("b32") if name in LOGIC else ins.choice("u32", "s32")
    write, a, members = ins.write(type_), ins.read(type_), ins.read("b32")

    def run(block: Block, lanes: Lanes) -> None:
        values = a(block, lanes)
        counted = present(members, block, lanes)[:, None] & LANE_BITS != 0
        neutral = 0 if name in ("add", "xor") else values[:, None]
        write(block, lanes, operations[name].reduce(np.where(counted, warp_values(values, lanes), neutral), axis=1))

    return among(members, run)


@instruction("elect.sync")
def elect(ins: Instruction) -> Run:
    write, write_is_leader = ins.write_pair("b32")
    members = ins.read("b32")

    def run(block: Block, lanes: Lanes) -> None:
        candidates = present(members, block, lanes)
        leader = np.bitwise_count(~candidates & candidates - 1)
        write(block, lanes, leader)
        write_is_leader(block, lanes, leader == lanes.ids % WARP)

    return among(members, run)


@instruction("activemask")
def active_mask(ins: Instruction) -> Run:
    write = ins.write(ins.choice("b32"))
    return lambda block, lanes: write(block, lanes, warp_words(lanes.mask)[lanes.ids // WARP])
