"""How the operands of tensor cores lie in bytes, and what each kind of Blackwell's products takes."""

from dataclasses import dataclass

import numpy as np

from ptx.interpreter.decoder import Instruction
from ptx.interpreter.errors import Fault, Kind
from ptx.interpreter.types import DTYPES

K_BYTES = 32  # Of one instruction, whatever the type.
NARROW_BITS = {"e2m1": 4, "e2m3": 6, "e3m2": 6}
F8F6F4 = ("e4m3", "e5m2", *NARROW_BITS)
SCALE_TYPES = ("ue4m3", "ue8m0")


@dataclass(frozen=True)
class ProductKind:
    """A `.kind::`. Its name also names its arithmetic in `emulate`."""

    name: str
    types: tuple[str, ...]
    scalings: tuple[tuple[int, str], ...] = ()  # How many scales a row may have, with their type.
    packed: bool = False  # Whether a byte holds two elements.


KINDS = {
    f"kind::{kind.name}": kind
    for kind in (
        ProductKind("f16", ("f16", "bf16")),
        ProductKind("i8", ("u8", "s8")),
        ProductKind("f8f6f4", F8F6F4),
        ProductKind("mxf8f6f4", F8F6F4, ((1, "ue8m0"),)),
        ProductKind("mxf4", ("e2m1",), ((2, "ue8m0"),), packed=True),
        ProductKind("mxf4nvf4", ("e2m1",), ((2, "ue8m0"), (4, "ue8m0"), (4, "ue4m3")), packed=True),
    )
}


def element_name(type_: str) -> str:
    """What `emulate` calls a type of PTX."""
    return "fp16" if type_ == "f16" else type_


def scales_in_a_row(ins: Instruction, kind: ProductKind, aliases: bool = False) -> int:
    """Takes `.block_scale` with its size, which may be left out where the kind has only one."""
    ins.choice("block_scale")
    sizes = {f"scale_vec::{count}X": count for count, _ in kind.scalings}
    if aliases:
        sizes |= {f"block{(1 + kind.packed) * K_BYTES // count}": count for count in sizes.values()}
    if len(kind.scalings) > 1:
        return sizes[ins.choice(*sizes)]
    ins.option(*sizes)
    return kind.scalings[0][0]


def selected_scales(words: np.ndarray, first_byte: int, count: int, type_: str) -> np.ndarray:
    """[rows, count], from a word for each row."""
    if first_byte > 3 or first_byte % count:
        raise Fault(Kind.UNDEFINED, f"{count} scales cannot start at byte {first_byte} of their word")
    return np.ascontiguousarray(words).view(DTYPES[type_]).reshape(-1, 4)[:, first_byte : first_byte + count]


def spread(dense: np.ndarray, bits: int) -> np.ndarray:
    """Gives each field of so many bits a byte of its own, along the last axis. The lowest bits come first."""
    if bits == 4:
        return np.stack((dense & 15, dense >> 4), axis=-1).reshape(*dense.shape[:-1], -1)
    fields = np.unpackbits(dense, axis=-1, bitorder="little").reshape(*dense.shape[:-1], -1, bits)
    return np.packbits(fields, axis=-1, bitorder="little")[..., 0]


def from_words(words: np.ndarray, type_: str, packed: bool = False) -> np.ndarray:
    """[rows, K], from registers or tensor memory. Unless packed, FP6 and FP4 lie in bits 0-5 and 2-5 of their bytes."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if packed:
        data = spread(data, NARROW_BITS[type_])
    elif type_ in NARROW_BITS:
        data = np.right_shift(data & 0x3F, 6 - NARROW_BITS[type_])
    return data.view(DTYPES[type_])


def negated(elements: np.ndarray, type_: str) -> np.ndarray:
    sign = 1 << NARROW_BITS.get(type_, 8 * elements.itemsize) - 1
    return (elements.view(f"u{elements.itemsize}") ^ sign).view(elements.dtype)
