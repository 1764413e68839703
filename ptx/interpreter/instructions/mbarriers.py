"""mbarriers: phases, arrival counts and byte counts."""

from collections.abc import Callable, Iterator

import numpy as np

from ptx.interpreter.block import Block, Read, Run, Unit
from ptx.interpreter.clocks import NOTHING, join
from ptx.interpreter.decoder import Instruction, instruction
from ptx.interpreter.errors import Fault, Kind
from ptx.interpreter.instructions.spaces import SHARED, state_space
from ptx.interpreter.lanes import Lanes, lanes_of
from ptx.interpreter.memory import WINDOWS, check_alignment, check_bounds
from ptx.interpreter.shared import SHARED_START

MBARRIER_BYTES = 8
LARGEST_COUNT = 2**20 - 1
# A wait may time out on a GPU, and a kernel may then do something else. After so many in vain it is a deadlock.
MOST_TIMEOUTS = 100


class Mbarrier:
    def __init__(self, owner: "Mbarriers", address: int, count: int) -> None:
        self.owner = owner
        self.address = address
        self.stamp = owner.block.shared.last_write(address)  # Of its init.
        self.expected = self.pending = count
        self.pending_bytes = 0
        self.phase = 0
        self.arrivals = self.completed = NOTHING  # Clocks: of all arrivals so far, and of those in completed phases.

    def __str__(self) -> str:
        return f"the mbarrier at shared address {self.address:#x}"

    def describe_wait(self) -> str:
        arrived = f"{self.expected - self.pending} of {self.expected} arrivals and {self.pending_bytes} bytes to come"
        return f"waiting for phase {self.phase} of {self}, which has {arrived}"

    def arrive_singly(self, arrivals: int, clock: np.ndarray) -> None:
        """Arrivals of several threads, which may fall into different phases."""
        while arrivals:
            in_this_phase = min(arrivals, self.pending or 1)
            self.update(in_this_phase, clock=clock)
            arrivals -= in_this_phase

    def update(self, arrivals: int = 0, expected_bytes: int = 0, clock: np.ndarray | None = None) -> None:
        """Counts arrivals, and bytes that are announced or, if negative, have come."""
        if clock is not None:
            self.arrivals = join(self.arrivals, clock)
        self.pending -= arrivals
        self.pending_bytes += expected_bytes
        if self.pending < 0:
            raise Fault(Kind.UNDEFINED, f"more than the {self.expected} arrivals of a phase have come to {self}")
        if abs(self.pending_bytes) > LARGEST_COUNT:
            raise Fault(Kind.UNDEFINED, f"{self} cannot count {self.pending_bytes} bytes")
        self.owner.timeouts = 0
        if self.pending == 0 and self.pending_bytes == 0:
            self.phase += 1
            self.pending, self.completed = self.expected, self.arrivals
            self.owner.block.scheduler.retry(self)


class Mbarriers(Unit):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.by_address: dict[int, Mbarrier] = {}
        self.timeouts = 0

    def find(self, address: int, lanes: Lanes) -> Mbarrier:
        shared, barrier = self.block.shared, self.by_address.get(address)
        if barrier is None:
            addresses = np.array([address])
            check_alignment("shared", addresses, MBARRIER_BYTES, lanes.ids)
            check_bounds("shared", addresses, MBARRIER_BYTES, SHARED_START, shared.end, lanes.ids)
            raise Fault(
                Kind.NEVER_WRITTEN, f"no mbarrier has been initialised at shared address {address:#x}", lanes.first
            )
        shared.check_unchanged(address, MBARRIER_BYTES, barrier.stamp, lanes, str(barrier))
        return barrier

    def each(self, addresses: np.ndarray, lanes: Lanes) -> Iterator[tuple[Mbarrier, Lanes]]:
        """The mbarriers that the lanes address, each with its lanes."""
        for address in sorted(set(addresses.tolist())):
            its_lanes = lanes_of(lanes.where(addresses == address))
            yield self.find(address, its_lanes), its_lanes

    def stalled(self) -> bool:
        self.timeouts += 1
        if self.timeouts > MOST_TIMEOUTS:
            return False
        return any([self.block.scheduler.resume(barrier) for barrier in self.by_address.values()])


def mbarrier_form(ins: Instruction, *orderings: str) -> tuple[str | None, bool]:
    """The state space, and whether the operation orders memory."""
    ins.choice("b64")
    ordering = ins.option(*orderings)
    if orderings:
        ins.option("cta", "cluster")
    return state_space(ins, *SHARED), ordering != "relaxed"


