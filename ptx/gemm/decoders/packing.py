"""How weights that are decoded in registers lie in memory. This file needs no CUDA extra.

A matrix is cut into strips of 32 rows, and K into slabs of 128. A record holds one slab of one strip, and a strip's
records follow each other, so a stage takes one copy for each strip. In a record, the four lanes of a quad share a row,
and each finds its 32 codes side by side:

    for each plane     [row][lane of the quad][the plane's words]
    the header         [word][row]

A plane has 1, 2, 4, 8 or 16 bits of each code. Codes go in pairs, the first in a word's low half and the second at the
same place of its high half, so that one mask takes out both.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from emulate.formats import Format
from emulate.integers import ceil_div

STRIP_ROWS = 32
SLAB = 128
QUAD = 4
LANE_PAIRS = SLAB // QUAD // 2
WIDEST_LOAD = 4  # Words. A wider plane is stored as several parts of this size.

_LEAST_SPAN = 16  # A lane's pairs within so much of K are neighbours, for either type of operand.
_FIELD_BYTES = {"float32": 4, "bf16": 2, "fp16": 2, "e8m0": 1, "e4m3": 1, "int8": 1, "uint8": 1}

Family = Literal["int4", "e2m1", "e2m1_to_e4m3", "integer", "e4m3", "table", "bf16"]


class HeaderField(NamedTuple):
    """A weight is (code - zero) * (scale * subscale) + offset * suboffset, with the fields that it has."""

    name: Literal["scale", "subscale", "zero", "offset", "suboffset"]
    type: str
    span: int  # How much of K shares one.

    @property
    def per_slab(self) -> int:
        return SLAB // self.span

    @property
    def itemsize(self) -> int:
        return _FIELD_BYTES[self.type]


@dataclass(frozen=True)
class Packing:
    family: Family  # Which decoder reads it.
    operand: str  # What that gives the tensor cores: "bf16" or "e4m3".
    bits: int
    fields: tuple[HeaderField, ...] = ()  # The widest come first, so each is aligned.
    zero: int = 0  # Of integers with no such field.

    @property
    def planes(self) -> tuple[int, ...]:
        """Their widths, from the codes' lowest bits on. A lane has that many words of each."""
        return tuple(width for width in (16, 8, 4, 2, 1) if self.bits & width)

    @property
    def parts(self) -> tuple[int, ...]:
        """The words that a lane reads with each load."""
        return tuple(min(width, WIDEST_LOAD) for width in self.planes for _ in range(ceil_div(width, WIDEST_LOAD)))

    @property
    def header_words(self) -> int:
        return ceil_div(sum(field.per_slab * field.itemsize for field in self.fields), 4)

    @property
    def row_bytes(self) -> int:
        """Of one slab."""
        return 4 * (QUAD * self.bits + self.header_words)

    @property
    def record_bytes(self) -> int:
        return STRIP_ROWS * self.row_bytes

    @property
    def table_bytes(self) -> int:
        """A float32 for each code, if values are looked up."""
        return 4 << self.bits if self.family == "table" else 0

    def field(self, name: str) -> HeaderField | None:
        return next((field for field in self.fields if field.name == name), None)

    def bytes_of(self, field: HeaderField) -> slice:
        """In a row's header."""
        start = sum(other.per_slab * other.itemsize for other in self.fields[: self.fields.index(field)])
        return slice(start, start + field.per_slab * field.itemsize)


def packing_for(format: Format, operand: str) -> Packing:
    """Weights that no decoder takes are decoded once, when they are packed."""
    if kind := format.block_type:
        span = min(kind.values, SLAB)
        if kind.d_is_exponent:  # It is MXFP4, in another order.
            return Packing("e2m1", operand, kind.codes.bits, (HeaderField("scale", "e8m0", span),))
        subspan = kind.values // kind.groups
        fields = [HeaderField("scale", "fp16", span)]
        fields += [HeaderField("offset", "fp16", span)] * (kind.m is not None)
        fields += [HeaderField("subscale", "int8", subspan)] * (kind.scales is not None)
        fields += [HeaderField("suboffset", "uint8", subspan)] * (kind.mins is not None)
        return Packing(
            "table" if kind.has_levels else "integer", operand, kind.codes.bits, tuple(fields), kind.codes.zero
        )
    element = format.element_type
    span = min(format.block[1] & -format.block[1], SLAB) if format.block else SLAB
    if element.bits > 8 or span < _LEAST_SPAN:
        return Packing("bf16", operand, 16)
    family = _family(format, operand)
    fields = []
    if format.scale is not None:
        # For E4M3, scales are divided by their row's power, which an 8-bit float's range does not allow.
        as_stored = format.scale in _FIELD_BYTES and (operand, format.scale) != ("e4m3", "e4m3")
        fields.append(HeaderField("scale", format.scale if as_stored else "float32", span))
    fields += [HeaderField("zero", "uint8", span)] * bool(format.zero_point)
    zero = 1 << element.bits - 1 if element.is_integer and element.signed else 0
    return Packing(family, operand, element.bits, tuple(fields), zero)


def _family(format: Format, operand: str) -> Family:
    element = format.element_type
    if element.is_integer:
        in_bf16 = element.bits == 4 and format.scale in ("bf16", "fp16") and operand == "bf16"
        return "int4" if in_bf16 else "integer"
    if format.element == "e2m1" and format.scale in ("e8m0", "e4m3", "bf16"):
        return "e2m1" if operand == "bf16" else "e2m1_to_e4m3"
    return "e4m3" if format.element == "e4m3" else "table"


def _e2m1_places() -> tuple[int, ...]:
    """Three codes of a half lie as bf16 wants them, but for a shift. The fourth takes the bits that are left."""
    half = (6, 7, 8, 15, 3, 4, 5, 12, 0, 1, 2, 9, 13, 10, 11, 14)
    return (*half, *(16 + place for place in half))


def _selector_places() -> tuple[int, ...]:
    """Magnitudes are in their order, as `prmt` takes them. A byte's top bits have the signs of codes b and b + 4."""
    codes = [2 * pair + half for half in range(2) for pair in range(4)]
    signs = [8 * (code & 3) + (3 if code >= 4 else 7) for code in codes]
    return tuple(
        place for code, sign in zip(codes, signs, strict=True) for place in (*range(4 * code, 4 * code + 3), sign)
    )


BIT_PLACES = {"e2m1": _e2m1_places(), "e2m1_to_e4m3": _selector_places()}
"""Where each bit of a word moves to, for the families that want another order."""
