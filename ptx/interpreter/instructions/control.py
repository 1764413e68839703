"""Branches, exits, and the instructions that only steer speed."""

from ptx.interpreter.block import Block, Run, Unit, no_effect
from ptx.interpreter.decoder import Instruction, instruction
from ptx.interpreter.errors import Fault, Kind
from ptx.interpreter.instructions.collectives import aligned
from ptx.interpreter.lanes import Lanes, teams
from ptx.interpreter.syntax import BranchTargets
from ptx.interpreter.types import WARP, WARPGROUP


@instruction("bra")
def branch(ins: Instruction) -> Run:
    ins.flag("uni")
    target = ins.label()

    def run(block: Block, lanes: Lanes) -> int:
        block.scheduler.goto(target, lanes.mask)
        return lanes.mask

    return run


@instruction("brx.idx")
def branch_by_index(ins: Instruction) -> Run:
    ins.flag("uni")
    index = ins.read("u32")
    if not isinstance(table := ins.symbol(ins.operand()), BranchTargets):
        raise ins.error("needs the label of a .branchtargets")
    targets = [ins.label(name) for name in table.labels]

    def run(block: Block, lanes: Lanes) -> int:
        indices = index(block, lanes)
        if indices.max() >= len(targets):
            message = f"the index {indices.max()} is past the {len(targets)} branch targets"
            raise Fault(Kind.UNDEFINED, message, int(lanes.ids[indices.argmax()]))
        for chosen in sorted(set(indices.tolist())):
            block.scheduler.goto(targets[chosen], lanes.where(indices == chosen))
        return lanes.mask

    return run


@instruction("exit", "ret")
def leave(ins: Instruction) -> Run:
    ins.flag("uni")

    def run(block: Block, lanes: Lanes) -> int:
        block.exit(lanes.mask)
        return lanes.mask

    return run


@instruction("trap")
def trap(ins: Instruction) -> Run:
    def run(block: Block, lanes: Lanes) -> None:
        raise Fault(Kind.TRAP, "the kernel aborted itself", lanes.first)

    return run


@instruction("nanosleep")
def sleep(ins: Instruction) -> Run:
    ins.read(ins.choice("u32"))
    return no_effect


@instruction("griddepcontrol")
def grid_dependency(ins: Instruction) -> Run:
    """Launches run one after another."""
    ins.choice("wait", "launch_dependents")
    return no_effect


class RegisterLimits(Unit):
    """The warps of a warpgroup must all come to a `setmaxnreg`. Triton's come to different ones."""

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.arrived = 0

    def arrive(self, lanes: Lanes) -> int:
        scheduler = self.block.scheduler
        self.arrived |= lanes.mask
        scheduler.park(RegisterLimits, self.block.pc, lanes.mask, lambda: "waiting for the rest of the warpgroup")
        for warpgroup in teams(lanes.mask, WARPGROUP):
            if not warpgroup & ~self.arrived:
                self.arrived &= ~scheduler.resume(RegisterLimits, warpgroup)
        return lanes.mask


@instruction("setmaxnreg")
def set_register_limit(ins: Instruction) -> Run:
    ins.choice("inc", "dec")
    ins.choice("u32")
    ins.immediate(*range(24, 257, 8))
    return aligned(ins, lambda block, lanes: block.unit(RegisterLimits).arrive(lanes), WARP)
