"""Stores a wide tile's 16-bit results through shared memory and TMA, so that the next tile need not wait for them.

Each warp works by itself. Its buffer holds its 16 rows of one panel, as two swizzled boxes.
"""

from collections.abc import Callable

from ptx.gemm.arguments import MappedResults, Results, Weights
from ptx.gemm.config import FRAGMENT_ROWS, GemmConfig
from ptx.gemm.epilogues import HookedEpilogue
from ptx.gemm.fragments import Runs, WideFragment, runs_by_token
from ptx.gemm.layout import swizzled
from ptx.gemm.scheduler import Tile
from ptx.instructions import tma
from ptx.instructions.arithmetic import PACK
from ptx.instructions.memory import load_shared_4_ints, store_4_words_if, store_matrices, store_shared_4_ints
from ptx.instructions.operand_types import STEP_BYTES, SWIZZLE_BYTES
from ptx.instructions.threads import lane_index, sync_warp
from ptx.language import Floats, Words, device_function, each, evens, in_groups_of, int32, odds, select, shared_memory

_BOX_BYTES = FRAGMENT_ROWS * SWIZZLE_BYTES
_BOXES = (0, 1)
_HALF_A_BOX = SWIZZLE_BYTES // 2  # Of a row: what a quad of threads holds in one run each.
_STEPS = tuple(range(0, len(_BOXES) * SWIZZLE_BYTES, STEP_BYTES))
_by_step = in_groups_of(4)
_store_box = tma.box_storer(3)


@device_function
def _place(buffer: int, row: int, byte: int) -> int:
    return int32(buffer + byte // SWIZZLE_BYTES * _BOX_BYTES + swizzled(row, byte & SWIZZLE_BYTES - 1))


@device_function
def _send_box(box: int, buffer: int, tensor_map: int, byte: int, row: int, part: int) -> None:
    _store_box(tensor_map, (int32(byte + box * SWIZZLE_BYTES), row, part), buffer + box * _BOX_BYTES)


@device_function
def _copy_rows(buffer: int, results: Results, byte: int, first_row: int, part: int, rows: int, row_bytes: int) -> None:
    """TMA would also write the rows after a group's last."""
    within = int32(16 * (lane_index() & 15))
    address = results.address + part * results.part_stride + first_row * results.row_stride + byte + within
    row = int32(lane_index() >> 4)
    while row < rows:
        words = load_shared_4_ints(_place(buffer, row, within))
        store_4_words_if(address + row * results.row_stride, words, byte + within < row_bytes)
        row = int32(row + 2)


def _buffer_filler(config: GemmConfig) -> Callable[[WideFragment, int], None]:
    pack = PACK[config.spec.result]

    @device_function
    def packed(values: Floats) -> Words:
        return each(pack, evens(values), odds(values))

    @device_function
    def write_step(words: Words, byte: int, buffer: int) -> None:
        store_matrices(_place(buffer, int32(lane_index() & 15), int32(byte + (lane_index() & 16))), words)

    @device_function
    def by_matrices(sums: WideFragment, buffer: int) -> None:
        each(write_step, _by_step(packed(sums.values)), _STEPS, buffer)

    @device_function
    def write_two_runs(first: Words, second: Words, box: int, row: int, buffer: int) -> None:
        """Odd rows take theirs in the other order, or they would meet the even rows in the same banks."""
        is_odd = lane_index() & 4 != 0
        byte = int32(box * SWIZZLE_BYTES + 16 * (lane_index() & 7))
        store_shared_4_ints(_place(buffer, row, byte), each(select, is_odd, second, first))
        store_shared_4_ints(_place(buffer, row, int32(byte ^ _HALF_A_BOX)), each(select, is_odd, first, second))

    @device_function
    def write_row(runs: Runs, row: int, buffer: int) -> None:
        first, second, third, fourth = each(packed, runs)
        each(write_two_runs, (first, third), (second, fourth), _BOXES, row, buffer)

    @device_function
    def by_runs(sums: WideFragment, buffer: int) -> None:
        row = int32(lane_index() >> 2)
        each(write_row, runs_by_token(sums.values), (row, int32(row + 8)), buffer)

    return by_runs if config.permuted else by_matrices


def staged_stores(config: GemmConfig) -> HookedEpilogue:
    fill_buffer = _buffer_filler(config)
    by_group = config.spec.ragged == "K"

    @device_function
    def store_panel(sums: WideFragment, index: int, warp: int, tile: Tile, weights: Weights, to: MappedResults) -> None:
        buffer = int32(shared_memory() + config.shared.tail + warp * len(_BOXES) * _BOX_BYTES)
        panel = 2 * tile.column_tile + index
        byte = int32((panel >> weights.gated) * 2 * config.panel_columns)
        part = tile.group if by_group else int32(panel & weights.gated)
        first_row = int32(tile.first_row + FRAGMENT_ROWS * warp)
        rows = int32(tile.rows - FRAGMENT_ROWS * warp)
        tma.wait_until_stores_have_read()
        sync_warp()
        fill_buffer(sums, buffer)
        tma.fence_async_proxy()
        sync_warp()
        if rows < FRAGMENT_ROWS:
            _copy_rows(buffer, to.results, byte, first_row, part, rows, int32(2 * weights.columns))
        elif lane_index() == 0:
            each(_send_box, _BOXES, buffer, to.tensor_map, byte, first_row, part)
            tma.commit_stores()

    @device_function
    def store(sums: tuple[WideFragment, ...], warp: int, tile: Tile, weights: Weights, to: MappedResults) -> None:
        each(store_panel, sums, (0, 1), warp, tile, weights, to)

    return HookedEpilogue(store, takes_fragments=True, end=tma.wait_until_stores_have_read)
