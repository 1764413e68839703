"""Activations by name: their values, their kernels, their parameters, and saving them."""

import math

import numpy as np
import pytest

import numoe
from emulate.activations import apply_activation, resolve_activation
from numoe.testing import assert_same_bits, synthetic_layer, synthetic_tokens


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def silu(x):
    return x * sigmoid(x)


DEFINITIONS = {
    "gelu": lambda g, u: g * (1 + np.vectorize(math.erf)(g / 2**0.5)) / 2 * u,
    "gelu_tanh": lambda g, u: g * (1 + np.tanh((2 / math.pi) ** 0.5 * (g + 0.044715 * g**3))) / 2 * u,
    "relu": lambda g, u: g.clip(0) * u,
    "relu2": lambda g, u: g.clip(0) ** 2 * u,
    "silu(limit=1.5)": lambda g, u: silu(g.clip(None, 1.5)) * u.clip(-1.5, 1.5),
    "silu(limit_after=1.5)": lambda g, u: silu(g).clip(None, 1.5) * u.clip(-1.5, 1.5),
    "gpt_oss(alpha=0.5, limit=2)": lambda g, u: 2 * silu(g.clip(None, 2) / 2) * (u.clip(-2, 2) + 1),
    "softcapped(up_cap=2, gate_cap=3)": lambda g, u: 3 * np.tanh(g / 3) * sigmoid(g) * 2 * np.tanh(u / 2),
}


def layer_with(activation):
    layer = synthetic_layer("bf16")
    experts = numoe.Experts(*layer.experts.matrices, activation=activation)
    return numoe.MoELayer(experts=experts, router_weight=layer.router_weight, routing=layer.routing)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_a_name_means_its_definition(name):
    gate = np.float32([*np.linspace(-12, 12, 999), -1e30, -200, 200, 1e15])
    up = np.random.default_rng(0).uniform(-4, 4, len(gate)).astype(np.float32)
    expected = DEFINITIONS[name](gate.astype(float), up.astype(float))
    np.testing.assert_allclose(apply_activation(resolve_activation(name), gate, up), expected, rtol=2e-6, atol=2e-6)
    assert np.isnan(apply_activation(resolve_activation(name), gate + np.nan, up)).all()


@pytest.mark.thorough
@pytest.mark.parametrize("name", DEFINITIONS)
def test_the_kernel_has_the_emulators_bits(any_backend, name):
    gate, up = (synthetic_tokens(8, 128, seed=seed) for seed in (1, 2))
    ours, theirs = (
        numoe.activate(gate, up, activation=name, format="fp16", backend=b) for b in (any_backend, "emulate")
    )
    assert_same_bits(ours, theirs)


def test_a_saved_layer_keeps_the_parameters(tmp_path):
    layer, x = layer_with("gelu(limit=0.25)"), synthetic_tokens(2, 512)
    numoe.save(layer, tmp_path / "layer.safetensors")
    loaded = numoe.load(tmp_path / "layer.safetensors")
    assert loaded.experts.activation == "gelu(limit=0.25)"
    assert_same_bits(loaded(x), layer(x))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("silu(", "it must be 'silu', 'gelu', 'gelu_tanh'"),
        *((f"silu({text})", "takes limit and limit_after") for text in ("", "7", "alpha=1", "limit=1, limit=2")),
        *((f"silu(limit={text})", "its limit must be a number") for text in ("0", "-1", "nan", "inf", "x", "")),
    ],
)
def test_a_wrong_name_is_refused(name, cause):
    with pytest.raises(ValueError, match=cause):
        resolve_activation(name)
