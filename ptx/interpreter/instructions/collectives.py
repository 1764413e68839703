"""What `.sync` means: an instruction runs only when all the threads that it names have come to it."""

from collections.abc import Callable

import numpy as np

from ptx.interpreter.block import Block, Read, Run, Unit
from ptx.interpreter.decoder import Instruction
from ptx.interpreter.errors import Fault, Kind
from ptx.interpreter.lanes import Lanes, first_thread, lanes_of, name_threads, teams, warp_words
from ptx.interpreter.types import WARP


class Gatherings(Unit):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.pcs: set[int] = set()

    def threads_exited(self) -> None:
        for pc in sorted(self.pcs):  # Nobody waits for a thread that has exited.
            self.block.scheduler.retry((Gatherings, pc))
        self.pcs.clear()


def gathered(run: Run, complete: Callable[[Block, Lanes], int], company: str) -> Run:
    """`complete` picks, from the threads that have come, those whose company is all there."""

    def gather(block: Block, lanes: Lanes) -> int | None:
        pc, scheduler = block.pc, block.scheduler
        event = Gatherings, pc
        arrived = lanes.mask | scheduler.unpark(event).get(pc, 0)
        running = complete(block, lanes_of(arrived))
        if running == arrived == lanes.mask:
            return run(block, lanes)
        block.unit(Gatherings).pcs.add(pc)
        scheduler.park(event, pc, arrived & ~running, lambda: f"waiting for the rest of the {company}")
        if running:
            scheduler.goto(pc + 1, running & ~(run(block, lanes_of(running)) or 0))
        return lanes.mask

    return gather


def aligned(ins: Instruction, run: Run, size: int) -> Run:
    """For `.sync.aligned`, which every thread of a warp or warpgroup must run."""
    ins.choice("sync")
    ins.choice("aligned")
    company = "warp" if size == WARP else "warpgroup"

    def complete(block: Block, arrived: Lanes) -> int:
        whole = 0
        for team in teams(arrived.mask, size):
            if absent := team & ~block.scheduler.live:
                message = f"this needs a whole {company}, but {name_threads(absent)} exited or never existed"
                raise Fault(Kind.UNDEFINED, message, first_thread(team & arrived.mask))
            whole |= team if team & arrived.mask == team else 0
        return whole

    return gathered(run, complete, company)


def uniform(values: np.ndarray, name: str, team: Lanes) -> int:
    """An operand that all threads of a warp or warpgroup must agree on."""
    if np.count_nonzero(values != values[0]):
        raise Fault(Kind.UNDEFINED, f"{name} differs between the threads of {name_threads(team.mask)}", team.first)
    return int(values[0])


def with_all_members(block: Block, arrived: Lanes, members: np.ndarray) -> int:
    """Those of the threads for which every live thread in their member mask has arrived too."""
    if arrived.whole_warps and not np.count_nonzero(~members):
        return arrived.mask
    if np.count_nonzero(outside := ~members >> arrived.ids % WARP & 1):
        raise Fault(Kind.UNDEFINED, "the thread is not in its own member mask", int(arrived.ids[outside.argmax()]))
    missing = warp_words(block.scheduler.live & ~arrived.mask)
    return arrived.where(members & missing[arrived.ids // WARP] == 0)


def among(members: Read, run: Run) -> Run:
    """For `.sync` with a member mask."""
    return gathered(
        run, lambda block, arrived: with_all_members(block, arrived, members(block, arrived)), "member mask"
    )
