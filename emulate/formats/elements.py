"""The number types that a format's codes can have, as data."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import ml_dtypes
import numpy as np

_ALIASES = {"e8m7": "bf16", "e5m10": "fp16", "e8m23": "fp32", "bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_FIELDS = {"bf16": "e8m7", "fp16": "e5m10", "fp32": "e8m23"}
_DTYPES: dict[str, np.dtype] = {
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "e3m2": np.dtype(ml_dtypes.float6_e3m2fn),
    "e2m3": np.dtype(ml_dtypes.float6_e2m3fn),
    "e2m1": np.dtype(ml_dtypes.float4_e2m1fn),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "fp16": np.dtype(np.float16),
    "fp32": np.dtype(np.float32),
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_PACKED = {"e2m1"}  # As checkpoints and tensor cores hold them.
_LONGEST_TABLE, _TABLE_RANGE = 1 << 16, 2.0**32
# QLoRA's NormalFloat (arXiv 2305.14314).
NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


@dataclass(frozen=True, eq=False)
class Element:
    """A float of sign, exponent and mantissa, or, with no exponent bits, an integer: two's complement or unsigned."""

    name: str
    exponent_bits: int
    mantissa_bits: int
    has_infinity: bool = False
    has_nan: bool = False
    signed: bool = True
    packed_by_default: bool = False

    @property
    def is_integer(self) -> bool:
        return self.exponent_bits == 0

    @cached_property
    def bits(self) -> int:
        return self.signed + self.exponent_bits + self.mantissa_bits

    @cached_property
    def min_exponent(self) -> int:
        """That of the smallest normal value, which subnormals count with too."""
        return 0 if self.is_integer else 2 - (1 << (self.exponent_bits - 1))

    @cached_property
    def largest_code(self) -> int:
        reserved = 1 << self.mantissa_bits if self.has_infinity else int(self.has_nan)
        return (1 << (self.bits - self.signed)) - 1 - reserved

    @cached_property
    def largest(self) -> float:
        return float(self._values(np.array([self.largest_code]))[0])

    @cached_property
    def raw_dtype(self) -> np.dtype:
        """The unsigned integer that holds one code."""
        return np.min_scalar_type((1 << self.bits) - 1)

    @cached_property
    def dtype(self) -> np.dtype:
        """The dtype of an array of codes. A float that NumPy and ml_dtypes lack is stored as its bits."""
        if self.is_integer and self.signed:
            return np.dtype(f"i{self.raw_dtype.itemsize}")
        return _DTYPES.get(self.name, self.raw_dtype)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """The codes' exact values, in a new dense float32 array."""
        if self.is_integer or self.name in ("bf16", "fp32"):
            return codes.astype(np.float32, order="C")
        raw = codes.view(self.raw_dtype)
        return self._table.take(raw, mode="wrap") if self.bits <= 16 else np.ascontiguousarray(self._values(raw))

    @cached_property
    def _table(self) -> np.ndarray:
        return self._values(np.arange(1 << self.bits))

    def _values(self, codes: np.ndarray) -> np.ndarray:
        if self.is_integer:
            return codes.astype(np.float32)
        codes = codes.astype(np.int64)
        negative, magnitude = np.divmod(codes, 1 << (self.bits - 1))
        binade = np.maximum((magnitude >> self.mantissa_bits) - 1, 0)
        significand = magnitude - (binade << self.mantissa_bits)
        values = significand * np.exp2(binade + self.min_exponent - self.mantissa_bits)
        values[magnitude > self.largest_code] = np.nan
        if self.has_infinity:
            values[magnitude == self.largest_code + 1] = np.inf
        return np.where(negative & 1, -values, values).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Table(Element):
    """Codes that index a list of values, which count as float32 in a sum."""

    values: tuple[float, ...] = ()

    @cached_property
    def bits(self) -> int:
        return (len(self.values) - 1).bit_length()

    @cached_property
    def largest(self) -> float:
        return max(map(abs, self.values))

    def _values(self, codes: np.ndarray) -> np.ndarray:
        return np.array([*self.values, np.nan], np.float32).take(codes, mode="clip")

    @cached_property
    def _table(self) -> np.ndarray:
        return self._values(np.arange(1 << (8 * self.raw_dtype.itemsize)))


