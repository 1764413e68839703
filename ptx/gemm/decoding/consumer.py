"""One warp's work on one tile of packed weights."""

from collections.abc import Callable

from ptx.gemm.arguments import Operands, Outputs
from ptx.gemm.config import GemmConfig
from ptx.gemm.decoding.mainloop import decoding_mainloop
from ptx.gemm.decoding.sums import finisher, row_chooser
from ptx.gemm.epilogues import DecodedEpilogue
from ptx.gemm.pipeline import Stage
from ptx.gemm.scheduler import Tile
from ptx.language import device_function


def decoding_consumer(config: GemmConfig, epilogue: DecodedEpilogue) -> Callable[..., Stage]:
    """Each warp decodes its rows into registers, and multiplies them by all the tokens."""
    rows_of = row_chooser(config)
    mainloop = decoding_mainloop(config)
    load_terms, finish = finisher(config, epilogue)

    @device_function
    def consume(stage: Stage, tile: Tile, warp: int, operands: Operands, results: Outputs) -> Stage:
        rows = rows_of(warp)
        terms = load_terms(rows, tile, operands.weights)
        stage, sums = mainloop(stage, tile, rows)
        finish(sums, terms, rows, tile, operands, results)
        return stage

    return consume
