"""A block's tensor memory: its allocations, and the happens-before checks of its accesses.

As in shared memory, data moves when an instruction is issued. The agents are each warp's `tcgen05.ld`, each warp's
`tcgen05.st`, and each thread's pipeline of `tcgen05.mma` and `tcgen05.cp`.
"""

from dataclasses import dataclass

import numpy as np

from emulate.integers import ceil_div
from ptx.interpreter.block import Block, Unit
from ptx.interpreter.clocks import FENCED
from ptx.interpreter.errors import Fault, Kind
from ptx.interpreter.history import AGENT_MASK, TIME_SHIFT, pc_of, stamp
from ptx.interpreter.lanes import Lanes
from ptx.interpreter.types import WARP

LANES, COLUMNS = 128, 512
BAND = 16  # Every access covers whole bands of so many lanes, so history is kept by bands.
ALL_BANDS = slice(0, LANES // BAND)
LOADS, STORES = "a tcgen05.ld of warp {}", "a tcgen05.st of warp {}"


def lane_and_column(address: int) -> tuple[int, int]:
    return divmod(address, 1 << 16)


@dataclass(frozen=True)
class ColumnAllocation:
    columns: range
    pc: int
    thread: int


@dataclass(frozen=True)
class User:
    """Who makes an access. `agent` is None for a deallocation, which is not asynchronous."""

    threads: Lanes
    agent: int | None
    in_order: bool = False  # Whether the access follows the agent's earlier ones without a wait.


class TensorMemory(Unit):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.clocks = block.clocks
        self.data = np.zeros((LANES // BAND, BAND, COLUMNS), np.uint32)
        self.writes = np.zeros((LANES // BAND, COLUMNS), np.int64)
        self.reads: dict[int, np.ndarray] = {}  # By agent.
        self.allocations: list[ColumnAllocation] = []
        self.largest_next = COLUMNS
        self.may_allocate = True
        self.warps = ceil_div(block.threads, WARP)
        self.first_agent = {name: self.clocks.agents(name, self.warps) for name in (LOADS, STORES)}
        self.first_fenced = {name: self.clocks.agents(FENCED + name, self.warps) for name in (LOADS, STORES)}
        self.fenced_clocks: dict[int, np.ndarray] = {}  # By warp: what it knew at its last fence::after_thread_sync.

    # Who accesses it

    def warp(self, work: str, threads: Lanes) -> User:
        return User(threads, self.first_agent[work] + threads.first // WARP)

    def pipeline_agent(self, thread: Lanes) -> int:
        return self.clocks.agents(f"a tcgen05.mma or tcgen05.cp of thread {thread.first}")

    def pipeline(self, thread: Lanes) -> User:
        return User(thread, self.pipeline_agent(thread), in_order=True)

    def wait(self, work: str, lanes: Lanes) -> None:
        self.clocks.learn(lanes, self.first_agent[work] + lanes.ids // WARP, self.block.now)

    def fence_before_sync(self, lanes: Lanes) -> None:
        """Copies what the threads know of loads and stores to the fenced columns, which travel with every clock."""
        known = self.clocks.known
        for work, first in self.first_agent.items():
            fenced = self.first_fenced[work]
            known[lanes.index, fenced : fenced + self.warps] = known[lanes.index, first : first + self.warps]

    def fence_after_sync(self, lanes: Lanes) -> None:
        known = self.clocks.known
        for warp in set((lanes.ids // WARP).tolist()):
            self.fenced_clocks[warp] = known[lanes.ids[lanes.ids // WARP == warp]].max(axis=0)

    # Allocation

    def allocate(self, count: int, thread: int) -> int | None:
        """The first column, or None while there is no room. It is seeded, as other blocks may share the memory."""
        if not self.may_allocate:
            raise Fault(Kind.UNDEFINED, "the block has relinquished its right to allocate tensor memory", thread)
        if count > self.largest_next:
            raise Fault(Kind.UNDEFINED, f"{count} columns are more than an earlier {self.largest_next}", thread)
        taken = {column for allocation in self.allocations for column in allocation.columns}
        free = [start for start in range(0, COLUMNS, count) if taken.isdisjoint(range(start, start + count))]
        if not free:
            return None
        start, self.largest_next = self.block.launch.rng.choice(free), count
        self.allocations.append(ColumnAllocation(range(start, start + count), self.block.pc, thread))
        return start

    def free(self, address: int, count: int, warp: Lanes) -> None:
        columns = range(address, address + count)
        if not any(allocation.columns == columns for allocation in self.allocations):
            message = f"{count} columns at tensor-memory address {address:#x} are not an allocation"
            raise Fault(Kind.UNDEFINED, f"{message}; {self.describe_allocations()}", warp.first)
        place = ALL_BANDS, slice(columns.start, columns.stop)
        self.check(User(warp, None), place, "freeing")
        for history in (self.writes, *self.reads.values()):
            history[place] = 0
        self.allocations = [allocation for allocation in self.allocations if allocation.columns != columns]

    def describe_allocations(self) -> str:
        spans = ", ".join(f"{each.columns[0]}-{each.columns[-1]}" for each in self.allocations)
        return f"the block has columns {spans}" if spans else "the block has no columns"

    def threads_exited(self) -> None:
        if self.allocations and not self.block.scheduler.live:
            leaked = self.allocations[0]
            self.block.pc = leaked.pc
            message = f"the block has ended, and no tcgen05.dealloc has freed these {len(leaked.columns)} columns"
            raise Fault(Kind.LEAKED, message, leaked.thread)

    # Accesses, as [lanes, columns] of words

    def load(self, user: User, bands: slice, column: int, count: int) -> np.ndarray:
        place = self.place(user, bands, column, count)
        if not self.writes[place].all():
            message = f"reading {self.name(place, self.writes[place] == 0)}, which nothing has written yet"
            raise Fault(Kind.NEVER_WRITTEN, message, user.threads.first)
        self.check(user, place, "reading")
        assert user.agent is not None
        if user.agent not in self.reads:
            self.reads[user.agent] = np.zeros_like(self.writes)
        self.reads[user.agent][place] = self.stamp(user)
        return self.data[bands, :, place[1]].reshape(-1, count)

    def store(self, user: User, bands: slice, column: int, words: np.ndarray) -> None:
        place = self.place(user, bands, column, words.shape[1])
        self.check(user, place, "writing")
        self.writes[place] = self.stamp(user)
        self.data[bands, :, place[1]] = words.reshape(-1, BAND, words.shape[1])

    def stamp(self, user: User) -> np.ndarray:
        return stamp(self.block.now, self.block.pc, np.array(user.agent))

    def place(self, user: User, bands: slice, column: int, count: int) -> tuple[slice, slice]:
        left = column
        for allocation in sorted(self.allocations, key=lambda each: each.columns.start):
            left = allocation.columns.stop if left in allocation.columns else left
        if left < column + count:
            message = f"columns {column}-{column + count - 1} of tensor memory, but {self.describe_allocations()}"
            raise Fault(Kind.OUT_OF_BOUNDS, message, user.threads.first)
        return bands, slice(column, column + count)

    def name(self, place: tuple[slice, slice], chosen: np.ndarray) -> str:
        band, column = np.argwhere(chosen)[0]
        lane = BAND * range(LANES // BAND)[place[0]][band]
        return f"column {place[1].start + column} of tensor memory in lanes {lane}-{lane + BAND - 1}"

    def check(self, user: User, place: tuple[slice, slice], doing: str) -> None:
        """That the access follows the last writes and, unless it reads, all reads too."""
        known = self.clocks.known[user.threads.index].max(axis=0)  # A warp makes its accesses as one.
        histories = [(self.writes, "written")]
        if doing != "reading":
            histories += [(reads, "read") for reads in self.reads.values()]
        for history, done in histories:
            stamps = history[place]
            lowest, highest = int(stamps.min()), int(stamps.max())
            for earlier in (highest,) if lowest == highest else np.unique(stamps).tolist():
                if earlier and (lack := self.lack(user, known, earlier, doing)):
                    access = f"{doing} {self.name(place, stamps == earlier)}"
                    message = f"{access}, which was {done} by {self.clocks.describe(earlier & AGENT_MASK)}; {lack[1]}"
                    raise Fault(lack[0], message, user.threads.first, pc_of(earlier))

    def lack(self, user: User, known: np.ndarray, earlier: int, doing: str) -> tuple[Kind, str] | None:
        """What is missing for the user's access to follow an earlier one."""
        agent, time, warp = earlier & AGENT_MASK, earlier >> TIME_SHIFT, user.threads.first // WARP
        if user.in_order and agent == user.agent:
            return None
        if known[agent] < time:
            waited = self.clocks.known[:, agent].max() >= time
            lack = "another thread has waited for it, but no barrier follows" if waited else "nothing has waited for it"
            return Kind.USED_BEFORE_WAIT if doing == "reading" else Kind.STILL_IN_USE, lack
        if user.agent is None or not self.block.launch.check_proxy_fences:
            return None
        if (work := self.clocks.section_of(agent)) in self.first_agent:  # A commit has the first fence built in.
            its_warp = agent - self.first_agent[work]
            if its_warp == warp:
                return None
            agent = self.first_fenced[work] + its_warp
            if known[agent] < time:
                return Kind.MISSING_FENCE, "no tcgen05.fence::before_thread_sync lies between its wait and the barrier"
        fenced = self.fenced_clocks.get(warp, ())
        if agent >= len(fenced) or fenced[agent] < time:
            return Kind.MISSING_FENCE, "no tcgen05.fence::after_thread_sync lies between the barrier and this access"
        return None
