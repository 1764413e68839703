"""Weights by TMA, with their scales. One elected thread sends for a stage's codes."""

from collections.abc import Callable
from typing import NamedTuple

from ptx.gemm import pairs
from ptx.gemm.arguments import Mapped, MappedOperands, MappedSquares, Weights
from ptx.gemm.config import PANEL_SCALES, SCALE_ROW_BITS, GemmConfig
from ptx.gemm.loaders.hooks import WeightLoader
from ptx.gemm.loaders.maps import PERMUTED_ROW_BITS
from ptx.gemm.loaders.tokens import box_test
from ptx.gemm.pipeline import Stage
from ptx.gemm.scheduler import Tile
from ptx.instructions import cluster, mbarrier, tma
from ptx.instructions.memory import load_float_if, store_shared_float
from ptx.instructions.operand_types import SWIZZLE_BITS, SWIZZLE_BYTES
from ptx.instructions.threads import WARP, elect_one, lane_index, sync_warp
from ptx.instructions.wgmma import SQUARE_BYTES, SQUARE_SIDE
from ptx.language import Operation, Words, device_function, each, float32, int32, nothing, select

_BOTH_BLOCKS = 0b11


class _Box(NamedTuple):
    tensor_map: int
    column: int


@device_function
def _prefetch(operands: Mapped) -> None:
    tma.prefetch_map(operands.first)
    tma.prefetch_map(operands.second)


