"""Weights that Hopper's GEMM decodes in registers: every code under every scale, in any format and tile."""

import hashlib
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import numoe
from emulate.formats import resolve_format
from emulate.formats.decoding import DECODINGS, row_powers
from numoe.quantized import on_host
from numoe.selftest import plan
from numoe.selftest.trials import FEATURES, FusedExperts, Gemm
from numoe.testing import assert_same_bits
from tests.conftest import NEEDS_CUDA_EXTRA
from tests.numoe.kernels.made_up import MADE_UP

pytestmark = NEEDS_CUDA_EXTRA

BF16, FP8 = numoe.Recipe(activations="bf16"), numoe.Recipe(activations="fp8_block")
TACTICS = plan.tactics_of("sm_90", "mxfp4")


def on_both(cases, in_ci):
    """Each case on the GPU and in the interpreter, where CI takes the first few."""
    marks = [[]] * in_ci + [[pytest.mark.slow]] * len(cases)
    interpreted = [pytest.param("interpret", *case, marks=mark) for case, mark in zip(cases, marks, strict=False)]
    return interpreted + [pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in cases]


def every_code_under_odd_scales(name, scale, rows):
    """[1, rows, 128]. Byte scales take every value, and 16-bit ones any bits but, in most rows, a tame exponent."""
    format, rng = replace(resolve_format(name), scale=scale, scale_rule=None), np.random.default_rng(0)
    data = rng.integers(0, 256, format.data_shape((1, rows, 128)), dtype=np.uint8)
    data[data & 0x7F == 0x7F] ^= format.element == "e4m3"  # Or most rows would be NaN.
    shape, size = format.scale_shape((1, rows, 128)), format.scale_dtype.itemsize
    firsts = np.linspace(0, 256**size - 1, rows).astype(np.int64)[:, None]
    bits = np.maximum(firsts - rng.integers(0, 20 * 32 ** (size - 1), shape) * (np.arange(shape[2]) > 0), 0)
    zero_points = rng.integers(0, 16, shape, dtype=np.uint8) if format.zero_point else None
    global_scale = 0.75 if format.global_scale else None
    scales = bits.astype(f"u{size}").view(format.scale_dtype)
    return numoe.Quantized(data, scales, format, global_scale=global_scale, zero_points=zero_points)


DECODERS = [
    ("uint4_g32", "fp16", BF16),
    ("mxfp4", "e8m0", FP8),
    ("mxfp4", "e8m0", BF16),
    ("nvfp4", "e4m3", BF16),
    ("mxfp8", "e8m0", BF16),
    ("int4_g32", "bf16", BF16),
    ("int4_g32", "bf16", FP8),
    ("uint4_g32", "fp16", FP8),
]


@pytest.mark.parametrize(("where", "name", "scale", "recipe"), on_both(DECODERS, in_ci=3), ids=lambda x: str(x)[:16])
def test_tokens_that_pick_one_weight_each_give_the_decoded_weights(where, name, scale, recipe):
    weights = every_code_under_odd_scales(name, scale, 8192 if where == "cuda" else 256)
    picks, offsets = np.eye(128, dtype=ml_dtypes.bfloat16), np.int32([0, 128])
    seen, expected = (
        numoe.grouped_gemm(picks, weights, offsets, recipe=recipe, tactic="wide", backend=backend)
        for backend in (where, "emulate")
    )
    assert_same_bits(seen, expected)
    assert np.isfinite(expected.astype(np.float32)).mean() > 0.8


def test_decoding_to_e4m3_keeps_mxfp4_within_eleven_binades_of_a_rows_largest_scale():
    codes = np.tile(np.uint8([0x21, 0x43, 0x65, 0x97]), 16)[None]  # 0.5, 1, 1.5, 2, 3, 4, 6 and -0.5.
    scales = np.uint8([[130, 119, 118, 100]])
    matrix = on_host(numoe.Quantized(codes, scales, "mxfp4"))
    values = (DECODINGS["e4m3"](matrix, 0, 1) * row_powers(matrix))[0].reshape(4, 32)[:, :8]
    exact = np.float32([0.5, 1, 1.5, 2, 3, 4, 6, -0.5])
    assert values[:2].tolist() == [(exact * 8).tolist(), (exact / 256).tolist()]
    assert (values[2] * 256).tolist() == [0, 0.5, 1, 1, 1.5, 2, 3, 0] and not values[3].any()


