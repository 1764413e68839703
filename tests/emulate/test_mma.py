"""The fast `mma` and its plain definition, under the same tests, and against each other."""

import ml_dtypes
import numpy as np
import pytest

import emulate
from emulate import Accumulator
from emulate.accumulators import ACCUMULATORS
from emulate.sums import definition
from tests.emulate.recordings import recorded
from tests.emulate.support import BF16, E4M3, E5M2, F32, FP16, assert_bits, exact_fma, normal

DTYPES = {
    **{"e4m3": E4M3, "e5m2": E5M2, "bf16": BF16, "f16": FP16, "bf16_floor": BF16},
    **{"e3m2": ml_dtypes.float6_e3m2fn, "e2m3": ml_dtypes.float6_e2m3fn, "e2m1": ml_dtypes.float4_e2m1fn},
}
INF, NAN = np.inf, np.nan


def plain(a, b, c=None, *, accumulator, **scales):
    return definition.mma(a, b, c, accumulator=ACCUMULATORS.get(accumulator, accumulator), **scales)


both = pytest.mark.parametrize("mma", [emulate.mma, plain], ids=["fast", "plain"])


def assert_dot_products(mma, accumulator, dtype, a, b, c, d):
    size = 50 if mma is emulate.mma else 1  # Only the diagonal is recorded.
    for rows in (slice(start, start + size) for start in range(0, len(a), size)):
        result = mma(a[rows].view(dtype), b[rows].view(dtype), np.diag(c[rows]).view(F32), accumulator=accumulator)
        assert np.diag(result).view(np.uint32).tolist() == d[rows].tolist()


@both
@pytest.mark.parametrize(
    ("name", "accumulator"),
    [
        ("h100_wgmma_e4m3", "wgmma_fp8"),
        ("h100_wgmma_e5m2", "wgmma_fp8"),
        ("h100_wmma_bf16", "f16"),
        ("h100_wmma_f16", "f16"),
        ("h100_mmasync_e4m3", "mma_fp8_sm90"),
        ("ada_mmasync_e4m3", "mma_fp8_sm89"),
        *[(f"{gpu}_wmma_{kind}", "f16_sm80") for gpu in ("a100", "ada") for kind in ("bf16", "f16")],
        ("b200_wmma_bf16", "f16"),
        ("b200_wmma_f16", "f16"),
    ],
)
def test_recorded_dot_products(mma, name, accumulator):
    vectors = recorded(name)
    assert_dot_products(mma, accumulator, DTYPES[name.split("_")[-1]], *(vectors[part] for part in "abcd"))


@both
@pytest.mark.parametrize("kind", DTYPES)
def test_recorded_tcgen05(mma, kind):
    vectors = recorded("b200_tcgen05")
    accumulator = "f16" if "16" in kind else "f8f6f4"
    assert_dot_products(mma, accumulator, DTYPES[kind], *(vectors[f"{kind}_{part}"] for part in "abcd"))


@pytest.mark.parametrize("kind", ["bf16", "e4m3"])
def test_recorded_sm120_tiles(kind):
    vectors = recorded(f"sm120_mmasync_{kind}")
    for a, b, c, d in zip(*(vectors[part] for part in "abcd"), strict=True):
        result = emulate.mma(a.view(DTYPES[kind]), b.view(DTYPES[kind]), c.view(F32), arch="sm_120")
        np.testing.assert_array_equal(result.view(np.uint32), d)


