"""The tile scheduler. It finds a persistent block's tiles from the groups alone, so the host never waits for them.

Tiles are numbered by group, then by column, then by row, so that blocks that run together share weights in L2.
A tall group is cut into sweeps of rows, so that they share tokens too.

Block b starts with tile b. Given a counter, blocks then take the next as they come free, which keeps neighbouring tiles
together in time. Without, tiles are dealt backwards, then forwards, and so on: where full ones alternate with short
ones, each block gets both. A whole warp runs the scheduler, and looks at 32 groups at a time.

A cluster of two counts as one block, whose tile is two columns wide. `_share_out` gives each block its part.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ptx.gemm.arguments import Groups
from ptx.gemm.tables import read_index
from ptx.instructions.arithmetic import larger, lowest_bit, quotient, smaller
from ptx.instructions.memory import load_int, load_int_if
from ptx.instructions.threads import WARP, ballot, block_count, block_index, from_lane, lane_index, running_total
from ptx.language import device_function, int32, select
from ptx.static import Static

_SWEEP_TILES = 16  # More row tiles' tokens would not stay in L2 from one column to the next.


@dataclass(frozen=True)
class ClusterShape(Static):
    rank_bits: int  # Of a block's index.


ONE_BLOCK, TWO_BLOCKS = ClusterShape(0), ClusterShape(1)


class Tile(NamedTuple):
    rows: int  # 0 after a block's last tile.
    first_row: int
    column_tile: int
    expert: int  # Groups that cut K have none, and announce the length of their K here.
    group: int
    alone: bool  # Whether no other tile of the group reads these weights.
    shares_weights: bool  # Whether the cluster's other block needs them at the same time.
    # The range of K, in bytes of a token. The scheduler leaves it empty, and the ragged axis fills it in.
    k_start: int
    k_end: int

    @device_function
    def k_bytes(self) -> int:
        return int32(self.k_end - self.k_start)


@device_function
def _read_group(groups: Groups, group: int) -> tuple[int, int, int]:
    """A group's expert, first row and number of rows."""
    expert = first_row = rows = int32(0)
    if group < groups.total:
        if groups.offsets != 0:
            address = groups.offsets + group * groups.offset_stride
            start = load_int(address)
            end = load_int(address + groups.offset_stride)
            # Offsets on the GPU cannot be checked without a wait, so bad ones must stay in bounds.
            expert = group
            first_row = smaller(larger(start, 0), groups.rows)
            rows = int32(smaller(larger(end, first_row), groups.rows) - first_row)
            rows = select((rows >= groups.least_rows) & (rows <= groups.most_rows), rows, 0)
        elif groups.ids.address != 0:
            token = quotient(group, groups.ids.width)
            expert = read_index(groups.ids, token, group - token * groups.ids.width)
            first_row = group
            rows = int32(expert >= 0)
        else:
            rows = groups.rows
    return expert, first_row, rows


@device_function
def filled_rows(groups: Groups) -> int:
    """No row from this one on is in a group."""
    return load_int_if(groups.rows, groups.offsets + groups.total * groups.offset_stride, groups.offsets != 0)


@device_function
def has_expert(groups: Groups, row: int) -> bool:
    """Whether a GEMM writes one of the filled rows, given offsets that start from 0."""
    return groups.ids.address == 0 or _read_group(groups, row)[0] >= 0


@device_function
def _locate(number: int, row_tiles: int, column_tiles: int) -> tuple[int, int]:
    """The row and column of a group's tile. Sweeps are of even height, and each crosses all columns."""
    above = int32(0)
    if row_tiles > _SWEEP_TILES:
        height = int32(quotient(row_tiles - 1, quotient(row_tiles + _SWEEP_TILES - 1, _SWEEP_TILES)) + 1)
        above = int32(quotient(number, height * column_tiles) * height)
        number = int32(number - above * column_tiles)
        row_tiles = smaller(height, row_tiles - above)
    column = quotient(number, row_tiles)
    return int32(above + number - column * row_tiles), column


@device_function
def _share_out(row_tile: int, column_pair: int, group_rows: int, tile_rows: int) -> tuple[int, int, bool]:
    """This block's row and column in its cluster's tile, and whether the two share their weights.

    Of two rows by two columns, a cluster takes one column. Where a row has no partner that takes as long, as a tile
    that is at most half full does not, the cluster takes that row.
    """
    rank = block_index() & 1
    shares = row_tile < quotient(group_rows + tile_rows // 2 - 1, tile_rows) & ~1
    row = select(shares, int32(row_tile & ~1 | rank), row_tile)
    return row, int32(2 * column_pair + select(shares, row_tile & 1, rank)), shares


class Schedule(NamedTuple):
    cluster: ClusterShape
    tile_rows: int
    row_step: int  # If it is less, a group's tiles are of about equal height, a multiple of this.
    column_tiles: int
    next_tile: int
    next_group: int  # The first group beyond the 32 that the lanes hold.
    # Each lane's group:
    end_tile: int
    expert: int
    first_row: int
    rows: int

    @device_function
    def advance(self, groups: Groups) -> tuple["Schedule", Tile]:
        cluster, tile_rows, row_step, column_tiles, number, next_group, end_tile, expert, first_row, rows = self
        while from_lane(end_tile, WARP - 1) <= number and next_group < groups.total:
            expert, first_row, rows = _read_group(groups, int32(next_group + lane_index()))
            tiles = int32(quotient(rows + tile_rows - 1, tile_rows) * column_tiles)
            end_tile = int32(from_lane(end_tile, WARP - 1) + running_total(tiles))
            next_group = int32(next_group + WARP)

        owner = lowest_bit(ballot(number < end_tile))
        group_rows = select(owner >= 0, from_lane(rows, owner), 0)
        row_tiles = larger(quotient(group_rows + tile_rows - 1, tile_rows), 1)
        within = int32(number - from_lane(end_tile, owner) + row_tiles * column_tiles)
        row_tile, column_tile = _locate(within, row_tiles, column_tiles)
        shares = False
        if cluster.rank_bits:
            row_tile, column_tile, shares = _share_out(row_tile, column_tile, group_rows, tile_rows)
        height = tile_rows
        if row_step < tile_rows:
            height = int32(quotient(group_rows + row_tiles * row_step - 1, row_tiles * row_step) * row_step)
        skipped = int32(row_tile * height)
        tile = Tile(
            smaller(group_rows - skipped, height),
            int32(from_lane(first_row, owner) + skipped),
            column_tile,
            from_lane(expert, owner),
            int32(next_group - WARP + owner),
            row_tiles == 1 + shares,
            shares,
            int32(0),
            int32(0),
        )
        blocks = int32(block_count() >> cluster.rank_bits)
        number = int32(2 * (quotient(number, blocks) + 1) * blocks - 1 - number)
        return Schedule(*self[:4], number, next_group, end_tile, expert, first_row, rows), tile

    @device_function
    def with_ticket(self, ticket: int) -> "Schedule":
        """Goes on with the tile that the counter gave."""
        return Schedule(*self[:4], int32((block_count() >> self.cluster.rank_bits) + ticket), *self[5:])


@device_function
def start_schedule(tile_rows: int, row_step: int, column_tiles: int, cluster: ClusterShape) -> Schedule:
    """Pairs need an even number of column tiles."""
    zero = int32(0)
    sizes = int32(tile_rows), int32(row_step), int32(column_tiles >> cluster.rank_bits)
    return Schedule(cluster, *sizes, int32(block_index() >> cluster.rank_bits), zero, zero, zero, zero, zero)