def shared_address(ins: Instruction, space: str | None) -> Read:
    address = ins.address(space)
    return address if space else lambda block, lanes: address(block, lanes) - WINDOWS["shared"]


def for_each_barrier(address: Read, action: Callable[[Block, Mbarrier, Lanes], int | None]) -> Run:
    def run(block: Block, lanes: Lanes) -> int:
        barriers = block.unit(Mbarriers).each(address(block, lanes), lanes)
        return sum(action(block, barrier, its_lanes) or 0 for barrier, its_lanes in barriers)

    return run


@instruction("mbarrier.init")
def initialise(ins: Instruction) -> Run:
    address, count = shared_address(ins, mbarrier_form(ins)[0]), ins.read("u32")

    def run(block: Block, lanes: Lanes) -> None:
        barriers, addresses, counts = block.unit(Mbarriers), address(block, lanes), count(block, lanes)
        if counts.min() < 1 or counts.max() > LARGEST_COUNT:
            raise Fault(Kind.UNDEFINED, f"an mbarrier's count must be from 1 to {LARGEST_COUNT}", lanes.first)
        block.shared.store(block.access(addresses, lanes.ids), counts.astype(np.uint64)[:, None].view(np.uint8))
        for at, expected in zip(addresses.tolist(), counts.tolist(), strict=True):
            barriers.by_address[at] = Mbarrier(barriers, at, expected)

    return run


@instruction("mbarrier.inval")
def invalidate(ins: Instruction) -> Run:
    address = shared_address(ins, mbarrier_form(ins)[0])

    def run(block: Block, lanes: Lanes) -> None:
        for at in address(block, lanes).tolist():
            block.unit(Mbarriers).by_address.pop(at, None)

    return run


@instruction("mbarrier.expect_tx", "mbarrier.complete_tx")
def count_bytes(ins: Instruction) -> Run:
    address, nbytes = shared_address(ins, mbarrier_form(ins, "relaxed")[0]), ins.read("u32")
    sign = 1 if ins.opcode == "mbarrier.expect_tx" else -1
    return for_each_barrier(
        address, lambda block, barrier, lanes: barrier.update(expected_bytes=sign * int(nbytes(block, lanes).sum()))
    )


@instruction("mbarrier.arrive", "mbarrier.arrive_drop")
def arrive(ins: Instruction) -> Run:
    expects, drops = ins.flag("expect_tx"), ins.opcode.endswith("drop")
    space, releases = mbarrier_form(ins, "release", "relaxed")
    write_state, address = ins.write("b64"), shared_address(ins, space)
    nbytes = ins.read("u32") if expects else ins.read_constant(0, "u32")
    count = ins.read("u32") if ins.operands and not expects else ins.read_constant(1, "u32")

    def arrive_at(block: Block, barrier: Mbarrier, lanes: Lanes) -> None:
        arrivals, expected_bytes = int(count(block, lanes).sum()), int(nbytes(block, lanes).sum())
        if arrivals > barrier.pending and lanes.count > 1:  # They may belong to different phases.
            for thread in lanes.ids.tolist():
                arrive_at(block, barrier, lanes_of(1 << thread))
            return
        write_state(block, lanes, np.array(barrier.phase))
        barrier.expected -= arrivals if drops else 0
        barrier.update(arrivals, expected_bytes, block.clocks.release(lanes, block.now) if releases else None)

    return for_each_barrier(address, arrive_at)


@instruction("mbarrier.try_wait", "mbarrier.test_wait")
def wait(ins: Instruction) -> Run:
    """Both forms suspend the thread until the phase completes, or until nothing else can run."""
    phase_type = "u32" if ins.flag("parity") else "b64"
    space, acquires = mbarrier_form(ins, "acquire", "relaxed")
    write, address, phase = ins.write("pred"), shared_address(ins, space), ins.read(phase_type)
    if ins.operands and ins.opcode == "mbarrier.try_wait":
        ins.read("u32")  # The time limit.

    def wait_at(block: Block, barrier: Mbarrier, lanes: Lanes) -> int:
        complete = phase(block, lanes) & 1 != barrier.phase & 1
        write(block, lanes, complete)
        passing = lanes.where(complete)
        if passing and acquires:
            block.clocks.acquire(lanes_of(passing), barrier.completed)
        block.scheduler.park(barrier, block.pc, lanes.mask & ~passing, barrier.describe_wait)
        return lanes.mask & ~passing

    return for_each_barrier(address, wait_at)
