"""Decodes a landed stage where it lies, so that the wide tile finds E4M3 weights there.

Each strip's record arrives at the start of the room that its rows will take. A warp reads it before it writes there.
"""

from collections.abc import Callable

from ptx.gemm.config import GemmConfig
from ptx.gemm.decoders.packing import STRIP_ROWS
from ptx.gemm.decoders.reading import PackedRow, decoder_of, place_of_row, row_loader
from ptx.gemm.layout import swizzled, weight_row
from ptx.gemm.pipeline import Stage
from ptx.instructions.memory import store_matrices
from ptx.instructions.operand_types import SWIZZLE_BYTES
from ptx.instructions.threads import lane_index, sync_warp
from ptx.language import device_function, each, int32

# A warp takes eight rows at a time, one for each quad. The last eight lie past the record, and need not wait.
_OTHER_ROWS, _LAST_ROWS = (0, 8, 16), 24


def stage_decoder(config: GemmConfig) -> Callable[[Stage, int], int]:
    """`strip = decode(stage, strip)`: the helpers take the strips in turn, and one stage's follow the last's."""
    assert config.spec.packing is not None and config.spec.packing.record_bytes <= _LAST_ROWS * SWIZZLE_BYTES
    load_row, decode_row = row_loader(config.spec.packing), decoder_of(config.spec.packing)
    strips = config.shape.columns // STRIP_ROWS

    @device_function
    def load(first: int, room: int) -> PackedRow:
        # The place of row `first + quad`, in a form whose constant part needs no register.
        of_first, of_quad = place_of_row(weight_row(first)), place_of_row(weight_row(lane_index() >> 2))
        return load_row(room, int32((of_quad ^ of_first & 1) + (of_first & ~1)), True)

    @device_function
    def store(first: int, row: PackedRow, room: int) -> None:
        words = decode_row(row.codes, row.header, 0)
        within = int32(swizzled(lane_index() & 7, lane_index() >> 3 << 4))
        store_matrices(room + first * SWIZZLE_BYTES + within, words[:4])
        store_matrices(room + first * SWIZZLE_BYTES + (within ^ SWIZZLE_BYTES // 2), words[4:])

    @device_function
    def decode(stage: Stage, strip: int) -> int:
        while strip < strips:
            room = int32(stage.operands() + strip * config.strip_bytes)
            store(_LAST_ROWS, load(_LAST_ROWS, room), room)
            rows = each(load, _OTHER_ROWS, room)
            sync_warp()
            each(store, _OTHER_ROWS, rows, room)
            strip = int32(strip + config.warps.helpers)
        return int32(strip - strips)

    return decode
