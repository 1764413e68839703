"""exp, sigmoid and SiLU from float32 FMAs alone, so that a CPU and a GPU agree on every bit."""

from typing import Any

import numpy as np

from emulate.jit import compiled, intrinsic

LOG2_E = float.fromhex("0x1.715476p+0")
LN_2 = float.fromhex("0x1.62e43p-1")
ROUNDER = 12582912.0  # 1.5 * 2^23: adding it leaves the nearest integer in the low bits.
EXP_LIMIT = 87.0  # exp(87), exp(-87) and their reciprocals are all normal numbers.
EXP_COEFFICIENTS = tuple(
    map(float.fromhex, ("0x1.0fa7fp-7", "0x1.573aaep-5", "0x1.555a6cp-3", "0x1.fffdc4p-2", "0x1.fffff6p-1", "0x1p+0"))
)
RECIPROCAL_SEED = 0x7EF311C7


@intrinsic
def _fused(typing: Any, x: Any, y: Any, z: Any) -> Any:
    return x(x, x, x), lambda context, builder, signature, arguments: builder.fma(*arguments)


@compiled
def _fma_in_place(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> None:
    for i in range(len(z)):
        z[i] = _fused(x[i], y[i], z[i])


def fma(x: Any, y: Any, z: Any) -> np.ndarray:
    """x * y + z in float32 with one rounding, broadcast."""
    shape = np.broadcast(x, y, z).shape
    x, y, z = (np.full(shape, operand, np.float32) for operand in (x, y, z))
    _fma_in_place(x.ravel(), y.ravel(), z.ravel())
    return z


def exp_core(x: np.ndarray) -> np.ndarray:
    """exp of a float32 array within [-EXP_LIMIT, EXP_LIMIT]."""
    shifted = fma(x, LOG2_E, ROUNDER)
    remainder = fma(shifted - np.float32(ROUNDER), -LN_2, x)
    polynomial: Any = EXP_COEFFICIENTS[0]
    for coefficient in EXP_COEFFICIENTS[1:]:
        polynomial = fma(polynomial, remainder, coefficient)
    return (polynomial.view(np.uint32) + (shifted.view(np.uint32) << 23)).view(np.float32)


def reciprocal(d: np.ndarray) -> np.ndarray:
    """1 / d for a float32 array from 1 to 1 + exp(EXP_LIMIT)."""
    y = (np.uint32(RECIPROCAL_SEED) - d.view(np.uint32)).view(np.float32)
    error = fma(-d, y, 1)
    y = fma(y, fma(error, error, error), y)
    return fma(y, fma(-d, y, 1), y)


@np.errstate(all="ignore")
def exp(x: np.ndarray) -> np.ndarray:
    """exp of a float32 array with nothing above EXP_LIMIT."""
    return np.where(np.isnan(x), x, np.where(x < -EXP_LIMIT, np.float32(0), exp_core(x)))


@np.errstate(all="ignore")
def sigmoid(x: np.ndarray) -> np.ndarray:
    clamped = np.minimum(np.maximum(x, -EXP_LIMIT), EXP_LIMIT)
    return np.where(np.isnan(x), x, reciprocal(1 + exp_core(-clamped)))


@np.errstate(all="ignore")
def silu(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    """gate * sigmoid(gate) * up."""
    gate = np.maximum(gate, -EXP_LIMIT)  # Below this the sigmoid stops falling, so the product would grow again.
    return (gate * sigmoid(gate)) * up
