"""How tensor cores deal a warp's 16 rows of sums to its threads.

Value 4j + 2h + b of a thread belongs to row 8h + lane // 4 of the M side, and to row 8j + 2 * (lane % 4) + b of the N
side. What those rows are depends on the kind of tile, so each kind has a type, and neither passes for the other.
"""

from typing import NamedTuple

from ptx.language import Floats, Operation, arrangement

RUN = 8  # Neighbouring columns of the result that one thread holds.
QUAD_COLUMNS = 4 * RUN
_QUAD_VALUES = 2 * RUN  # Of a thread, for those columns.

Runs = tuple[Floats, ...]
"""One token's sums in one panel: `runs[r][i]` belongs to column `32 * r + 8 * (lane % 4) + i`."""


class WideFragment(NamedTuple):
    """Tokens are the M side. The N side is one panel of weights, whose rows are permuted."""

    values: Floats


class SwappedFragment(NamedTuple):
    """Weights are the M side, and all the tile's tokens the N side."""

    values: Floats


def for_each_m_row(values: int) -> Operation:
    """From something for each of a thread's two rows of the M side, to one for each of so many values."""
    return arrangement([index >> 1 & 1 for index in range(values)])


for_each_n_row = arrangement(lambda rows: [2 * (index >> 2) + (index & 1) for index in range(2 * rows)])
"""From something for each of a thread's rows of the N side, to one for each value."""


def first_values(count: int) -> Operation:
    """Those that an instruction with a narrower N side has."""
    return arrangement(range(count))


def with_first_values(count: int) -> Operation:
    """`replace(first, values)`"""
    return arrangement(lambda total: [*range(count), *range(2 * count, total)])


def next_fragment_first(fragments: int, values: int) -> Operation:
    """`rotate(all, first)` drops the first fragment's values, and puts its new ones last."""
    return arrangement([range(values * index, values * (index + 1)) for index in range(1, fragments + 1)])


def by_token(fragments: int, tokens: int) -> Operation:
    """From swapped fragments to [group of so many tokens][token][the thread's rows of weights]."""

    def pattern(total: int) -> list[list[list[int]]]:
        values = total // fragments
        rows = [fragment * values + 2 * half for fragment in range(fragments) for half in range(2)]
        places = [[row + 4 * (token >> 1) + (token & 1) for row in rows] for token in range(values // 2)]
        return [places[first : first + tokens] for first in range(0, len(places), tokens)]

    return arrangement(pattern)


def gate_and_up_pairs(fragments: int) -> Operation:
    """From a token's two sums in each of one or two fragments, to two of gate and two of up. One comes twice."""
    last = 2 * (fragments - 1)
    return arrangement([[0, last], [1, last + 1]])


def _run_at(first: int) -> list[int]:
    return [first + 4 * (column >> 1) + (column & 1) for column in range(RUN)]


runs_by_token = arrangement(
    lambda values: [[_run_at(first + 2 * row) for first in range(0, values, _QUAD_VALUES)] for row in range(2)]
)
"""A WideFragment's values, as the `Runs` of each of the thread's two tokens."""

by_eights = arrangement(
    lambda values: [
        range(first + at, first + _QUAD_VALUES, 4) for first in range(0, values, _QUAD_VALUES) for at in range(4)
    ]
)
"""A fragment's values in fours that lie 8 columns apart. In a `flatten` of these, the same call puts them back."""

a_fragments = arrangement(
    lambda pairs: [[pair, pairs // 2 + pair, pair + 1, pairs // 2 + pair + 1] for pair in range(0, pairs // 2, 2)]
)
"""From the registers of a thread's upper row and of its lower row, to the A operand of each step of K."""
