"""Predicts a tactic's time from shapes alone, so that choosing one never waits for the GPU."""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

from emulate.formats import Format
from emulate.integers import ceil_div
from numoe.tactics.hardware import DECODE_COSTS, Hardware
from numoe.tactics.table import GemmKernels
from numoe.tactics.tiles import Tactic

_SHARD = 1 / 4  # The share of the slots that a typical shard keeps.
_RESULT_BYTES = 2
_WARPGROUP_ROWS = 64
_NEARLY_NORMAL = 64  # A Poisson count, from this mean on.
_TAIL = 6  # Standard deviations, beyond which nothing happens.


class Problem(NamedTuple):
    """What the host knows of a call. Each GEMM is (N, K, gated), where N is that of one matrix."""

    kernels: GemmKernels
    experts: int
    gemms: tuple[tuple[int, int, bool], ...]
    slots: int
    wide: bool = True  # Whether the weights' layout allows tiles without swap-AB.
    top_k: int = 1
    needs_scratch: bool = False  # Whether weights that must be decoded are not packed for it.

    @classmethod
    def of_experts(
        cls, kernels: GemmKernels, experts: int, hidden: int, width: int, slots: int, wide: bool = True, top_k: int = 1
    ) -> "Problem":
        return cls(kernels, experts, ((width, hidden, True), (hidden, width, False)), slots, wide, top_k)


class Load(NamedTuple):
    """What a routing gives the GEMMs: exactly, or as expected."""

    rows: float
    active_experts: float
    row_tiles: Callable[[int], float]  # Over all experts, for tiles of so many rows.


class Estimate(NamedTuple):
    us: float
    waves: tuple[float, ...]  # Of each GEMM.
    wasted_rows: float  # The share of the tiles' rows that hold no token.


@lru_cache(maxsize=1024)  # Each new layout of a call's arrays asks again.
def fastest(hardware: Hardware, problem: Problem, *tactics: Tactic) -> Tactic:
    """The host cannot tell a whole layer from a shard that skips most slots, so a tactic must suit both."""
    shares = (1.0, _SHARD) if problem.experts > 1 else (1.0,)
    loads = [expected_load(problem, local) for local in shares]
    # Skipping the sort saves a few microseconds, and costs a whole expert wherever two slots meet.
    if min(tactics, key=lambda tactic: estimate(hardware, problem, tactic, loads[0]).us).sorts:
        tactics = tuple(tactic for tactic in tactics if tactic.sorts)
    return min(tactics, key=lambda tactic: math.prod(estimate(hardware, problem, tactic, load).us for load in loads))


def expected_load(problem: Problem, local: float = 1.0) -> Load:
    """Under random routing, if a share `local` of the slots is for these experts."""
    rows, experts = max(problem.slots, 1) * local, problem.experts
    tokens = max(problem.slots / problem.top_k, 1)
    chance = rows / tokens / experts  # That a token picks a given expert.
    if chance >= 1:
        return Load(rows, experts, lambda tile_rows: experts * math.ceil(rows / experts / tile_rows))
    # A token's experts are distinct, which a Poisson count would miss: one token's slots never share weights.
    active = experts * (1 - (1 - chance) ** tokens)
    return Load(rows, active, cache(lambda tile_rows: active + experts * further_tiles(rows / experts, tile_rows)))


