"""What an epilogue is, and those that store a GEMM's sums as they are, rounded to 16 bits or not at all."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from ptx.gemm.arguments import Outputs, Results, Weights
from ptx.gemm.config import GemmConfig
from ptx.gemm.fragments import QUAD_COLUMNS, RUN, Runs
from ptx.instructions.arithmetic import PACK
from ptx.instructions.memory import guarded_storer, store_4_floats_if, store_4_words_if, store_float_if, store_half_if
from ptx.instructions.threads import lane_index
from ptx.language import Floats, b32, device_function, each, evens, flatten, int32, nothing, odds, only_value, select


class WideEpilogue(Protocol):
    def __call__(
        self, first: Runs, second: Runs, row: int, live: bool, pair: int, weights: Weights, results: Outputs, /
    ) -> None:
        """Takes one row's sums in a pair of panels; pairs count across tiles. All lanes call it, `live` or not."""


class SumPlace(NamedTuple):
    row: int
    column: int
    live: bool
    matrix: int  # 1 for the second of a gated GEMM.
    group: int


class SwappedEpilogue(Protocol):
    def __call__(self, total: float, place: SumPlace, results: Results) -> None:
        """Takes one sum."""


class DecodedEpilogue(Protocol):
    def __call__(self, sums: tuple[Floats, ...], address: int, live: bool, /) -> None:
        """Takes one token's two sums of each fragment, and the address of their first 16-bit result.

        With one panel they are neighbouring columns. With two, each pair is one column of both matrices.
        """


class HookedEpilogue(NamedTuple):
    """For Hopper's wide tile: an epilogue that also has work at other times."""

    finish: Any
    # If so, `finish(sums, warp, tile, weights, results)` takes both panels' fragments as the tensor cores left them.
    takes_fragments: bool = False
    start: Callable[[], None] = nothing  # For all the block's threads, before a barrier.
    end: Callable[[], None] = nothing  # For a warp, after its last tile.


Epilogue = WideEpilogue | SwappedEpilogue | DecodedEpilogue | HookedEpilogue


def run_offsets(config: GemmConfig) -> tuple[int, ...]:
    """The first column of each of a quad's runs in a panel."""
    return tuple(range(0, config.panel_columns, QUAD_COLUMNS))


def plain_stores(config: GemmConfig) -> Epilogue:
    if config.decodes_in_registers:
        return _store_neighbours(config)
    return _store_each_sum(config) if config.shape.swap_ab else _store_runs(config)


def _store_neighbours(config: GemmConfig) -> DecodedEpilogue:
    pack = PACK[config.spec.result]
    store_words_if = guarded_storer("global", b32, config.shape.fragments)
    as_operand = flatten if config.shape.fragments > 1 else only_value

    @device_function
    def epilogue(sums: tuple[Floats, ...], address: int, live: bool) -> None:
        store_words_if(address, as_operand(each(pack, evens(sums), odds(sums))), live)

    return epilogue


def _store_runs(config: GemmConfig) -> WideEpilogue:
    rounds = config.spec.result in PACK
    pack = PACK.get(config.spec.result, nothing)
    itemsize = 2 if rounds else 4
    panel_columns = config.panel_columns
    offsets = run_offsets(config)

    @device_function
    def store_run(run: Floats, offset: int, address: int, columns_left: int, live: bool) -> None:
        if rounds:
            store_4_words_if(address + 2 * offset, each(pack, evens(run), odds(run)), live & (offset < columns_left))
        else:
            store_4_floats_if(address + 4 * offset, run[:4], live & (offset < columns_left))
            store_4_floats_if(address + 4 * offset + 16, run[4:], live & (offset < columns_left))

    @device_function
    def epilogue(
        first: Runs, second: Runs, row: int, live: bool, pair: int, weights: Weights, results: Results
    ) -> None:
        column = int32((2 * panel_columns * pair >> weights.gated) + RUN * (lane_index() & 3))
        address = results.address + row * results.row_stride + itemsize * column
        each(store_run, first, offsets, address, int32(weights.columns - column), live)
        address += select(weights.gated, results.part_stride, itemsize * panel_columns)
        column += select(weights.gated, 0, panel_columns)
        each(store_run, second, offsets, address, int32(weights.columns - column), live)

    return epilogue


def _store_each_sum(config: GemmConfig) -> SwappedEpilogue:
    by_group = config.spec.split_k > 0
    rounds = config.spec.result in PACK
    pack = PACK.get(config.spec.result, nothing)

    @device_function
    def epilogue(total: float, place: SumPlace, results: Results) -> None:
        part = place.group if by_group else place.matrix
        start = results.address + place.row * results.row_stride + part * results.part_stride
        if not rounds:
            store_float_if(start + 4 * place.column, total, place.live)
        else:
            store_half_if(start + 2 * place.column, pack(total, total), place.live)

    return epilogue
