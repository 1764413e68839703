"""The decoder for any codes and fields: it computes each weight in float32, and rounds it to the operand's type."""

from collections.abc import Callable

from ptx.gemm.decoders.fields import Decoder, float_reader, pair_reader
from ptx.gemm.decoders.packing import Packing
from ptx.instructions.arithmetic import add, fma, join_halves, multiply, pack_bf16, pick_bytes, subtract, unpack_fp16
from ptx.instructions.memory import look_up_float
from ptx.instructions.narrow_floats import e4m3_to_fp16_pair, pack_e4m3
from ptx.language import Floats, Words, device_function, each, evens, from_bits, odds

_INTEGER_BASE = 2.0**23  # A byte in its lowest bits adds to it as an integer.
_INTEGER_BASE_BITS = 0x4B000000
_FIRST_UNDER_BASE, _SECOND_UNDER_BASE, _SIDE_BY_SIDE = 0x7650, 0x7652, 0x20  # For `prmt`.


@device_function
def _integers(pair: int, zero: float, table: int) -> tuple[float, float]:
    first = from_bits(pick_bytes(pair, _INTEGER_BASE_BITS, _FIRST_UNDER_BASE))
    second = from_bits(pick_bytes(pair, _INTEGER_BASE_BITS, _SECOND_UNDER_BASE))
    return each(subtract, (first, second), add(zero, _INTEGER_BASE))


@device_function
def _e4m3(pair: int, zero: float, table: int) -> tuple[float, float]:
    return unpack_fp16(e4m3_to_fp16_pair(pick_bytes(pair, 0, _SIDE_BY_SIDE)))


@device_function
def _from_table(pair: int, zero: float, table: int) -> tuple[float, float]:
    return look_up_float(table + 4 * (pair & 0xFF)), look_up_float(table + 4 * (pair >> 16 & 0xFF))


_VALUES = {"integer": _integers, "e4m3": _e4m3, "table": _from_table}


def decoder(packing: Packing) -> Decoder:
    read_pairs = pair_reader(packing)
    values_of = _VALUES[packing.family]
    read_zeros = float_reader(packing, "zero", float(packing.zero))
    read_steps = _product_reader(packing, "scale", "subscale", 1.0)
    read_offsets = _product_reader(packing, "offset", "suboffset", -0.0)
    to_e4m3 = packing.operand == "e4m3"
    pack = pack_e4m3 if to_e4m3 else pack_bf16

    @device_function
    def decode_pair(pair: int, zero: float, step: float, offset: float, table: int) -> int:
        first, second = each(fma, values_of(pair, zero, table), step, offset)
        return pack(first, second)

    @device_function
    def decode(codes: Words, header: Words, table: int) -> Words:
        return each(decode_pair, read_pairs(codes), read_zeros(header), read_steps(header), read_offsets(header), table)

    @device_function
    def decode_by_fours(codes: Words, header: Words, table: int) -> Words:
        halves = decode(codes, header, table)
        return each(join_halves, evens(halves), odds(halves))

    return decode_by_fours if to_e4m3 else decode


def _product_reader(packing: Packing, name: str, other: str, otherwise: float) -> Callable[[Words], Floats]:
    read_first = float_reader(packing, name, otherwise)
    read_second = float_reader(packing, other, 1.0)

    @device_function
    def read(header: Words) -> Floats:
        return each(multiply, read_first(header), read_second(header))

    return read if packing.field(other) else read_first