@both
@pytest.mark.parametrize(
    ("accumulator", "dtype", "a", "b", "c", "expected"),
    [
        pytest.param("wgmma_fp8", E4M3, [128, 2**-6], [1, 1], 0, 128 + 2**-6, id="13 bits are kept"),
        pytest.param("wgmma_fp8", E4M3, [128] + [2**-7] * 31, [1] * 32, 0, 128, id="terms are cut one by one"),
        pytest.param("wgmma_fp8", E4M3, [128, -(2**-7)], [1, 1], 0, 128, id="cuts go toward zero"),
        pytest.param("wgmma_fp8", E4M3, [0], [0], 1 + 2**-14, 1, id="c is cut too"),
        pytest.param("wgmma_fp8", E4M3, [1.5, -1.5, 2**-6], [1.5, 1.5, 2**-7], 0, 2**-13, id="not renormalised"),
        pytest.param("wgmma_fp8", E4M3, [2**-9, 2**-6], [256, 2**-6], 0, 0.5, id="a subnormal counts as normal"),
        pytest.param("wgmma_fp8", E4M3, [0, 2**-9], [448, 2**-9], 0, 2**-18, id="a zero product does not count"),
        pytest.param("wgmma_fp8", E4M3, [-0.0], [1], -0.0, 0.0, id="zero is positive"),
        pytest.param("wgmma_fp8", E4M3, [NAN, 1], [0, 1], 0, NAN, id="NaN times zero"),
        pytest.param("wgmma_fp8", E5M2, [INF], [0], 0, NAN, id="infinity times zero"),
        pytest.param("wgmma_fp8", E5M2, [INF, INF], [1, -1], 0, NAN, id="opposite infinities"),
        pytest.param("wgmma_fp8", E5M2, [INF], [-INF], 1, -INF, id="infinity squared"),
        pytest.param("wgmma_fp8", E5M2, [INF], [1], -INF, NAN, id="infinite c"),
        pytest.param("f16", BF16, [2.0**127], [2], 0, INF, id="overflow"),
        pytest.param("f16", BF16, [2.0**127] * 2, [2.0**127, -(2.0**127)], 1, 0, id="products past float32"),
        pytest.param("f16", BF16, [2.0**-100], [2.0**-49], 0, 2.0**-149, id="a subnormal result"),
        pytest.param("f16", BF16, [2.0**-100], [-(2.0**-50)], 0, 0.0, id="underflow is positive zero"),
        pytest.param("f16", FP16, [1] + [2**-12] * 4, [1] + [2**-13] * 4, 0, 1 + 2**-23, id="25 bits are kept"),
        pytest.param("mma_fp8_sm90", E4M3, [1.5], [1], 2.0**24, 2.0**24 + 2, id="c is added to nearest"),
        pytest.param(Accumulator(fraction_bits=7), BF16, [1] * 300, [1] * 300, 0, 256, id="a bf16 sum stalls"),
        pytest.param(Accumulator(exponent_bits=5, fraction_bits=10), FP16, [256], [256], 0, INF, id="fp16 overflows"),
        pytest.param(Accumulator(fraction_bits=7), F32, [1 + 2**-8], [1], 2.0**-100, 1 + 2**-7, id="rounded once"),
        pytest.param(Accumulator(rounding="toward_zero"), F32, [1], [1], -(2.0**-100), 1 - 2**-24, id="a tiny debt"),
    ],
)
def test_rules(mma, accumulator, dtype, a, b, c, expected):
    result = mma(np.array([a], dtype), np.array([b], dtype), np.array([[c]], F32), accumulator=accumulator)
    assert result.view(np.uint32).item() == (0x7FFFFFFF if np.isnan(expected) else F32(expected).view(np.uint32))


@both
def test_the_default_accumulator_is_a_chain_of_fmas(mma):
    a, b, total = normal(0, 1, 70), normal(1, 1, 70), F32(0)
    for x, y in zip(a[0], b[0], strict=True):
        total = exact_fma(x, y, total)
    assert mma(a, b, accumulator=Accumulator()).item() == total


def draw(rng, kind, shape, dtype):
    bits = ml_dtypes.finfo(dtype).bits
    codes = rng.integers(0, 1 << bits, shape, dtype=f"u{np.dtype(dtype).itemsize}")
    if kind == "normal":
        return rng.standard_normal(shape).astype(dtype)
    if kind == "tiny":  # Products near the bottom of float32 for the wide types, subnormals for the others.
        return (rng.standard_normal(shape) * max(float(ml_dtypes.finfo(dtype).smallest_normal), 2.0**-68)).astype(dtype)
    return np.where(rng.random(shape) < (0.9 if kind == "sparse" else 0), 0, codes).astype(codes.dtype).view(dtype)


