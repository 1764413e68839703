import numpy as np

from emulate.activations import elementary
from tests.emulate.support import F32, assert_bits, exact_fma, normal

GRID = np.linspace(-87, 87, 400_001).astype(F32)


def worst_relative(actual, exact):
    assert actual.dtype == F32
    return np.abs(actual / exact - 1).max()


def test_fma_rounds_once():
    # Through float64 the sum lands on a tie between two float32 values, and rounds down.
    assert elementary.fma(F32([1 + 2**-12]), 1 + 2**-12, 2.0**-80) == F32(1 + 2**-11 + 2**-23)
    x, y, z = normal(0, 3, 200)
    assert_bits(elementary.fma(x, y, z), F32(list(map(exact_fma, x, y, z))))


def test_accuracy():
    exact = GRID.astype(np.float64)
    assert worst_relative(elementary.exp_core(GRID), np.exp(exact)) < 5e-7
    assert worst_relative(elementary.sigmoid(GRID), 1 / (1 + np.exp(-exact))) < 6e-7
    divisors = np.exp(np.abs(exact)).astype(F32)
    assert worst_relative(elementary.reciprocal(divisors), 1 / divisors.astype(np.float64)) < 2**-23


def test_sigmoid_is_the_documented_sequence_of_fmas():
    def sigmoid(x):
        t = exact_fma(-x, float.fromhex("0x1.715476p+0"), 12582912)
        n = int(t) - 12582912
        r, p = exact_fma(n, -float.fromhex("0x1.62e43p-1"), -x), float.fromhex("0x1.0fa7fp-7")
        for c in ("0x1.573aaep-5", "0x1.555a6cp-3", "0x1.fffdc4p-2", "0x1.fffff6p-1", "0x1"):
            p = exact_fma(p, r, float.fromhex(c))
        d = F32(1) + np.ldexp(p, n)
        y = (np.uint32(0x7EF311C7) - d.view(np.uint32)).view(F32)
        e = exact_fma(-d, y, 1)
        y = exact_fma(y, exact_fma(e, e, e), y)
        return exact_fma(y, exact_fma(-d, y, 1), y)

    x = np.concatenate([GRID[::2000], normal(0, 200)])
    assert_bits(elementary.sigmoid(x), F32(list(map(sigmoid, x))))


def test_special_values():
    assert_bits(elementary.exp(F32([0, -0.0, -87.001, -np.inf, np.nan])), F32([1, 1, 0, 0, np.nan]))
    assert_bits(elementary.sigmoid(F32([0, 200, np.inf, np.nan])), F32([0.5, 1, 1, np.nan]))
    assert_bits(elementary.sigmoid(F32([-200, -np.inf])), elementary.sigmoid(F32([-87, -87])))
    silu = elementary.silu(F32([-np.inf, -3e38, np.inf, np.nan, -0.0]), F32(1))
    assert (np.abs(silu[:2]) < 1.5e-36).all()
    assert_bits(silu[2:], F32([np.inf, np.nan, -0.0]))


def test_gate_and_up_are_not_swapped():
    assert round(elementary.silu(F32([1]), F32([2])).item(), 3) == 1.462
