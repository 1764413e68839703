"""The compiled loop behind every matrix product: an Accumulator's steps, on LANES columns at a time.

Terms are whole numbers held in floats, so their sum is exact, and infinities and NaNs need no code of their own.
"""

from typing import Any

import numpy as np

from emulate.accumulators import FP4_GROUP
from emulate.jit import compiled, helper
from emulate.sums.lanes import (
    EXPONENT_OF_ZERO,
    LANES,
    convert,
    exponents,
    fill,
    fused_multiply_add,
    load,
    maximum,
    minimum,
    power_of_two,
    round_to_even,
    round_to_odd,
    store,
    truncate,
)

# The ways to take a step. Where they apply, the first two give the same bits as the next two, faster.
FLOAT32_FMAS, ALIGNED_IN_FLOAT32, FMAS, ALIGNED, BLOCK_SCALED, GROUPED = range(6)

# An Accumulator, and what it needs to know of its operands.
_FIELDS = "method products alignment_bits floor fraction_bits to_nearest min_exponent a_min_exponent b_min_exponent"
RULES = np.dtype([(name, np.int64) for name in (*_FIELDS.split(), "a_scale_min_exponent", "b_scale_min_exponent")])


@helper
def _round(exact: Any, rules: Any) -> Any:
    """float64 lanes, rounded to the accumulator's type and held in float32."""
    unit = minimum(maximum(exponents(exact, -1022), rules.min_exponent), 512) - rules.fraction_bits
    units = exact * power_of_two(unit * -1)
    units = round_to_even(units) if rules.to_nearest else truncate(units)
    # Move the top of the type's range to the top of float32's, so that the conversion finds the overflows.
    headroom = fill(np.int16(126 + rules.min_exponent))
    moved = convert(units * power_of_two(unit + headroom), np.float32)
    return moved * convert(power_of_two(headroom * -1), np.float32)


@helper
def _fma_step(partial: Any, b: Any, a: Any, rules: Any) -> Any:
    product, running = convert(b, np.float64) * a, convert(partial, np.float64)
    nearest = product + running
    taken = nearest - product
    error = (product - (nearest - taken)) + (running - taken)  # Knuth's two-sum.
    return _round(round_to_odd(nearest, error), rules)


@helper
def _add_products(a: Any, row: int, start: int, count: int, panel: Any, to_units: Any, float_type: Any) -> Any:
    """The sum of a step's products, each cut to a whole number of units."""
    factor = convert(to_units, float_type)
    total = fill(float_type(0))
    for k in range(count):
        product = convert(load(panel, k, 0), float_type) * a[row, np.uintp(start + k)]
        total = total + truncate(product * factor)
    return convert(total, np.float64)


@helper
def _top_exponent(row: int, start: int, first: int, stop: int, scratch: Any) -> Any:
    """The largest exponent among the products `first` to `stop` of a step."""
    a_exponents, _, panel_exponents, _ = scratch
    top = fill(np.int16(2 * EXPONENT_OF_ZERO))
    for k in range(first, stop):
        top = maximum(top, load(panel_exponents, k, 0) + a_exponents[row, np.uintp(start + k)])
    return top


@helper
def _scale(block_scales: Any, row: int, column: int, block: int, rules: Any) -> Any:
    """The exact product of a block's two scales, and the sum of their exponents."""
    a_scale = fill(np.float64(block_scales[0][row, np.uintp(block)]))
    b_scale = convert(load(block_scales[1], block, column), np.float64)
    exponent = exponents(a_scale, rules.a_scale_min_exponent) + exponents(b_scale, rules.b_scale_min_exponent)
    return a_scale * b_scale, exponent


