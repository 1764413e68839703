"""MXFP8, MXFP4 and NVFP4 through the public API."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import emulate
import numoe
from emulate.formats.quantizers import unpack
from emulate.reference.bounds import error_bound
from numoe.quantized import on_host
from numoe.testing import assert_same_bits
from numoe.testing.synthetic import normal
from tests.numoe.api.support import (
    BF16,
    FP8,
    E,
    H,
    I,
    exact_experts,
    relative_error,
    slots,
    small_layer,
    to_torch,
    tokens,
)

E2M1, E8M0, F32 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu, np.float32
every_format = pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
# The weights, the architecture, the activations that the recipe asks for and those that it gets, the sums, and the
# most that the relative error may be: E4M3 costs 2.7% at each of three places, and E2M1 11%.
RECIPES = [
    *[(format, "sm_90", None, "bf16", "f16", 0.006) for format in ("mxfp8", "mxfp4", "nvfp4")],
    ("mxfp8", "sm_100", None, "mxfp8", "mxf8f6f4", 0.06),
    ("mxfp4", "sm_120", None, "mxfp8", "mxf8f6f4", 0.06),
    ("mxfp4", "sm_100", "mxfp4", "mxfp4", "mxf4", 0.26),
    ("nvfp4", "sm_120", None, "nvfp4", "mxf4", 0.2),
    ("nvfp4", "sm_100", "bf16", "bf16", "f16", 0.006),
    ("mxfp8", "sm_90", "mxfp8", "mxfp8", "wgmma_fp8", 0.06),
]
every_recipe = pytest.mark.parametrize(("format", "arch", "asked", "activations", "sums", "limit"), RECIPES)


def options_for(arch, asked):
    return {"backend": "emulate", "arch": arch, "recipe": numoe.Recipe(activations=asked)}


@every_recipe
def test_a_layer_is_accurate_and_invariant(format, arch, asked, activations, sums, limit):
    experts, options = small_layer(format, 160, 96).experts, options_for(arch, asked)  # K ends in half an FP4 step.
    x, (ids, weights) = tokens(12, 160), slots(12)
    x[3] *= 100  # A scale for the whole batch would let this token spoil the others.
    y, exact = numoe.fused_experts(x, experts, ids, weights, **options), exact_experts(x, experts, ids, weights)
    assert limit / 4 < relative_error(np.delete(y, 3, 0), np.delete(exact, 3, 0)) < limit
    recipes = experts.planner.plan("emulate", arch, options["recipe"], None).recipes
    assert (str(recipes.activations), str(recipes.gate.accumulator)) == (activations, sums)
    matrices = [on_host(matrix) for matrix in (experts.gate, experts.up, experts.down)]
    for independent in (False, True):
        assert (np.abs(y - exact) <= error_bound(x, *matrices, ids, weights, recipes, independent=independent)).all()
    assert_same_bits(numoe.fused_experts(x[5:6], experts, ids[5:6], weights[5:6], **options), y[5:6])
    quantized = numoe.quantize(x, activations, role="activation", backend="emulate")
    assert_same_bits(numoe.fused_experts(quantized, experts, ids, weights, **options), y)


@every_recipe
def test_the_stages_and_the_trace_give_the_layers_bits(format, arch, asked, activations, sums, limit):
    layer, x, options = small_layer(format), tokens(6), options_for(arch, asked)
    trace, experts, y = layer.trace(x, **options), layer.experts, layer(x, **options)
    rows, offsets, positions = numoe.gather(x, trace["ids"], E, format=activations, backend="emulate")
    gate, up = (numoe.grouped_gemm(rows, b, offsets, **options) for b in (experts.gate, experts.up))
    hidden = numoe.activate(gate, up, format=activations, backend="emulate")
    down = numoe.grouped_gemm(hidden, experts.down, offsets, **options)
    assert_same_bits(numoe.scatter(down, positions, trace["weights"], backend="emulate"), y)
    assert_same_bits(trace["output"], y)
    assert_same_bits(trace["hidden"], hidden)
    assert relative_error(y, layer.oracle(x)) < limit


def codes(q):
    return unpack(q.data) if q.format.packed else q.data


@every_format
@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
def test_a_gemm_is_one_chain_of_instructions(format, arch):
    b, x = numoe.quantize(normal((1, 32, 160), 0, "b"), format, backend="emulate"), tokens(5, 160)
    b_scales = b.scales[0]
    if arch == "sm_90":
        decoded = codes(b)[0].astype(F32) * b_scales.astype(F32).repeat(b.format.block[1], axis=1)
        assert (decoded.astype(BF16) == decoded).all()
        total, outer = emulate.mma(x, decoded.astype(BF16)), F32(1)
    else:
        a = numoe.quantize(x, "nvfp4" if format == "nvfp4" else "mxfp8", role="activation", backend="emulate")
        total = emulate.mma(codes(a), codes(b)[0], arch=arch, a_scale=a.scales, b_scale=b_scales)
        outer = a.global_scale[:, None] if format == "nvfp4" else F32(1)
    expected = total * (outer * b.global_scale[0]) if format == "nvfp4" else total
    assert_same_bits(numoe.grouped_gemm(x, b, np.array([0, 5]), arch=arch, backend="emulate"), expected.astype(BF16))


def test_hopper_rounds_a_decoded_weight_that_bf16_cannot_hold():
    data, scales = np.full((1, 32, 32), 1.125 * 2**-6, FP8), np.zeros((1, 32, 1), np.uint8)  # 1.125 * 2^-133.
    x, b = np.full((1, 32), 2.0**100, BF16), numoe.Quantized(data, scales, "mxfp8")
    assert numoe.grouped_gemm(x, b, np.array([0, 1]), backend="emulate")[0, 0] == 32 * 2.0**-33


def test_fp4_has_the_layout_of_checkpoints():
    data, scales = np.tile(np.uint8([0x21, 0xF7]), (1, 8)), np.uint8([[128]])
    q = numoe.Quantized(data, scales, "mxfp4")
    assert q.shape == (1, 32) and np.shares_memory(q.data, data)
    assert q.dequantize()[0, :4].tolist() == [1, 2, 12, -12]
    assert_same_bits(numoe.quantize(q.dequantize(), "mxfp4", backend="emulate"), q)
    assert_same_bits(numoe.Quantized(np.tile([0.5, 1, 6, -6], (1, 8)).astype(E2M1), scales, "mxfp4"), q)
    with pytest.raises(ValueError, match=r"must be \[1, 2\], since data holds 64 columns, 2 to a byte"):
        numoe.Quantized(unpack(data).view(np.uint8), scales, "mxfp4")
    with pytest.raises(ValueError, match="must be even"):
        numoe.quantize(np.ones((2, 33), F32), "mxfp4", backend="emulate")


def test_torch_tensors_come_back_as_torch_tensors():
    torch = pytest.importorskip("torch")
    w = normal((2, 32, 64), 0, "w")
    q, expected = (numoe.quantize(array, "nvfp4", backend="emulate") for array in (to_torch(w), w))
    assert (q.data.dtype, q.scales.dtype, q.global_scale.shape) == (torch.uint8, torch.float8_e4m3fn, (2,))
    wrapped = numoe.Quantized(q.data.view(torch.float4_e2m1fn_x2), q.scales, "nvfp4", global_scale=q.global_scale)
    assert_same_bits(wrapped.dequantize(), expected.dequantize())
    one = numoe.Quantized(q.data[0], q.scales[0], "nvfp4", global_scale=q.global_scale[0])
    assert_same_bits(one.dequantize(), expected.dequantize()[0])
    assert one.global_scale.item() == expected.global_scale[0]


@pytest.mark.parametrize("block", [(1, 128), (128, 128)])
@pytest.mark.parametrize("arch", ["sm_90", "sm_120"])
def test_mxfp8_takes_a_scale_per_128(block, arch):
    coarse = numoe.quantize(
        normal((2, 160, 160), 0, "w"), numoe.Format("e4m3", block=block, scale="e8m0"), backend="emulate"
    )
    fine = coarse.scales.repeat(block[0], axis=1).repeat(4, axis=2)[:, :160, :5]
    results = [
        numoe.grouped_gemm(
            tokens(4, 160),
            numoe.Quantized(coarse.data, scales, "mxfp8"),
            np.array([0, 1, 4]),
            arch=arch,
            backend="emulate",
        )
        for scales in (coarse.scales, fine)
    ]
    assert_same_bits(*results)


def test_global_scales_come_in_any_shape_that_checkpoints_have():
    q = small_layer("nvfp4").experts.gate
    plain = numoe.Quantized(q.data, q.scales, "nvfp4", global_scale=1).dequantize()
    for scale in (0.5, F32(0.5), np.array(0.5), np.full(1, 0.5), np.full(E, 0.5, BF16), np.full((E, 1, 1), 0.5)):
        wrapped = pickle.loads(pickle.dumps(numoe.Quantized(q.data, q.scales, "nvfp4", global_scale=scale)))
        assert wrapped.global_scale.tolist() == [0.5] * E
        assert_same_bits(wrapped.dequantize(), plain / 2)
    for scale, message in ((None, "needs global_scale"), (np.ones(3), r"a number or have shape \[8\]")):
        with pytest.raises(ValueError, match=message):
            numoe.Quantized(q.data, q.scales, "nvfp4", global_scale=scale)


def test_fused_gate_and_up_have_their_own_global_scales():
    experts = small_layer("nvfp4").experts
    halves = experts.up, experts.gate
    data, scales = (np.concatenate([getattr(q, part) for q in halves], axis=1) for part in ("data", "scales"))
    fused = numoe.Quantized(data, scales, "nvfp4", global_scale=np.stack([q.global_scale for q in halves], axis=1))
    assert_same_bits(fused.dequantize()[:, I:], experts.gate.dequantize())
    again = numoe.Experts.from_fused(fused, experts.down, gate_first=False)
    assert_same_bits(again.gate.dequantize(), experts.gate.dequantize())
    assert_same_bits(again.up.dequantize(), experts.up.dequantize())
    with pytest.raises(ValueError, match="the scales of a fused gate and up"):
        numoe.grouped_gemm(tokens(1), fused, np.zeros(E + 1, int), backend="emulate")


@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
def test_negative_nvfp4_scales_count_as_negative(arch):
    b, offsets = small_layer("nvfp4").experts.gate, np.arange(E + 1)
    negated = numoe.Quantized(b.data, -b.scales, "nvfp4", global_scale=b.global_scale)
    ours, theirs = (numoe.grouped_gemm(tokens(E), q, offsets, arch=arch, backend="emulate") for q in (negated, b))
    assert_same_bits(ours, -theirs)


@every_format
@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
def test_edge_cases(format, arch):
    layer, x, options = small_layer(format), tokens(5), options_for(arch, None)
    clean = layer(x, **options)
    x[0], x[1, 7], x[2, 9] = 0, np.nan, np.inf
    y = layer(x, **options)
    assert not y[0].any() and np.isnan(y[1:3]).all()
    assert_same_bits(y[3:], clean[3:])
    assert layer(x[:0], **options).shape == (0, H)
    assert not numoe.fused_experts(x, layer.experts, np.full((5, 2), E), np.ones((5, 2)), **options).any()


def test_a_block_scaled_accumulator_names_what_it_cannot_take():
    with pytest.raises(ValueError, match="not e4m3 with one float32 scale per 128"):
        small_layer()(tokens(1), backend="emulate", recipe=numoe.Recipe(accumulator="mxf8f6f4"))
    with pytest.raises(ValueError, match="multiple of the step, 64"):
        small_layer("nvfp4")(tokens(1), backend="emulate", arch="sm_100", recipe=numoe.Recipe(promote_every=32))
    with pytest.raises(ValueError, match="tokens would share a scale"):
        numoe.Recipe(activations=small_layer("nvfp4").experts.gate.format)


@pytest.mark.parametrize("format", ["int4_g32", "uint4_g128"])
def test_int4_weights_with_fp16_scales_are_in_their_format_already(format):
    q = numoe.quantize(np.random.default_rng(0).normal(size=(2, 128, 128)), format, backend="emulate")
    given = numoe.Quantized(q.data, q.scales.astype(np.float16), format, zero_points=q.zero_points)
    assert_same_bits(numoe.Experts(given, given, given).in_format(format).up, given)
