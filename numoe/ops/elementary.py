"""exp, sigmoid and SiLU from FMAs, as `emulate.activations.elementary` defines them, and sums across a warp."""

from emulate.activations.elementary import EXP_COEFFICIENTS, EXP_LIMIT, LN_2, LOG2_E, RECIPROCAL_SEED, ROUNDER
from ptx.instructions.arithmetic import add, fma, maximum, minimum_number, multiply, negative, subtract
from ptx.instructions.threads import exchange
from ptx.language import bits_of, device_function, float32, fold, from_bits, select

_LEADING = EXP_COEFFICIENTS[0]
_OTHERS = EXP_COEFFICIENTS[1:]
BUTTERFLY = (16, 8, 4, 2, 1)


@device_function
def _horner(total: float, coefficient: float, x: float) -> float:
    return fma(total, x, coefficient)


@device_function
def _exp_in_range(x: float) -> float:
    shifted = fma(x, LOG2_E, ROUNDER)
    rest = fma(subtract(shifted, ROUNDER), -LN_2, x)
    return from_bits(bits_of(fold(_horner, float32(_LEADING), _OTHERS, rest)) + (bits_of(shifted) << 23))


@device_function
def _reciprocal(x: float) -> float:
    estimate = from_bits(RECIPROCAL_SEED - bits_of(x))
    error = fma(negative(x), estimate, 1.0)
    estimate = fma(estimate, fma(error, error, error), estimate)
    return fma(estimate, fma(negative(x), estimate, 1.0), estimate)


@device_function
def _sigmoid_above_limit(x: float) -> float:
    return _reciprocal(add(1.0, _exp_in_range(negative(minimum_number(x, EXP_LIMIT)))))


@device_function
def exp(x: float) -> float:
    """For x <= 0."""
    return select(x >= -EXP_LIMIT, _exp_in_range(x), select(x == x, float32(0), x))


@device_function
def sigmoid(x: float) -> float:
    return select(x == x, _sigmoid_above_limit(maximum(x, -EXP_LIMIT)), x)


@device_function
def swiglu(gate: float, up: float) -> float:
    gate = maximum(gate, -EXP_LIMIT)
    return multiply(multiply(gate, _sigmoid_above_limit(gate)), up)


@device_function
def add_across(value: float, distance: int) -> float:
    return add(value, exchange(value, distance))


@device_function
def maximum_across(value: float, distance: int) -> float:
    return maximum(value, exchange(value, distance))