@helper
def _aligned_step(
    partial: Any, a: Any, row: int, column: int, start: int, count: int, block_scales: Any, rules: Any, scratch: Any
) -> Any:
    panel = scratch[1]
    top = maximum(exponents(partial, rules.min_exponent), rules.floor)
    if rules.method == GROUPED:
        for first in range(0, count, FP4_GROUP):
            products = _top_exponent(row, start, first, min(first + FP4_GROUP, count), scratch)
            absent = minimum(products - EXPONENT_OF_ZERO // 2, 0) * 4  # Far below zero where every product is zero.
            top = maximum(top, _scale(block_scales, row, column, (start + first) // FP4_GROUP, rules)[1] + absent)
        shift = top * -1 + rules.alignment_bits
        units = fill(np.float64(0))
        for first in range(0, count, FP4_GROUP):
            group = fill(np.float32(0))
            for k in range(first, min(first + FP4_GROUP, count)):
                group = fused_multiply_add(load(panel, k, 0), a[row, np.uintp(start + k)], group)
            scale = _scale(block_scales, row, column, (start + first) // FP4_GROUP, rules)[0]
            units = units + truncate(convert(group, np.float64) * scale * power_of_two(shift))
    else:
        scale, scale_exponent = fill(np.float64(1)), fill(np.int16(0))
        if rules.method == BLOCK_SCALED:
            scale, scale_exponent = _scale(block_scales, row, column, start // rules.products, rules)
        shift = maximum(top, _top_exponent(row, start, 0, count, scratch) + scale_exponent) * -1 + rules.alignment_bits
        if rules.method == ALIGNED_IN_FLOAT32:
            # The clamp acts only where every product is zero, or some product is not finite.
            to_units = power_of_two(minimum(maximum(shift, -126), 127))
            units = _add_products(a, row, start, count, panel, to_units, np.float32)
        else:
            units = _add_products(a, row, start, count, panel, power_of_two(shift) * scale, np.float64)
    units = units + truncate(convert(partial, np.float64) * power_of_two(shift))
    return _round(units * power_of_two(shift * -1), rules) + 0.0  # Zero is always +0.


@helper
def _step(a: Any, b: Any, column: int, start: int, count: int, block_scales: Any, rules: Any, scratch: Any) -> None:
    """Advances every row's partial sums by `count` of K. Unsigned indices spare Numba its test for negative ones."""
    _, panel, panel_exponents, partials = scratch
    for lane in range(LANES):
        for k in range(count):
            panel[np.uintp(k), lane] = b[np.uintp(column + lane), np.uintp(start + k)]
    for k in range(count):
        store(panel_exponents, k, 0, exponents(load(panel, k, 0), rules.b_min_exponent))

    for row in range(a.shape[0]):
        partial = load(partials, row, 0)
        if rules.method == FLOAT32_FMAS:
            for k in range(count):
                partial = fused_multiply_add(load(panel, k, 0), a[row, np.uintp(start + k)], partial)
        elif rules.method == FMAS:
            for k in range(count):
                partial = _fma_step(partial, load(panel, k, 0), a[row, np.uintp(start + k)], rules)
        else:
            partial = _aligned_step(partial, a, row, column, start, count, block_scales, rules, scratch)
        store(partials, row, 0, partial)


@compiled
def accumulate(
    a: np.ndarray,
    b: np.ndarray,
    cuts: np.ndarray,
    a_scales: np.ndarray,
    b_scales: np.ndarray,
    block_scales: tuple[np.ndarray, np.ndarray],
    totals: np.ndarray,
    all_rules: np.ndarray,
    scratch: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
) -> None:
    """Adds a [M, K] times b [N, K] transposed to totals [M, N]. All are dense float32; LANES divides N and K.

    With scales ([M, segments] and [segments, N]), each segment of K between two cuts is summed from zero and promoted.
    With empty scales the steps are chained through totals. `block_scales` ([M, spans] and [spans, N]) are those that
    a block-scaled step applies itself.
    """
    rules = all_rules[0]
    a_exponents, _, _, partials = scratch
    rows, promotes = a.shape[0], b_scales.shape[0] > 0
    for row in range(rows):
        for k in range(0, a.shape[1], LANES):
            store(a_exponents, row, k, exponents(load(a, row, k), rules.a_min_exponent))

    for column in range(0, b.shape[0], LANES):
        for row in range(rows):
            store(partials, row, 0, fill(np.float32(0)) if promotes else load(totals, row, column))
        for segment in range(len(cuts) - 1):
            for start in range(cuts[segment], cuts[segment + 1], rules.products):
                count = min(rules.products, cuts[segment + 1] - start)
                _step(a, b, column, start, count, block_scales, rules, scratch)
            for row in range(rows):
                total = load(partials, row, 0)
                if promotes:
                    scale = load(b_scales, segment, column) * a_scales[row, segment]
                    total = fused_multiply_add(total, scale, load(totals, row, column))
                    store(partials, row, 0, fill(np.float32(0)))
                store(totals, row, column, total)
