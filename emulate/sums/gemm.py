"""Matrix products of codes: cuts K into segments and the result into tiles, and hands the tiles to `steps`."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from emulate.accumulators import FLOAT32_FMA, Accumulator
from emulate.activations.elementary import fma
from emulate.formats.elements import Element, element_named
from emulate.jit import run_jobs
from emulate.sums import loops
from emulate.sums.lanes import LANES

_TILE = 256
_FMAS_AT_ONCE = 32
_NO_SCALES = np.empty((0, 0), np.float32)


class BlockScales(NamedTuple):
    """Scales that a block-scaled step applies itself."""

    values: np.ndarray  # float32 [rows, spans of K]
    min_exponent: int  # That of their type's smallest normal value.


class Operand(NamedTuple):
    codes: np.ndarray  # [rows, K], or their values as float32.
    element: Element
    scales: np.ndarray | None = None  # float32 [rows, segments]; None stands for ones.
    block_scales: BlockScales | None = None

    @property
    def depth(self) -> int:
        return self.codes.shape[1]

    def values(self) -> np.ndarray:
        if self.codes.dtype == np.float32:
            return np.require(self.codes, requirements=("C", "A", "W"))  # Numba would compile anew for any other kind.
        return self.element.decode(self.codes)

    def rows(self, rows: slice) -> "Operand":
        blocks = self.block_scales and self.block_scales._replace(values=self.block_scales.values[rows])
        return Operand(self.codes[rows], self.element, None if self.scales is None else self.scales[rows], blocks)


class RowSource(Protocol):
    """A matrix that gives its rows a tile at a time, so that no more than a tile need ever be decoded."""

    @property
    def depth(self) -> int: ...

    def rows(self, rows: slice) -> Operand: ...


def cuts_of(depth: int, intervals: Iterable[int]) -> np.ndarray:
    """0, depth and every multiple of any interval between them, in order."""
    return np.array(sorted({0, depth}.union(*(range(0, depth, interval) for interval in intervals))), np.int64)


def multiply(
    products: Sequence[tuple[RowSource, RowSource, np.ndarray]],
    accumulator: Accumulator,
    cuts: np.ndarray | None = None,
) -> None:
    """For each (a, b, totals), adds a times b transposed to the float32 totals.

    With cuts, each segment of K is summed from zero and promoted. Without, the steps are chained through the totals.
    """
    jobs = [
        partial(_multiply_tile, a, rows, b, columns, totals[rows, columns], accumulator, cuts)
        for a, b, totals in products
        for rows in _tiles(totals.shape[0])
        for columns in _tiles(totals.shape[1])
    ]
    # Decoding b costs about as much as 32 more rows of a.
    run_jobs(jobs, work=sum((len(totals) + 32) * totals.shape[1] * b.depth for _, b, totals in products))


def _tiles(size: int) -> list[slice]:
    return [slice(start, min(start + _TILE, size)) for start in range(0, size, _TILE)]


def _multiply_tile(
    left: RowSource,
    rows: slice,
    right: RowSource,
    columns: slice,
    totals: np.ndarray,
    accumulator: Accumulator,
    cuts: np.ndarray | None,
) -> None:
    a, b = left.rows(rows), right.rows(columns)
    a_values, b_values = a.values(), b.values()
    blocks = [x.block_scales for x in (a, b) if x.block_scales]
    rules = _rules(accumulator, a.element, b.element, *(block.min_exponent for block in blocks))
    if not accumulator.via_fp16:
        _accumulate(a_values, b_values, totals, rules, cuts, a.scales, b.scales, [block.values for block in blocks])
    elif cuts is None:
        _accumulate_via_fp16(a_values, b_values, totals, rules, accumulator.products)
    else:
        for segment, (start, stop) in enumerate(pairwise(cuts)):
            sums = np.zeros_like(totals)
            _accumulate_via_fp16(a_values[:, start:stop], b_values[:, start:stop], sums, rules, accumulator.products)
            a_scale, b_scale = (_scales(x.scales, len(x.codes), cuts)[:, segment] for x in (a, b))
            with np.errstate(all="ignore"):
                totals[...] = fma(sums, np.outer(a_scale, b_scale), totals)


def _accumulate_via_fp16(a: np.ndarray, b: np.ndarray, totals: np.ndarray, rules: np.ndarray, products: int) -> None:
    depth = _round_up(a.shape[1], 2 * products)
    even_pairs_first = np.arange(depth).reshape(-1, products // 2, 2, 2).swapaxes(1, 2).ravel()
    a, b = (_padded(values, len(values), depth).take(even_pairs_first, axis=1) for values in (a, b))
    _accumulate(a, b, totals, rules, np.arange(0, depth + 1, 2 * products, dtype=np.int64))


def _accumulate(
    a: np.ndarray,
    b: np.ndarray,
    totals: np.ndarray,
    rules: np.ndarray,
    cuts: np.ndarray | None,
    a_scales: np.ndarray | None = None,
    b_scales: np.ndarray | None = None,
    block_scales: Sequence[np.ndarray] = (),
) -> None:
    rows, columns = totals.shape
    width, depth = _round_up(columns, LANES), _round_up(a.shape[1], LANES)
    if cuts is None:
        cuts, a_scales, b_scales = np.array([0, a.shape[1]], np.int64), _NO_SCALES, _NO_SCALES
    else:
        a_scales = _padded(_scales(a_scales, rows, cuts), rows, len(cuts) - 1)
        b_scales = _padded(_scales(b_scales, columns, cuts).T, len(cuts) - 1, width)
    blocks = (_NO_SCALES, _NO_SCALES)
    if block_scales:
        spans = block_scales[0].shape[1]
        blocks = (_padded(block_scales[0], rows, spans), _padded(block_scales[1].T, spans, width))
    panel = (rules[0]["products"], LANES)
    scratch = (
        np.empty((rows, depth), np.int16),
        np.empty(panel, np.float32),
        np.empty(panel, np.int16),
        np.empty((rows, LANES), np.float32),
    )
    sums = _padded(totals, rows, width)
    a, b = _padded(a, rows, depth), _padded(b, width, depth)
    loops.accumulate(a, b, cuts, a_scales, b_scales, blocks, sums, rules, scratch)
    if sums is not totals:
        totals[...] = sums[:, :columns]


def _scales(scales: np.ndarray | None, rows: int, cuts: np.ndarray) -> np.ndarray:
    return np.ones((rows, len(cuts) - 1), np.float32) if scales is None else scales


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _padded(matrix: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """The matrix, dense, with zeros added to reach a shape."""
    if matrix.shape == (rows, columns):
        return np.ascontiguousarray(matrix)
    padded = np.zeros((rows, columns), np.float32)
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    return padded


@lru_cache(maxsize=256)
def _rules(accumulator: Accumulator, a: Element, b: Element, a_scale: int = 0, b_scale: int = 0) -> np.ndarray:
    if accumulator.block_scaled:
        method = loops.GROUPED if accumulator.grouped else loops.BLOCK_SCALED
    elif accumulator.alignment_bits is None:
        method = loops.FLOAT32_FMAS if accumulator == FLOAT32_FMA else loops.FMAS
    else:
        products_fit = a.mantissa_bits + b.mantissa_bits <= 22 and max(a.exponent_bits, b.exponent_bits) <= 5
        sums_fit = accumulator.products << (accumulator.alignment_bits + 2) <= 1 << 24
        method = loops.ALIGNED_IN_FLOAT32 if products_fit and sums_fit else loops.ALIGNED
    if accumulator.via_fp16:
        a = b = element_named("fp16")
    fields = {
        "method": method,
        "products": _FMAS_AT_ONCE if accumulator.alignment_bits is None else accumulator.products,
        "alignment_bits": accumulator.alignment_bits or 0,
        "floor": accumulator.floor,
        "fraction_bits": accumulator.fraction_bits,
        "to_nearest": accumulator.rounding == "nearest",
        "min_exponent": accumulator.min_exponent,
        "a_min_exponent": a.min_exponent,
        "b_min_exponent": b.min_exponent,
        "a_scale_min_exponent": a_scale,
        "b_scale_min_exponent": b_scale,
    }
    return np.array([tuple(fields[name] for name in loops.RULES.names or ())], loops.RULES)