def further_tiles(mean: float, tile_rows: int) -> float:
    """The expected tiles beyond an expert's first: the sum over j >= 1 of P(rows > j * tile_rows), for Poisson rows."""
    deviation = math.sqrt(mean)
    if mean < _NEARLY_NORMAL:
        total, chance = 0.0, math.exp(-mean)
        for rows in range(1, math.ceil(mean + _TAIL * (deviation + 1))):
            chance *= mean / rows
            total += chance * ((rows - 1) // tile_rows)
        return total
    if deviation > tile_rows:  # The last tile is as likely to have any number of rows.
        return (mean - (tile_rows + 1) / 2) / tile_rows
    certain = max(int((mean - _TAIL * deviation) // tile_rows), 0)
    edges = range((certain + 1) * tile_rows, math.ceil(mean + _TAIL * deviation), tile_rows)
    return certain + sum(math.erfc((edge + 0.5 - mean) / (math.sqrt(2) * deviation)) / 2 for edge in edges)


def estimate(hardware: Hardware, problem: Problem, tactic: Tactic, load: Load) -> Estimate:
    if tactic.for_short_groups:  # Under random routing, one of the two tiles has nearly all the groups.
        alone = (Tactic(tactic.name, config) for config in (tactic.config, tactic.for_short_groups))
        best = min(estimate(hardware, problem, each, load) for each in alone)
        return best._replace(us=best.us + len(problem.gemms) * hardware.idle_launch)
    costs = hardware.costs
    shape = tactic.config.shape
    is_layer = len(problem.gemms) == 2
    if is_layer and not tactic.sorts:
        load = Load(load.rows, load.rows, lambda _: load.rows)  # Every slot reads its weights anew.
    gemms = [_gemm(hardware, problem.kernels, tactic, load, *gemm) for gemm in problem.gemms]
    us = costs.call + sum(us for us, _ in gemms)
    if is_layer:
        width, hidden, _ = problem.gemms[0]
        # The scatter's values, and those of the activation, if the tile leaves it to another kernel.
        is_fused = not tactic.config.spec.promoted if tactic.config.decodes_in_registers else not shape.swap_ab
        moved = (load.rows + problem.slots / problem.top_k) * hidden + (not is_fused) * load.rows * 3 * width
        us += tactic.sorts * costs.sort + _RESULT_BYTES * moved / costs.memory_rate
    wasted = 1 - load.rows / (load.row_tiles(shape.rows) * shape.rows)
    return Estimate(us, tuple(waves for _, waves in gemms), wasted)


def _gemm(
    hardware: Hardware, kernels: GemmKernels, tactic: Tactic, load: Load, columns: int, depth: int, gated: bool
) -> tuple[float, float]:
    """Its time and its waves."""
    costs = hardware.costs
    shape = tactic.config.shape
    token_bytes = _stored_bytes(kernels.recipe.activations, 1, depth)
    stored_bytes = _stored_bytes(kernels.weights, shape.columns, depth)
    weight_bytes = _RESULT_BYTES * shape.columns * depth if tactic.decodes_first else stored_bytes
    row_tiles = load.row_tiles(shape.rows)
    column_tiles = tactic.config.column_tiles(columns, gated)
    tiles = row_tiles * column_tiles
    filled = load.rows / row_tiles
    multiplied: float = shape.rows
    if hardware.skips_empty_rows and not shape.swap_ab and shape.rows > _WARPGROUP_ROWS:
        multiplied = _WARPGROUP_ROWS * load.row_tiles(_WARPGROUP_ROWS) / row_tiles
    if shape.row_step < shape.rows:
        multiplied = min(max(filled + shape.row_step / 2, shape.row_step), shape.rows)
        multiplied += hardware.decoded_row * (shape.rows - multiplied)
    packing = tactic.config.spec.packing
    decoding = DECODE_COSTS.get(packing.family, 1) * shape.columns * depth / hardware.decode_rate if packing else 0

    # One tile's use of what the blocks of a multiprocessor share, and what it must do one after another.
    loading = (weight_bytes + filled * token_bytes) / costs.load_rate
    multiplying = multiplied * shape.columns * token_bytes / hardware.product_rate
    if shape.by_warp and tactic.config.mainloop == "wgmma":
        multiplying *= hardware.by_warp
    arithmetic = multiplying + decoding
    storing = multiplied * shape.columns * costs.store
    in_sequence = costs.tile + multiplying + storing + decoding * hardware.lone_decoding / tactic.config.warps.consumers

    def wave(blocks: int) -> float:
        return _norm(costs.softness, blocks * loading, blocks * arithmetic, in_sequence) if blocks else 0

    # The busiest multiprocessor decides, so a residue of one tile costs as much as one for each.
    full, residue = divmod(math.ceil(tiles / hardware.multiprocessors), shape.blocks_per_sm)
    busiest = full * wave(shape.blocks_per_sm) + wave(residue)
    # An expert's weights come from memory once; its other row tiles find them in L2.
    moved = load.active_experts * column_tiles * weight_bytes + load.rows * (token_bytes + columns * _RESULT_BYTES)
    refills = (weight_bytes + shape.rows * token_bytes) / tactic.config.shared.total_bytes
    last_tile = storing + refills * costs.drain  # Nothing overlaps its end.
    us = _norm(costs.softness, moved / costs.memory_rate, busiest) + last_tile
    if tactic.decodes_first:
        us += load.active_experts * column_tiles * (stored_bytes + weight_bytes) / costs.memory_rate
    return us, tiles / (hardware.multiprocessors * shape.blocks_per_sm)


@lru_cache(maxsize=256)
def _stored_bytes(format: Format, rows: int, depth: int) -> int:
    """Codes and block scales."""
    if kind := format.block_type:
        return rows * depth * kind.size // kind.values
    scale_shape = format.scale_shape((rows, depth))
    scales = 0 if scale_shape is None else math.prod(scale_shape) * format.scale_dtype.itemsize
    return ceil_div(rows * depth * format.element_type.bits, 8) + scales


def _norm(order: float, *limits: float) -> float:
    """The largest, or more where others come near it: limits never overlap perfectly."""
    return sum(limit**order for limit in limits) ** (1 / order)
