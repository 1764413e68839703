"""Which weights have a decoder. This file needs no CUDA extra, so a family's own file is imported when it is used."""

from collections.abc import Callable
from typing import NamedTuple

from ptx.gemm.decoders.hooks import WeightDecoder
from ptx.gemm.spec import GemmSpec

_BLOCKS = (16, 32)  # Of K, for each scale. A wider block is read as several of 32.


class DecoderEntry(NamedTuple):
    build: Callable[[GemmSpec], WeightDecoder]
    table_bytes: int = 0  # Of shared memory.


def _microscaling(spec: GemmSpec) -> WeightDecoder:
    from ptx.gemm.decoders import microscaling

    return microscaling.decoder(spec)


_BYTE_TABLE = 256 * 32 * 4  # A word for each byte, in each of the 32 banks.

# By the element, the bits that a code takes in memory, and the type of the scales.
DECODERS = {
    ("e4m3", 8, "e8m0"): DecoderEntry(_microscaling),
    ("e2m1", 4, "e8m0"): DecoderEntry(_microscaling, _BYTE_TABLE),
    ("e2m1", 4, "e4m3"): DecoderEntry(_microscaling, _BYTE_TABLE),
}


def decoder_entry(spec: GemmSpec) -> DecoderEntry | None:
    if not spec.decoded or spec.tokens != "bf16" or spec.block not in _BLOCKS or spec.scale is None:
        return None
    return DECODERS.get((spec.weights, spec.weight_bits, spec.scale))


def decoder_for(spec: GemmSpec) -> WeightDecoder:
    entry = decoder_entry(spec)
    assert entry is not None
    return entry.build(spec)
