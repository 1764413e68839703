"""Runs one block of a launch, and words the report if it faults."""

import random
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from ptx.interpreter.caveats import Caveat
from ptx.interpreter.clocks import Clocks
from ptx.interpreter.errors import Fault, KernelFault, Kind
from ptx.interpreter.history import stamp
from ptx.interpreter.lanes import Lanes, first_thread, lanes_of, name_threads
from ptx.interpreter.loads import LoadWaits
from ptx.interpreter.memory import LocalMemory, StateSpace
from ptx.interpreter.program import DecodedKernel
from ptx.interpreter.registers import SPECIAL_REGISTERS, Geometry, RegisterFile
from ptx.interpreter.scheduler import Scheduler
from ptx.interpreter.shared import SHARED_START, Access, SharedMemory
from ptx.interpreter.syntax import Step
from ptx.interpreter.types import WARP

T = TypeVar("T")

MOST_LOOPS_IN_A_TURN = 64


@dataclass(frozen=True)
class Grid:
    """What the blocks of a launch have in common."""

    program: DecodedKernel
    geometry: Geometry
    memories: dict[str, StateSpace]  # Global, param and const.
    registers: RegisterFile
    rng: random.Random
    max_steps: int
    check_proxy_fences: bool
    caveats_met: set[tuple[Caveat, str]] = field(default_factory=set)  # With the opcode.


class Unit:
    """State that a family of instructions keeps for a block, such as its mbarriers. Made on first use."""

    def __init__(self, block: "Block") -> None:
        self.block = block

    def threads_exited(self) -> None:
        """Called after any thread exits."""

    def stalled(self) -> bool:
        """Called when nothing can run. Returns whether the unit has let a thread go on."""
        return False


