"""An Accumulator's arithmetic in exact fractions, one result at a time: the definition that `steps` must meet."""

import math
from collections.abc import Sequence
from fractions import Fraction

import ml_dtypes
import numpy as np

from emulate.accumulators import FLOAT32_FMA, FP4_GROUP, Accumulator
from emulate.formats.elements import element_named, element_of
from emulate.sums.tensor_cores import NAN_BITS

Pairs = Sequence[tuple[float, float]]


def _exponent(value: float, least: int) -> int:
    return max(math.frexp(value)[1] - 1, least)


def _round(exact: Fraction, accumulator: Accumulator) -> float:
    # The denominator is a power of two, so bit lengths give the exponent.
    exponent = max(abs(exact.numerator).bit_length() - exact.denominator.bit_length(), accumulator.min_exponent)
    unit = Fraction(2) ** (exponent - accumulator.fraction_bits)
    size = unit * (round if accumulator.rounding == "nearest" else math.trunc)(abs(exact) / unit)
    return math.copysign(math.inf if size >= 2 ** (2 - accumulator.min_exponent) else size, exact)


def step(pairs: Pairs, c: float, accumulator: Accumulator, least: tuple[int, int]) -> float:
    """c plus the pairs' products. `least` holds the smallest normal exponents of the two operand types."""
    terms = [c, *(x * y for x, y in pairs)]  # Exact: float64 holds any product of two float32 values.
    if not all(map(math.isfinite, terms)):
        return sum(terms)
    if accumulator.alignment_bits is None:
        exact = sum(map(Fraction, terms), Fraction())
        return _round(exact, accumulator) if exact else terms[0] + terms[1]  # IEEE's sign of zero.

    exponents = [_exponent(x, least[0]) + _exponent(y, least[1]) for x, y in pairs if x and y]
    return _add_aligned(terms, exponents, accumulator)


def scaled_step(pairs: Pairs, scales: Pairs, c: float, accumulator: Accumulator, least: tuple[int, ...]) -> float:
    """`step` where each pair has two scales. `least` goes on with the smallest normal exponents of their types."""
    terms, exponents = [c], []
    size = FP4_GROUP if accumulator.grouped else 1
    for start in range(0, len(pairs), size):
        group, (s, t) = pairs[start : start + size], scales[start]
        terms.append(sum(x * y for x, y in group) * s * t)  # Exact in float64.
        if s and t and any(x and y for x, y in group):
            own = 0 if accumulator.grouped else sum(map(_exponent, group[0], least))
            exponents.append(own + _exponent(s, least[2]) + _exponent(t, least[3]))
    return _add_aligned(terms, exponents, accumulator) if all(map(math.isfinite, terms)) else sum(terms)


def _add_aligned(terms: list[float], exponents: list[int], accumulator: Accumulator) -> float:
    """The first term is c; `exponents` are those of the others that count."""
    assert accumulator.alignment_bits is not None
    if terms[0]:
        exponents.append(_exponent(terms[0], accumulator.min_exponent))
    unit = Fraction(2) ** (max([accumulator.floor, *exponents]) - accumulator.alignment_bits)
    return _round(unit * sum(math.trunc(Fraction(term) / unit) for term in terms), accumulator) or 0.0


def dot(pairs: Pairs, c: float, accumulator: Accumulator, least: tuple[int, int]) -> float:
    """Steps chained through c."""
    if not accumulator.via_fp16:
        for start in range(0, len(pairs), accumulator.products):
            c = step(pairs[start : start + accumulator.products], c, accumulator, least)
        return c
    least = (element_named("fp16").min_exponent,) * 2
    for start in range(0, len(pairs), 2 * accumulator.products):
        run, partial = pairs[start : start + 2 * accumulator.products], 0.0
        for parity in (0, 1):
            partial = step([pair for k, pair in enumerate(run) if k // 2 % 2 == parity], partial, accumulator, least)
        c = step([(partial, 1.0)], c, FLOAT32_FMA, least)
    return c


@np.errstate(all="ignore")
def mma(
    a: np.ndarray,
    b: np.ndarray,
    c: np.ndarray | None = None,
    *,
    accumulator: Accumulator,
    a_scale: np.ndarray | None = None,
    b_scale: np.ndarray | None = None,
) -> np.ndarray:
    least = (element_of(a, "a").min_exponent, element_of(b, "b").min_exponent)
    rows, columns = a.astype(np.float64).tolist(), b.astype(np.float64).tolist()
    d = np.zeros((len(a), len(b)), np.float32) if c is None else c.copy()
    for m, n in np.ndindex(d.shape):
        pairs, total = list(zip(rows[m], columns[n], strict=True)), float(d[m, n])
        if a_scale is None or b_scale is None:
            total = dot(pairs, total, accumulator, least)
        else:
            each = (np.abs(s.astype(np.float64)).repeat(len(pairs) // len(s)) for s in (a_scale[m], b_scale[n]))
            scales = list(zip(*each, strict=True))
            lowest = (*least, *(ml_dtypes.finfo(s.dtype).minexp for s in (a_scale, b_scale)))
            for start in range(0, len(pairs), accumulator.products):
                run = slice(start, start + accumulator.products)
                total = scaled_step(pairs[run], scales[run], total, accumulator, lowest)
        d[m, n] = total
    d.view(np.uint32)[np.isnan(d)] = NAN_BITS
    return d
