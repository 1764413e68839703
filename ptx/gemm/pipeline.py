"""The ring of stages in shared memory, which producers fill and consumers drain."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ptx.gemm.config import EMPTY_BARRIER, EXPERT, FULL_BARRIER, LANDED_BARRIER, TILE, GemmConfig
from ptx.gemm.scheduler import Tile
from ptx.instructions import mbarrier, tma
from ptx.instructions.memory import load_shared_4_ints, load_shared_int, store_shared_4_ints, store_shared_int
from ptx.instructions.operand_types import SWIZZLE_BYTES
from ptx.instructions.threads import from_lane, lane_index, set_registers
from ptx.language import Operation, device_function, each, int32, nothing, select, shared_memory
from ptx.static import Static


class Ring(NamedTuple):
    """Buffers that are used in turn. Each has its barriers and its tile in shared memory."""

    stages: int
    stride: int  # From one buffer to the next: bytes of shared memory, or columns of tensor memory.
    first_metadata: int
    metadata_bytes: int
    full_barrier: int = LANDED_BARRIER  # Without a fence warp, a stage is full once it has landed.


@dataclass(frozen=True)
class BarrierKind(Static):
    sleeps: bool  # Barriers that put a waiting thread to sleep came with TMA.

    @property
    def wait(self) -> Callable[[int, int], None]:
        return mbarrier.wait if self.sleeps else mbarrier.poll


class Stage(NamedTuple):
    """A place in a ring."""

    place: int
    phase: int
    ring: Ring
    barriers: BarrierKind

    @device_function
    def operands(self) -> int:
        return int32(shared_memory() + self.place * self.ring.stride)

    @device_function
    def metadata(self) -> int:
        return int32(shared_memory() + self.ring.first_metadata + self.place * self.ring.metadata_bytes)

    @device_function
    def next(self) -> "Stage":
        place = int32(self.place + 1)
        wraps = place == self.ring.stages
        return Stage(select(wraps, int32(0), place), int32(self.phase ^ wraps), self.ring, self.barriers)

    @device_function
    def landed(self) -> int:
        """The barrier that the producers and their copies arrive on."""
        return int32(self.metadata() + LANDED_BARRIER)

    @device_function
    def emptied(self) -> int:
        """The barrier that the readers arrive on."""
        return int32(self.metadata() + EMPTY_BARRIER)

    @device_function
    def wait_empty(self) -> None:
        self.barriers.wait(self.emptied(), self.phase ^ 1)

    @device_function
    def is_full(self) -> bool:
        return mbarrier.has_passed(self.metadata() + self.ring.full_barrier, self.phase)

    @device_function
    def wait_full(self) -> None:
        self.barriers.wait(self.metadata() + self.ring.full_barrier, self.phase)

    @device_function
    def release(self) -> None:
        """Says that this thread has read all it needs. racecheck would not let one lane say so for its warp."""
        mbarrier.arrive(self.emptied())

    @device_function
    def announce(self, tile: Tile) -> None:
        """Tells the consumers which tile this stage belongs to, which spares them the scheduler."""
        store_shared_4_ints(self.metadata() + TILE, (tile.rows, tile.first_row, tile.column_tile, tile.group))
        store_shared_int(self.metadata() + EXPERT, tile.expert)

    @device_function
    def wait_for_tile(self) -> Tile:
        self.wait_full()
        rows, first_row, column_tile, group = load_shared_4_ints(self.metadata() + TILE)
        expert = load_shared_int(self.metadata() + EXPERT)
        # The shuffles keep the consumers' loops, and so their descriptors, in uniform registers.
        rows, expert, group = each(from_lane, (rows, expert, group), 0)
        return Tile(rows, first_row, column_tile, expert, group, False, False, int32(0), int32(0))


def operand_ring(config: GemmConfig) -> Ring:
    shared = config.shared
    full_barrier = FULL_BARRIER if config.async_reads else LANDED_BARRIER
    return Ring(shared.stages, shared.operand_bytes, shared.first_metadata, shared.metadata_bytes, full_barrier)


def first_stage_of(ring: Ring, config: GemmConfig) -> Callable[[], Stage]:
    sizes = tuple(ring)
    barriers = BarrierKind(sleeps=config.target.has_tma)

    @device_function
    def first_stage() -> Stage:
        return Stage(int32(0), int32(0), Ring(*each(int32, sizes)), barriers)

    return first_stage


@device_function
def open_ring(stage: Stage, producers: int, readers: int, relays: int) -> None:
    """Sets up the barriers for so many arrivals, a stage to a lane."""
    if lane_index() < stage.ring.stages:
        metadata = stage.metadata() + lane_index() * stage.ring.metadata_bytes
        mbarrier.initialize(metadata + LANDED_BARRIER, producers)
        mbarrier.initialize(metadata + FULL_BARRIER, relays)
        mbarrier.initialize(metadata + EMPTY_BARRIER, readers)


@device_function
def pass_over(stage: Stage, bytes_left: int) -> Stage:
    """Releases a tile's stages of one k-block, for a warp whose rows the tile does not reach."""
    while bytes_left > 0:
        stage.wait_full()
        stage.release()
        stage = stage.next()
        bytes_left = int32(bytes_left - SWIZZLE_BYTES)
    return stage


def stage_relay(prepare: Callable[[Stage, int], int] | None = None) -> Callable[[Stage, int], None]:
    """`relay(stage, turn)` hands each stage to the consumers once it has landed, until one ends the work.

    The tensor cores may read what threads wrote only after a proxy fence. It is slow, so spare threads take it.
    They may first do `turn = prepare(stage, turn)`.
    """
    prepares, first_step = prepare is not None, prepare or nothing

    @device_function
    def relay(stage: Stage, turn: int) -> None:
        rows = int32(1)
        while rows > 0:
            stage.barriers.wait(stage.landed(), stage.phase)
            rows = load_shared_int(stage.metadata() + TILE)
            if prepares and rows > 0:
                turn = first_step(stage, turn)
            tma.fence_async_proxy()
            mbarrier.arrive(stage.metadata() + FULL_BARRIER)
            stage = stage.next()

    return relay


def register_handoff(config: GemmConfig) -> tuple[Operation, Operation]:
    """`take()` is for the consumers, and `give()` for all other warps."""
    if config.warps.registers is None:
        return nothing, nothing
    consumer, other = config.warps.registers
    return set_registers("inc", consumer), set_registers("dec", other)
