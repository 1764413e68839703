"""The ring of stages in shared memory, which producers fill and consumers drain."""

from typing import NamedTuple

from ptx.gemm.scheduler import Tile
from ptx.gemm.tiling import EMPTY_BARRIER, EXPERT, FULL_BARRIER, HEADER, LANDED_BARRIER, SLICE_BYTES
from ptx.instructions import mbarrier, tma
from ptx.instructions.memory import load_shared_4_ints, load_shared_int, store_shared_4_ints, store_shared_int
from ptx.instructions.threads import from_lane, lane_index
from ptx.language import device_function, int32, select, shared_memory


class Stage(NamedTuple):
    """A place in the ring. Only the first two fields change, so the compiler folds the others away."""

    place: int
    phase: int
    stages: int
    operand_bytes: int
    first_side: int
    side_bytes: int
    full_barrier: int  # Where nothing relays, a stage is full once it has landed.

    @device_function
    def operands(self) -> int:
        return int32(shared_memory() + self.place * self.operand_bytes)

    @device_function
    def side(self) -> int:
        return int32(shared_memory() + self.first_side + self.place * self.side_bytes)

    @device_function
    def next(self) -> "Stage":
        place = int32(self.place + 1)
        wraps = place == self.stages
        return Stage(select(wraps, int32(0), place), int32(self.phase ^ wraps), *self[2:])

    @device_function
    def landed(self) -> int:
        """The barrier that the producers and their copies arrive on."""
        return int32(self.side() + LANDED_BARRIER)

    @device_function
    def emptied(self) -> int:
        """The barrier that the readers arrive on."""
        return int32(self.side() + EMPTY_BARRIER)

    @device_function
    def wait_empty(self) -> None:
        mbarrier.wait(self.emptied(), self.phase ^ 1)

    @device_function
    def is_full(self) -> bool:
        return mbarrier.has_passed(self.side() + self.full_barrier, self.phase)

    @device_function
    def wait_full(self) -> None:
        mbarrier.wait(self.side() + self.full_barrier, self.phase)

    @device_function
    def release(self) -> None:
        """Says that this thread has read all it needs. racecheck would not let one lane say so for its warp."""
        mbarrier.arrive(self.emptied())

    @device_function
    def announce(self, tile: Tile) -> None:
        """Tells the consumers which tile this stage belongs to, which spares them the scheduler."""
        store_shared_4_ints(self.side() + HEADER, (tile.rows, tile.first_row, tile.column_tile, tile.group))
        store_shared_int(self.side() + EXPERT, tile.expert)

    @device_function
    def wait_for_tile(self) -> Tile:
        self.wait_full()
        rows, first_row, column_tile, group = load_shared_4_ints(self.side() + HEADER)
        expert = load_shared_int(self.side() + EXPERT)
        # The shuffles keep the consumers' loops, and so their descriptors, in uniform registers.
        return Tile(from_lane(rows, 0), first_row, column_tile, expert, from_lane(group, 0), False)


@device_function
def open_ring(stage: Stage, producers: int, readers: int) -> None:
    """Sets up the barriers, a stage to a lane."""
    if lane_index() < stage.stages:
        side = stage.side() + lane_index() * stage.side_bytes
        mbarrier.initialize(side + LANDED_BARRIER, producers)
        mbarrier.initialize(side + FULL_BARRIER, 1)
        mbarrier.initialize(side + EMPTY_BARRIER, readers)


@device_function
def pass_over(stage: Stage, bytes_left: int) -> Stage:
    """Releases a tile's stages of one slice, for a warp whose rows the tile does not reach."""
    while bytes_left > 0:
        stage.wait_full()
        stage.release()
        stage, bytes_left = stage.next(), int32(bytes_left - SLICE_BYTES)
    return stage


@device_function
def relay(stage: Stage) -> None:
    """Hands each stage to the consumers once it has landed, until one ends the work.

    The tensor cores may read what `cp.async` wrote only after a proxy fence. It is slow, so a spare thread takes it.
    """
    rows = int32(1)
    while rows > 0:
        mbarrier.wait(stage.landed(), stage.phase)
        rows = load_shared_int(stage.side() + HEADER)
        tma.fence_async_proxy()
        mbarrier.arrive(stage.side() + FULL_BARRIER)
        stage = stage.next()
