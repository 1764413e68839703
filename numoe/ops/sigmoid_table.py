"""The sigmoid of bf16 numbers, looked up in shared memory. A block fills the table with `elementary.sigmoid` itself.

The sigmoid is constant below 2^-23 and beyond 87, in magnitude. Times 2^-102, the numbers up to 87 have exponents below
32, and the tiny ones are subnormal. So the product's low 12 bits and its sign name an entry. Most of the steps take two
numbers at once.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from emulate.activations.elementary import EXP_LIMIT
from numoe.ops.elementary import sigmoid
from ptx.gemm.config import GemmConfig
from ptx.gemm.decoders.fields import BOTH_HALVES
from ptx.instructions.arithmetic import (
    bf16_pair_clamp,
    bf16_pair_maximum,
    bf16_pair_product,
    dot_of_halves,
    multiply,
    pack_bf16,
    pick_bytes,
    unpack_bf16,
)
from ptx.instructions.memory import look_up_float, store_shared_float
from ptx.instructions.threads import thread_index
from ptx.language import Operation, bits_of, device_function, from_bits, int32, shared_memory

_MAGNITUDES = 1 << 12
_TABLE_BYTES = 4 * 2 * _MAGNITUDES
_LOST_EXPONENTS = 102
_SIGN_OF_EACH_HALF = 0xBB99  # In all its bits.
_BYTES_OF_LOW_ENTRY, _BYTES_OF_HIGH_ENTRY = 4, 4 << 8
_LIMITS, _LOWER_LIMITS, _FACTORS = (
    int(ml_dtypes.bfloat16(number).view(np.uint16)) * BOTH_HALVES
    for number in (EXP_LIMIT, -EXP_LIMIT, 2.0**-_LOST_EXPONENTS)
)
_MOVED_SIGNS = (0x8000 | _MAGNITUDES) * BOTH_HALVES


class SigmoidTable(NamedTuple):
    fill: Callable[[], None]  # For all the block's threads.
    look_up: Operation  # Gives some number for a NaN.
    silu_of_two: Operation  # Rounds two float32 values to bf16 first.


@device_function
def _entries_of(pair: int) -> int:
    pair = bf16_pair_clamp(pair, _LIMITS)
    return int32(bf16_pair_product(pair, _FACTORS) ^ pick_bytes(pair, 0, _SIGN_OF_EACH_HALF) & _MOVED_SIGNS)


@cache
def sigmoid_table(config: GemmConfig) -> SigmoidTable | None:
    """None where the products are not rounded to bf16, or the epilogue has no room."""
    if config.spec.result != "bfloat16" or config.shape.epilogue_bytes < _TABLE_BYTES:
        return None

    @device_function
    def fill() -> None:
        for entry in range(thread_index(), 2 * _MAGNITUDES, config.warps.threads):
            magnitude = (entry & _MAGNITUDES - 1) + (_LOST_EXPONENTS << 7)
            value = sigmoid(from_bits(entry // _MAGNITUDES << 31 | magnitude << 16))
            store_shared_float(shared_memory() + config.shared.tail + 4 * entry, value)

    @device_function
    def read(entries: int, which: int) -> float:
        return look_up_float(dot_of_halves(entries, which, shared_memory() + config.shared.tail))

    @device_function
    def look_up(x: float) -> float:
        return read(_entries_of(bits_of(x)), _BYTES_OF_HIGH_ENTRY)

    @device_function
    def silu_of_two(first: float, second: float) -> tuple[float, float]:
        pair = bf16_pair_maximum(pack_bf16(first, second), _LOWER_LIMITS)
        entries = _entries_of(pair)
        low, high = unpack_bf16(pair)
        return multiply(low, read(entries, _BYTES_OF_LOW_ENTRY)), multiply(high, read(entries, _BYTES_OF_HIGH_ENTRY))

    return SigmoidTable(fill, look_up, silu_of_two)