def table_values(values: Sequence[float] | np.ndarray) -> tuple[float, ...]:
    """A user's table, checked and rounded to float32."""
    array = np.asarray(values)
    if array.ndim != 1 or array.dtype.kind in "OUSc":
        raise TypeError(f"element is {values!r}; it must be a name, such as 'e4m3' or 'int4', or a list of numbers")
    if not 2 <= len(array) <= _LONGEST_TABLE:
        raise ValueError(f"element has {len(array)} values; a table must have 2 to {_LONGEST_TABLE}")
    if not 1 / _TABLE_RANGE <= np.abs(array.astype(np.float64)).max() <= _TABLE_RANGE:
        raise ValueError("element is an impossible table: its largest magnitude must be from 2^-32 to 2^32, and no NaN")
    return tuple(array.astype(np.float32).tolist())


@cache
def element_named(name: str | tuple[float, ...]) -> Element:
    """Parses "eXmY", "intN", "uintN", "bf16", "fp16", "fp32" or "nf4", or takes a table's values."""
    if isinstance(name, tuple):
        return Table("nf4" if name == NF4 else f"a table of {len(name)} values", 8, 23, values=name)
    if name == "nf4":
        return element_named(NF4)
    if name in _ALIASES:
        return element_named(_ALIASES[name])
    if match := re.fullmatch(r"int([1-9][0-9]*)", name):
        if not 2 <= int(match[1]) <= 24:
            raise ValueError(f"element {name!r} is impossible: an integer has 2 to 24 bits, so that float32 holds it")
        return Element(name, 0, int(match[1]) - 1)
    if match := re.fullmatch(r"uint([1-9][0-9]*)", name):
        if int(match[1]) > 16:
            raise ValueError(f"element {name!r} is impossible: an unsigned integer has 1 to 16 bits")
        return Element(name, 0, int(match[1]), signed=False)
    match = re.fullmatch(r"e(0|[1-9][0-9]*)m(0|[1-9][0-9]*)", _FIELDS.get(name, name))
    if not match:
        raise ValueError(
            f"element {name!r} is unknown: use 'eXmY' (such as 'e4m3'), 'intN', 'uintN', 'bf16', 'fp16', 'fp32', "
            "'nf4' or a list of values"
        )
    exponent_bits, mantissa_bits = int(match[1]), int(match[2])
    if exponent_bits == 0:
        raise ValueError(f"element {name!r} is impossible: with no exponent bits it is 'int{mantissa_bits + 1}'")
    if exponent_bits > 8 or mantissa_bits > 23:
        raise ValueError(f"element {name!r} is impossible: float32 holds at most 8 exponent and 23 mantissa bits")
    if name == "e8m0":
        raise ValueError("element 'e8m0' is impossible: it is a scale type, as in scale='e8m0'")
    # As in OCP's formats, types under 8 bits spend no code on special values, and E4M3 spends one on NaN.
    special = exponent_bits + mantissa_bits >= 7 and exponent_bits >= 2 and mantissa_bits >= 1
    return Element(
        name,
        exponent_bits,
        mantissa_bits,
        has_infinity=special and name != "e4m3",
        has_nan=special,
        packed_by_default=name in _PACKED,
    )


def element_of(array: Any, argument: str) -> Element:
    """The element type of an array of floats."""
    dtype = getattr(array, "dtype", None)
    if not isinstance(array, np.ndarray) or dtype not in _NAMES:
        came = f"has dtype {dtype}" if isinstance(array, np.ndarray) else f"is a {type(array).__name__}"
        raise TypeError(f"{argument} {came}; it must be a NumPy array of {', '.join(map(str, _NAMES))}")
    return element_named(_NAMES[array.dtype])
