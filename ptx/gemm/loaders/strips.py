"""Packed weights by bulk copies, one for each strip of a stage. `decoders.packing` has their layout."""

from collections.abc import Callable

from ptx.gemm.arguments import StridedOperands
from ptx.gemm.config import GemmConfig
from ptx.gemm.decoders.packing import SLAB, STRIP_ROWS
from ptx.gemm.loaders.hooks import WeightLoader, prefetch_nothing
from ptx.gemm.pipeline import Stage
from ptx.gemm.scheduler import Tile
from ptx.instructions import mbarrier, tma
from ptx.instructions.arithmetic import quotient, smaller
from ptx.instructions.threads import elect_one, sync_warp
from ptx.language import Words, device_function, each, int32, select


@device_function
def _announce_end(stage: Stage, tile: Tile) -> None:
    if elect_one():
        stage.announce(tile)
        mbarrier.arrive(stage.landed())


def strip_locator(config: GemmConfig) -> tuple[tuple[int, ...], Callable[[Tile, StridedOperands], Words]]:
    """The numbers of a tile's strips, and `locate(tile, operands)`, which gives their addresses."""
    strips = tuple(range(config.shape.columns // STRIP_ROWS))
    in_a_panel = len(strips) // config.panels

    @device_function
    def locate_one(strip: int, tile: Tile, operands: StridedOperands) -> int:
        weights = operands.weights
        panel = tile.column_tile * config.panels + strip // in_a_panel
        codes = select(panel & weights.gated, operands.second, operands.first)
        number = int32((panel >> weights.gated) * in_a_panel + strip % in_a_panel)
        number = select(number * STRIP_ROWS < weights.columns, number, 0)  # Nobody stores the sums past the end.
        return codes.address + tile.expert * codes.expert_stride + number * STRIP_ROWS * codes.stride

    @device_function
    def locate(tile: Tile, operands: StridedOperands) -> Words:
        return each(locate_one, strips, tile, operands)

    return strips, locate


def weight_loader(config: GemmConfig) -> WeightLoader:
    assert config.spec.packing is not None and config.target.tma_destination is not None
    record_bytes = config.spec.packing.record_bytes
    slab_k_bytes = SLAB * config.spec.token_bits // 8
    strips, locate = strip_locator(config)
    load_bytes = tma.hinted_byte_loader(config.target.tma_destination)

    @device_function
    def send_for(strip: int, source: int, skipped: int, size: int, stage: Stage, policy: int) -> None:
        target = stage.operands() + strip * config.strip_bytes
        load_bytes(target, source + skipped, size, stage.landed(), policy)

    @device_function
    def load(stage: Stage, tile: Tile, operands: StridedOperands) -> Stage:
        sources = locate(tile, operands)
        policy = select(tile.alone, tma.read_once(), tma.read_again())
        slabs = quotient(tile.k_end + slab_k_bytes - 1, slab_k_bytes)
        for slab in range(0, slabs, config.k_blocks):
            stage.wait_empty()
            if elect_one():
                stage.announce(tile)
                size = int32(smaller(slabs - slab, config.k_blocks) * record_bytes)
                mbarrier.arrive_expecting_bytes(stage.landed(), len(strips) * size)
                each(send_for, strips, sources, int32(slab * record_bytes), size, stage, policy)
            sync_warp()
            stage = stage.next()
        return stage

    return WeightLoader(StridedOperands, 1, prefetch_nothing, load, _announce_end)