@pytest.mark.parametrize("kind", ["normal", "any bits", "sparse", "tiny"])
@pytest.mark.parametrize(
    ("accumulator", "a_dtype", "b_dtype"),
    [
        *[("wgmma_fp8", a, b) for a in (E4M3, E5M2) for b in (E4M3, E5M2)],
        *[(name, E5M2, E4M3) for name in ("mma_fp8_sm89", "mma_fp8_sm90", "f8f6f4")],
        *[(name, dtype, dtype) for name in ("f16", "wgmma_fp8", "fma") for dtype in (BF16, FP16, F32)],
        (Accumulator(exponent_bits=5, fraction_bits=10), E4M3, E4M3),
        (Accumulator(fraction_bits=7, rounding="toward_zero"), F32, BF16),
        (Accumulator(products=5, alignment_bits=16, exponent_bits=5, fraction_bits=10, floor=-20), FP16, FP16),
        (Accumulator(products=256, alignment_bits=42, floor=-252), BF16, F32),
    ],
    ids=str,
)
def test_fast_equals_plain(kind, accumulator, a_dtype, b_dtype):
    rng = np.random.default_rng(0)
    a, b = draw(rng, kind, (3, 71), a_dtype), draw(rng, kind, (35, 71), b_dtype)  # No size is a multiple of a step.
    c = draw(rng, kind, (3, 35), F32) * F32(2.0**-66) if kind == "tiny" else draw(rng, kind, (3, 35), F32)
    assert_bits(emulate.mma(a, b, c, accumulator=accumulator), plain(a, b, c, accumulator=accumulator))


@pytest.mark.parametrize(
    ("arch", "dtype", "name"),
    [
        ("sm_90", E5M2, "wgmma_fp8"),
        ("sm_100", E5M2, "f8f6f4"),
        ("sm_90", FP16, "f16"),
        ("sm_89", E4M3, "mma_fp8_sm89"),
        *[(arch, dtype, "f16_sm80") for arch in ("sm_80", "sm_86", "sm_87", "sm_89") for dtype in (BF16, FP16)],
    ],
)
def test_the_architecture_picks_the_arithmetic(arch, dtype, name):
    a, b = normal(0, 4, 64, dtype=dtype), normal(1, 8, 64, dtype=dtype)
    assert_bits(emulate.mma(a, b, arch=arch), plain(a, b, accumulator=name))


def test_tiles_and_threads_do_not_change_the_bits():
    a, b, c = normal(0, 300, 256, dtype=E4M3), normal(1, 530, 256, dtype=E4M3), normal(2, 300, 530)
    by_row = np.concatenate([emulate.mma(a[m : m + 1], b, c[m : m + 1]) for m in range(0, 300, 13)])
    assert_bits(emulate.mma(a, b, c)[::13], by_row)


@pytest.mark.parametrize("dtype", [E4M3, BF16, FP16, F32])
def test_strided_and_read_only_operands_are_honoured_and_left_alone(dtype):
    a, b, c = normal(0, 64, 8, dtype=dtype).T, normal(1, 64, 128, dtype=dtype)[::-2, ::2], normal(2, 32, 8).T
    expected = emulate.mma(a.copy(), b.copy(), c.copy(), accumulator="f16")
    for array in (a, b, c):
        array.flags.writeable = False
    assert_bits(emulate.mma(a, b, c, accumulator="f16"), expected)


@pytest.mark.parametrize("accumulator", [name for name, core in ACCUMULATORS.items() if not core.block_scaled])
@pytest.mark.parametrize("shape", [(0, 3, 32), (3, 0, 32), (2, 3, 0)])
def test_empty_operands(shape, accumulator):
    m, n, k = shape
    c = normal(0, m, n)
    assert_bits(emulate.mma(np.ones((m, k), E4M3), np.ones((n, k), E4M3), c, accumulator=accumulator), c)


ONES = np.ones((2, 32), E4M3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"a": ONES.view(np.uint8)}, TypeError, "a has dtype uint8"),
        ({"b": [[1.0]]}, TypeError, "b is a list"),
        ({"b": ONES[:, :16]}, ValueError, r"b has \(2, 16\)"),
        ({"b": ONES.astype(BF16)}, ValueError, "no tensor core of sm_90"),
        ({"c": np.zeros((2, 3), F32)}, ValueError, r"c has shape \(2, 3\)"),
        ({"c": np.zeros((2, 2))}, TypeError, "c is of type float64; .* of float32"),
        ({"arch": "sm_80"}, ValueError, "no tensor core of sm_80"),
        ({"arch": "sm_70"}, ValueError, "arch is 'sm_70'"),
        ({"accumulator": "exact"}, ValueError, "'wgmma_fp8'"),
        ({"a_scale": ONES}, ValueError, "block-scaled"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        emulate.mma(**{"a": ONES, "b": ONES, **arguments})


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"products": 8}, "needs alignment_bits"), ({"fraction_bits": 24}, "fraction_bits"), ({"rounding": "up"}, "up")],
)
def test_impossible_accumulators_are_named(fields, message):
    with pytest.raises(ValueError, match=message):
        Accumulator(**fields)
