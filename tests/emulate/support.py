"""Inputs and comparisons that the emulator's tests share."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

from emulate.formats import PRESETS, Format

E4M3, E5M2, BF16, FP16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.bfloat16, np.float16
F32 = np.float32

# Between them, these use every option of a Format's codes and scales that the first presets do not.
TRIAL_FORMATS = {
    "trial_int4": Format("int4", block=(1, 32), scale="bf16", packed=True, full_range=True, decode_to="bf16"),
    "trial_uint2": Format("uint2", block=(1, 48), scale="fp16", packed=True, decode_to="bf16"),
    "trial_uint8": Format("uint8", block=(2, 64), decode_to="bf16"),
    "trial_nf4": Format("nf4", block=(1, 64), packed=True, decode_to="bf16"),
    "trial_int8_rows": Format("int8", global_scale="row", decode_to="bf16"),
    "trial_e5m2_rows": Format("e5m2", global_scale="row"),
}
WEIGHT_FORMATS = {name: preset.weight for name, preset in PRESETS.items()} | TRIAL_FORMATS


def normal(seed, *shape, dtype=F32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_bits(actual, expected):
    """The same dtype, shape and bits, NaN payloads aside."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    with np.errstate(invalid="ignore"):
        nans = [np.isnan(x.astype(np.float64)) for x in (actual, expected)]
    np.testing.assert_array_equal(*nans)
    np.testing.assert_array_equal(*(x.view(f"u{x.itemsize}")[~nans[0]] for x in (actual, expected)))


def exact_fma(x, y, z):
    """A float32 FMA of finite numbers, in fractions."""
    return nearest_float(Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z)), 23, -126)


def nearest_float(exact, fraction_bits, min_exponent):
    """A Fraction, rounded once with ties to even."""
    unit = Fraction(2) ** (max(math.frexp(exact)[1] - 1, min_exponent) - fraction_bits)
    return F32(round(exact / unit) * unit)