def test_decoding_to_e4m3_keeps_four_bits_of_an_integers_product():
    format = numoe.Format("int4", block=(1, 2), scale="bf16")
    scales = np.array([[1.125, 0.5]], ml_dtypes.bfloat16)
    matrix = on_host(numoe.Quantized(np.int8([[7, -8, 7, 1]]), scales, format))
    assert (DECODINGS["e4m3"](matrix, 0, 1) * row_powers(matrix)).tolist() == [[8, -9, 3.5, 0.5]]


@pytest.mark.parametrize(("where", "index", "format"), on_both(list(enumerate(MADE_UP)), in_ci=3), ids=str)
def test_a_made_up_format_has_the_emulators_bits(where, index, format):
    tactic, wild = TACTICS[index % len(TACTICS)], format.has_scales
    replace(plan.gemm_trial(format, tactic, large=where == "cuda"), wild=wild).check(where, "sm_90")


GGUF = sorted(plan.decoded_gguf_trials("sm_90", False), key=lambda name: "_k" not in name)


@pytest.mark.parametrize(("where", "name"), on_both([(name,) for name in GGUF], in_ci=2))
def test_gguf_types_run_on_tensor_cores(where, name):
    plan.decoded_gguf_trials("sm_90", large=where == "cuda")[name].check(where, "sm_90")


@pytest.mark.parametrize(("where", "tactic"), on_both([(tactic,) for tactic in TACTICS], in_ci=1))
def test_a_gguf_layer_with_every_feature_runs_on_tensor_cores(where, tactic):
    trial = plan.fma_layer_trial(tactic, large=where == "cuda")
    replace(trial, recipe=BF16, shared_formats=None if where == "cuda" else ("q8_0",) * 3, features=FEATURES[:2]).check(
        where, "sm_90"
    )


@pytest.mark.parametrize(("where", "recipe"), on_both([(None,), (FP8,)], in_ci=2), ids=lambda x: str(x)[:16])
def test_a_tile_of_any_height_takes_an_instruction_that_holds_it(where, recipe):
    groups = (1, 17, 33, 49, 65, 81, 97, 113, 129, 144, 145, 300)
    Gemm(format="mxfp4", recipe=recipe, tactic="wide", groups=groups, columns=32, depth=160).check(where, "sm_90")


W4A8 = [
    (format, tactic)
    for tactic in numoe.tactics.names("sm_90", "mxfp4", recipe=FP8)
    for format in ("mxfp4", "uint4_g32", "int4_g128")
    if tactic in numoe.tactics.names("sm_90", format, recipe=FP8)
]


@pytest.mark.parametrize(("where", "format", "tactic"), on_both(W4A8, in_ci=2))
def test_four_bit_weights_meet_fp8_tokens(where, format, tactic):
    trial = plan.experts_trial(format, tactic, large=where == "cuda")
    replace(trial, recipe=FP8, quantized=True, features=FEATURES[:1]).check(where, "sm_90")


@pytest.mark.parametrize(("where",), on_both([()], in_ci=1))
def test_one_set_of_weights_takes_two_recipes_in_turn(where):
    trial = FusedExperts(
        format="mxfp4", tactic="narrow8", tokens=2, top_k=1, experts=2, hidden=32, width=32, wild=False
    )
    first, second, again = (replace(trial, recipe=r).check(where, "sm_90")["y"] for r in (None, FP8, None))
    assert_same_bits(again, first)
    assert not np.array_equal(first, second)


@pytest.mark.parametrize(
    ("format", "before", "digest"),
    [
        (numoe.Format("int4", block=(1, 32)), numoe.Recipe(accumulator="fma"), "0646c901ce4e"),
        ("fp8_block", numoe.Recipe(activations="bf16", accumulator="fma"), "feb8d2dd18b9"),
        ("mxfp4", numoe.Recipe(activations="fp8_block", accumulator="fma"), "13c4ac04055d"),
        ("q4_k", numoe.Recipe(activations="bf16", accumulator="fma"), "0ed1dea57ac4"),
    ],
    ids=str,
)
def test_sums_by_fmas_still_decode_nothing(format, before, digest):
    """The digests are those of 0.1.0, where these recipes needed no `accumulator`."""
    rng = np.random.default_rng(0)
    weights = numoe.quantize(rng.integers(-99, 99, (1, 32, 256)).astype(np.float32) / 7, format, backend="emulate")
    x = rng.integers(-99, 99, (4, 256)).astype(np.float32) / 9
    y = numoe.grouped_gemm(x, weights, np.int32([0, 4]), recipe=before, backend="emulate")
    assert hashlib.sha256(y.tobytes()).hexdigest()[:12] == digest