def weight_loader(config: GemmConfig) -> WeightLoader:
    """A box is one k-block of a swap-AB tile, one panel of a wide tile, or one square of MN-major weights."""
    spec = config.spec
    swap_ab = config.shape.swap_ab
    permuted = config.permuted
    float_scales = spec.weight_block_scales
    with_atoms = config.stages_weight_scales
    tile_rows = config.shape.rows
    by_squares = spec.weight_major == "MN"
    boxes = tuple(range(config.shape.columns // SQUARE_SIDE if by_squares else config.panels * config.k_blocks))
    ratio_bits = (spec.token_bits // spec.weight_bits).bit_length() - 1  # A token's bytes for each byte of weights.
    code_bytes = config.shared.weight_bytes // (2 if spec.padded else 1)  # Padding does not count.
    expected_bytes = code_bytes + with_atoms * (config.shared.metadata_bytes - config.shared.weight_scales)
    load_box = shared_box_loader(config, 5 if permuted else 3)
    wait_until_empty = pairs.empty_waiter(config)
    load_token_box = tma.box_loader(2, _destination(config))
    comes_by_tma = box_test(config)
    fetch_scale, put_scale = _scale_carrier(config) if float_scales else (nothing, nothing)
    arrivals = 1 + float_scales * len(boxes)
    find_atoms, copy_atoms = _atom_copier(config) if with_atoms else (nothing, nothing)

    @device_function
    def locate(index: int, tile: Tile, weights: Weights, first_map: int, second_map: int) -> _Box:
        panel = tile.column_tile * config.panels + (0 if swap_ab else index)
        tensor_map = select(panel & weights.gated, second_map, first_map)
        return _Box(tensor_map, int32((panel >> weights.gated) * config.panel_columns))

    @device_function
    def corner(byte: int, box: _Box, expert: int) -> Words:
        if permuted:
            return byte, int32(0), int32(0), int32(0), int32(expert + (box.column >> PERMUTED_ROW_BITS))
        return byte, box.column, expert

    @device_function
    def send_for(index: int, box: _Box, stage: Stage, expert: int, byte: int, tile: Tile, policy: int) -> None:
        byte = int32((byte >> ratio_bits) + (index * SWIZZLE_BYTES if swap_ab else 0))
        target = stage.operands() + index * config.panel_columns * SWIZZLE_BYTES
        load_box(index, tile.shares_weights, target, box.tensor_map, corner(byte, box, expert), stage.landed(), policy)

    @device_function
    def send_for_square(index: int, stage: Stage, tile: Tile, operands: MappedSquares, byte: int, policy: int) -> None:
        is_second = byte >= operands.second_from
        k = int32((byte - select(is_second, operands.second_from, 0)) >> 1)
        place = int32(2 * tile.column_tile * config.shape.columns + index * SWIZZLE_BYTES), k, tile.expert
        tensor_map = select(is_second, operands.second, operands.first)
        target = stage.operands() + index * SQUARE_BYTES
        load_box(index, tile.shares_weights, target, tensor_map, place, stage.landed(), policy)

    @device_function
    def load(stage: Stage, tile: Tile, operands: Mapped) -> Stage:
        weights = operands.weights
        with_tokens = comes_by_tma(tile, operands, tile_rows)
        located = each(locate, boxes, tile, weights, operands.first, operands.second)
        if with_atoms:
            atoms = find_atoms(tile, weights)
        expert = int32(tile.expert * weights.expert_pitch)
        policy = select(tile.alone, tma.read_once(), tma.read_again())
        byte = tile.k_start
        if float_scales:
            scale = fetch_scale(float32(0), byte, tile, weights)
        previous = stage
        while byte < tile.k_end:
            wait_until_empty(stage)
            if elect_one():
                stage.announce(tile)
                token_bytes = with_tokens * tile_rows * SWIZZLE_BYTES
                mbarrier.arrive_expecting_bytes(stage.landed(), expected_bytes + token_bytes)
                if by_squares:
                    each(send_for_square, boxes, stage, tile, operands, byte, policy)
                else:
                    each(send_for, boxes, located, stage, expert, byte, tile, policy)
                if with_tokens:
                    target = int32(stage.operands() + config.shared.weight_bytes)
                    load_token_box(target, operands.token_map, (byte, tile.first_row), stage.landed(), tma.read_again())
                if with_atoms:
                    copy_atoms(atoms, stage, byte)
            sync_warp()
            if float_scales and byte > 0:  # A stage late, so that the wait for the scales delays no copy.
                put_scale(scale, byte, previous)
                scale = fetch_scale(scale, byte, tile, weights)
            previous = stage
            stage = stage.next()
            byte = int32(byte + config.stage_k_bytes)
        if float_scales:
            put_scale(scale, byte, previous)
        return stage

    @device_function
    def announce_end(stage: Stage, tile: Tile) -> None:
        if lane_index() == 0:
            stage.announce(tile)
        if lane_index() < arrivals:
            mbarrier.arrive(stage.landed())

    return WeightLoader(MappedSquares if by_squares else MappedOperands, arrivals, _prefetch, load, announce_end)


def _scale_carrier(config: GemmConfig) -> tuple[Operation, Operation]:
    """Each lane holds the float scale of one box, of this stage or a later one, and arrives once it has stored it.

    `cp.async` would be simpler, but in a cluster racecheck does not see it arrive from this warp.
    """
    boxes = config.panels * config.k_blocks
    stage_bits = config.stage_k_bytes.bit_length() - 1
    stages_at_once = WARP // boxes
    if WARP % boxes or config.shape.stages < 2 or config.spec.split_k:
        raise ValueError(
            f"float scales need all of K, two stages and a depth that is a power of two, not {config.shape}"
        )

    @device_function
    def fetch(scale: float, byte: int, tile: Tile, weights: Weights) -> float:
        if byte >> stage_bits & stages_at_once - 1:
            return scale
        panel = tile.column_tile * config.panels + (lane_index() & config.panels - 1)
        column = int32((panel >> weights.gated) * config.panel_columns)
        block = int32((byte >> SWIZZLE_BITS) + lane_index() // config.panels)
        scales = select(panel & weights.gated, weights.second.scales, weights.first.scales)
        row = scales.address + tile.expert * scales.expert_stride + (column >> SCALE_ROW_BITS) * scales.row_stride
        exists = (column < weights.columns) & (int32(block << SWIZZLE_BITS) < tile.k_end)
        return load_float_if(0.0, row + block * scales.block_stride, exists)

    @device_function
    def put(scale: float, end: int, stage: Stage) -> None:
        """`end` is where the stage ends in K."""
        box = int32(lane_index() - boxes * ((end >> stage_bits) - 1 & stages_at_once - 1))
        if (box >= 0) & (box < boxes):
            store_shared_float(stage.metadata() + PANEL_SCALES + 4 * box, scale)
            mbarrier.arrive(stage.landed())

    return fetch, put


def shared_box_loader(config: GemmConfig, rank: int) -> Operation:
    """As `tma.box_loader`, after `index` and `is_shared`. Each block of a pair sends for every other shared box."""
    load_box = tma.box_loader(rank, _destination(config))
    multicast_box = tma.box_multicaster(rank)
    paired = config.paired

    @device_function
    def load(
        index: int, is_shared: bool, target: int, tensor_map: int, corner: Words, barrier: int, policy: int
    ) -> None:
        if not paired or not is_shared:
            load_box(target, tensor_map, corner, barrier, policy)
        elif index & 1 == cluster.block_rank():
            multicast_box(target, tensor_map, corner, barrier, _BOTH_BLOCKS, policy)

    return load


def _destination(config: GemmConfig) -> str:
    if config.target.tma_destination is None:
        raise ValueError(f"{config.target.name} has no TMA; take the loader 'cp_async'")
    return config.target.tma_destination


def atom_finder(config: GemmConfig) -> Callable[[int, Tile, Weights], int]:
    """Gives the address at which one of a tile's atoms of byte scales starts."""
    in_a_panel = config.shape.columns // config.atom_rows // config.panels

    @device_function
    def find_one(atom: int, tile: Tile, weights: Weights) -> int:
        panel = tile.column_tile * config.panels + atom // in_a_panel
        scales = select(panel & weights.gated, weights.second.scales, weights.first.scales)
        number = int32((panel >> weights.gated) * in_a_panel + atom % in_a_panel)
        number = select(number * config.atom_rows < weights.columns, number, 0)  # Nobody stores the sums past the end.
        return scales.address + tile.expert * scales.expert_stride + number * scales.row_stride

    return find_one


def _atom_copier(config: GemmConfig) -> tuple[Callable[[Tile, Weights], Words], Callable[[Words, Stage, int], None]]:
    """The weights' byte scales lie in global memory as a stage wants them, so each atom takes one copy."""
    atoms = tuple(range(config.shape.columns // config.atom_rows))
    find_one = atom_finder(config)
    load_bytes = tma.byte_loader(_destination(config))

    @device_function
    def find(tile: Tile, weights: Weights) -> Words:
        return each(find_one, atoms, tile, weights)

    @device_function
    def copy_one(atom: int, source: int, skipped: int, stage: Stage) -> None:
        target = stage.metadata() + config.shared.weight_scales + atom * config.atom_bytes
        load_bytes(target, source + skipped, config.atom_bytes, stage.landed())

    @device_function
    def copy(sources: Words, stage: Stage, byte: int) -> None:
        each(copy_one, atoms, sources, int32(byte * (config.atom_bytes // SWIZZLE_BYTES)), stage)

    return find, copy