class Block:
    def __init__(self, launch: Grid, index: tuple[int, ...]) -> None:
        self.launch = launch
        self.program = launch.program
        self.index = index
        self.threads = launch.geometry.threads
        self.shared_end = self.program.layout.dynamic_start + launch.geometry.shared_bytes
        self.registers = launch.registers
        self.scheduler = Scheduler(self.threads, launch.rng)
        self.load_waits = LoadWaits(self.program.load_uses)
        self.units: dict[type, Any] = {}
        self.all_threads = (1 << self.threads) - 1
        self.has_shared_memory = self.shared_end > SHARED_START
        self.pc = self.thread = 0  # Whom to blame, unless a fault says.
        self.now = 0
        # Checks the registers of each instruction while asynchronous work holds some of them.
        self.register_watch: Callable[[Step, Lanes], None] | None = None
        for name, row in self.program.special_rows.items():
            self.registers["b32"][row] = SPECIAL_REGISTERS[name](launch.geometry, index)

    @cached_property
    def clocks(self) -> Clocks:
        return Clocks(self.threads)

    @cached_property
    def shared(self) -> SharedMemory:
        return SharedMemory(self.shared_end, self.clocks, self.load_waits, self.launch.check_proxy_fences)

    @cached_property
    def local(self) -> LocalMemory:
        return LocalMemory(self.threads, self.program.layout.sizes["local"])

    def unit(self, kind: Callable[["Block"], T]) -> T:
        assert isinstance(kind, type)
        if kind not in self.units:
            self.units[kind] = kind(self)
        return self.units[kind]

    def access(self, addresses: np.ndarray, threads: np.ndarray, strong: bool = False, first_agent: int = 0) -> Access:
        """The current instruction's access to shared memory, in the generic proxy."""
        return Access(addresses, threads, stamp(self.now, self.pc, threads + first_agent), strong)

    def async_access(self, addresses: np.ndarray, issuers: Lanes, agent: int, time: int) -> Access:
        threads, agents = np.full(len(addresses), issuers.first), np.full(len(addresses), agent)
        return Access(addresses, threads, stamp(time, self.pc, agents), async_issuers=issuers)

    def later(self, finish: Callable[[], None], thread: int, queue: Hashable = None) -> None:
        """Has asynchronous work of the current instruction end at some later time, after the rest of its queue."""
        pc = self.pc

        def finish_as_issuer() -> None:
            self.pc, self.thread = pc, thread
            self.now += 1
            finish()

        self.scheduler.in_flight.setdefault(queue or finish, deque()).append(finish_as_issuer)

    def exit(self, mask: int) -> None:
        self.scheduler.live &= ~mask
        for unit in list(self.units.values()):
            unit.threads_exited()

    def run(self) -> None:
        scheduler = self.scheduler
        try:
            while scheduler.live or scheduler.in_flight:
                scheduler.finish_some_work()
                if scheduler.ready:
                    self.take_turn(scheduler.choose_threads())
                elif scheduler.live and not any(unit.stalled() for unit in self.units.values()):
                    raise self.deadlock()
        except Fault as fault:
            raise self.report(fault) from None

    def take_turn(self, chosen: int) -> None:
        loops = self.scheduler.rng.randint(1, MOST_LOOPS_IN_A_TURN)
        while loops and (group := self.scheduler.take_lowest(chosen)):
            pc, mask = group
            loops -= pc <= self.pc
            self.run_together(pc, lanes_of(mask), chosen)

    def run_together(self, pc: int, lanes: Lanes, chosen: int) -> None:
        """Runs threads until some of them leave the straight path, or they meet others that can join them."""
        steps, ready = self.program.steps, self.scheduler.ready
        awaited_loads = self.program.load_uses.awaited
        while True:
            step = steps[pc]
            self.pc = pc
            self.now += 1
            if pc in awaited_loads:  # A false guard does not spare the wait for an operand.
                self.load_waits.note(self.now, pc, lanes.mask)
            active = lanes.mask if step.guard is None else lanes.where(step.guard(self, lanes))
            gone = None
            if active:
                running = lanes if active == lanes.mask else lanes_of(active)
                self.thread = running.first
                if self.register_watch:
                    self.register_watch(step, running)
                gone = step.run(self, running)
            pc += 1
            if gone or (pc in ready and ready[pc] & chosen):
                break
        self.scheduler.goto(pc, lanes.mask & ~(gone or 0))
        if self.now > self.launch.max_steps:
            message = f"the block has run over max_steps = {self.launch.max_steps} instructions: an endless loop?"
            raise Fault(Kind.STEP_LIMIT, message + self.list_waits())

    def list_waits(self) -> str:
        return "".join(
            f"\n  {name_threads(wait.mask)}: {wait.reason()}\n{self.program.describe(pc, '    ')}"
            for waits in self.scheduler.waiting.values()
            for pc, wait in waits.items()
        )

    def deadlock(self) -> Fault:
        self.pc, wait = next(iter(next(iter(self.scheduler.waiting.values())).items()))
        exited = self.all_threads & ~self.scheduler.live
        message = "no thread can go on" + self.list_waits() + (f"\n  {name_threads(exited)}: exited" if exited else "")
        return Fault(Kind.DEADLOCK, message, first_thread(wait.mask))

    def report(self, fault: Fault) -> KernelFault:
        thread = self.thread if fault.thread is None else fault.thread
        lines = [
            f"{fault.kind}: {fault.message}",
            f"in block {self.index}, warp {thread // WARP} (thread {thread}) of {self.program.kernel.name[:80]}",
            self.program.describe(self.pc, "  "),
        ]
        if fault.earlier_pc is not None:
            lines += ["the other access:", self.program.describe(fault.earlier_pc, "  ")]
        line = self.program.steps[self.pc].statement.line
        return KernelFault("\n".join(lines), fault.kind, self.index, thread // WARP, line)


Read = Callable[[Block, Lanes], np.ndarray]
Write = Callable[[Block, Lanes, np.ndarray], None]
# Returns the mask of any lanes that do not go on to the next instruction, having jumped, parked or exited.
Run = Callable[[Block, Lanes], int | None]


def no_effect(block: Block, lanes: Lanes) -> None:
    pass
