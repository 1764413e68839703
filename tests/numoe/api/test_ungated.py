"""Experts with no gate."""

import copy

import numpy as np
import pytest

import numoe
from numoe.testing import assert_same_bits
from numoe.testing.synthetic import normal
from tests.conftest import NEEDS_CUDA_EXTRA
from tests.numoe.api.support import E, H, I, relative_error, slots, small_layer, to_torch, tokens

UP, DOWN = (normal(shape, 0, "ungated", exponent=-4) for shape in [(E, I, H), (E, H, I)])
BIAS = normal((E, I), 0, "bias", exponent=-2, dtype=np.float32)


def experts_in(format, activation="relu2"):
    return numoe.Experts.from_dense(None, UP, DOWN, format=format, activation=activation, up_bias=BIAS)


def layer_of(experts):
    return numoe.MoELayer(small_layer().router_weight, small_layer().routing, experts)


@pytest.mark.parametrize(
    ("activation", "exact"),
    [
        ("relu2", lambda v: np.maximum(v, 0) ** 2),
        ("silu", lambda v: v / (1 + np.exp(-v))),
        (lambda v: v / (1 + abs(v)), lambda v: v / (1 + abs(v))),
    ],
)
def test_the_activation_takes_the_product_with_up(backend, activation, exact):
    x, (ids, weights), experts = tokens(9), slots(9), experts_in("bf16", activation)
    hidden = exact(np.einsum("tkih,th->tki", UP[ids].astype(float), x.astype(float)) + BIAS[ids])
    expected = np.einsum("tk,tkhi,tki->th", weights, DOWN[ids].astype(float), hidden)
    assert experts.gate is None
    assert relative_error(numoe.fused_experts(x, experts, ids, weights, backend=backend), expected) < 0.006
    assert relative_error(layer_of(experts)(x, backend=backend), layer_of(experts).oracle(x)) < 0.006


@pytest.mark.parametrize(
    "where",
    [
        pytest.param("interpret", marks=[pytest.mark.thorough, NEEDS_CUDA_EXTRA]),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize(("format", "tactic"), [("bf16", "wide"), ("mxfp4", "narrow32")])
def test_the_kernels_have_the_emulators_bits(where, format, tactic):
    arguments = tokens(3), experts_in(format), *slots(3)
    ours, expected = (numoe.fused_experts(*arguments, backend=each, tactic=tactic) for each in (where, "emulate"))
    assert_same_bits(ours, expected)
    ours, expected = (
        numoe.fused_experts_backward(ours, *arguments, backend=each, tactic=tactic) for each in (where, "emulate")
    )
    for name in "x", "weights", "up", "up_bias", "down":
        assert_same_bits(getattr(ours, name), getattr(expected, name))


@pytest.mark.parametrize("format", ["bf16", "mxfp4"])
def test_gradients_reach_up(format):
    x, (ids, weights) = to_torch(tokens(9)).requires_grad_(), map(to_torch, slots(9))
    up, down = (to_torch(matrix).requires_grad_() for matrix in (UP, DOWN))
    experts = numoe.Experts.from_dense(None, up, down, format=format, activation="relu2")
    numoe.fused_experts(x, experts, ids, weights).sum().backward()
    exact = [
        each.detach().double().requires_grad_() for each in (x, experts.up.dequantize(), experts.down.dequantize())
    ]
    hidden = (exact[1][ids] @ exact[0][:, None, :, None]).relu() ** 2
    (weights[..., None, None] * (exact[2][ids] @ hidden)).sum().backward()
    for ours, expected in zip((x, up, down), exact, strict=True):
        assert relative_error(ours.grad, expected.grad.numpy()) < 0.01
    assert numoe.fused_experts_backward(x.detach(), x.detach(), experts, ids, weights).gate is None


def test_they_are_saved_copied_and_compared(tmp_path):
    layer, x = layer_of(experts_in("bf16")), tokens(4)
    numoe.save(layer, tmp_path / "layer.safetensors")
    assert (tmp_path / "layer.safetensors").stat().st_size < 1.1 * (UP.nbytes + DOWN.nbytes)
    for twin in numoe.load(tmp_path / "layer.safetensors"), copy.deepcopy(layer):
        assert twin.experts.gate is None
        assert_same_bits(twin(x), layer(x))
    assert_same_bits(numoe.load(tmp_path / "layer.safetensors", format="mxfp4")(x), layer_of(experts_in("mxfp4"))(x))
    (row,) = numoe.compare(layer, x, [("bf16", "mxfp4", "mxfp8")])
    assert row["bits_per_weight"] == 6.25 and 0.02 < row["error"] < 0.3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"activation": "gpt_oss"}, ValueError, "for experts with no gate, activation is 'gpt_oss'"),
        ({"activation": lambda gate, up: gate * up}, TypeError, "must be a function of one number"),
        ({"gate_bias": BIAS}, ValueError, "gate_bias was given without a gate"),
    ],
)
def test_what_needs_a_gate_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        numoe.Experts(None, UP, DOWN, **options)
