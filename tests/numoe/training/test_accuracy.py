"""Gradients against torch's autograd in float64."""

import pytest

import numoe
from emulate.architectures import ARCHITECTURES
from numoe.testing import assert_same_bits
from tests.numoe.torch_support import distance, on_each_device, torch
from tests.numoe.training.support import (
    H,
    K,
    T,
    by_name,
    exact_gradients,
    gradients,
    layer_of,
    parameters,
    random,
    swiglu,
)

ROUTINGS = [
    numoe.Routing(top_k=K),
    numoe.Routing(top_k=3, renormalize=False),
    numoe.Routing(top_k=K, scoring="sigmoid", groups=3, top_groups=2, scale=2.5),
    numoe.Routing(top_k=K, scoring="sigmoid", renormalize=False),
]


def errors(layer, p, activation=swiglu, dtype=torch.bfloat16, **options):
    x, dy = (random(T, H, seed=seed, dtype=dtype, device=layer.router_weight.device) for seed in (0, 1))
    with torch.no_grad():
        found, ids = by_name(layer.backward(dy, x, **options)), layer.trace(x, **options)["ids"]
    exact = exact_gradients(dy, x, p, ids, layer.routing, activation)
    assert set(found) == {*exact, "weights"}
    return {name: distance(found[name], exact[name]) for name in exact}


@on_each_device
@pytest.mark.parametrize("routing", ROUTINGS, ids=str)
@pytest.mark.parametrize(("dtype", "bound"), [(torch.bfloat16, 0.01), (torch.float16, 0.002)])
def test_each_gradient_is_near_float64(routing, dtype, bound, device):
    p = parameters(features=True, dtype=dtype, device=device)
    assert {name: error for name, error in errors(layer_of(p, routing), p, dtype=dtype).items() if error > bound} == {}


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_on_every_architecture(arch):
    p = parameters()
    assert max(errors(layer_of(p), p, backend="emulate", arch=arch).values()) < 0.01


def gpt_oss(gate, up):
    gate, up = gate.clamp(max=7), up.clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


@pytest.mark.parametrize(
    ("activation", "exact"),
    [
        ("gpt_oss", gpt_oss),
        ("gelu", lambda gate, up: torch.nn.functional.gelu(gate) * up),
        ("gelu_tanh", lambda gate, up: torch.nn.functional.gelu(gate, approximate="tanh") * up),
        ("relu2", lambda gate, up: gate.relu() ** 2 * up),
        (lambda gate, up: gate * up / (1 + gate * gate), lambda gate, up: gate * up / (1 + gate * gate)),
    ],
)
def test_an_activations_derivative_comes_from_its_formula(activation, exact):
    p = parameters()
    assert max(errors(layer_of(p, activation=activation), p, exact).values()) < 0.01


@pytest.mark.parametrize(
    ("format", "bound"),
    [
        *[(name, 0.01) for name in ("mxfp4", "nvfp4", "int4_g32", "uint4_g32", "q8_0", "q4_0")],
        (numoe.Format("int4", block=(1, 64), scale="bf16"), 0.01),
        *[(name, 0.07) for name in ("fp8_block", "fp8_channel")],  # Their gate and up come from FP8 tokens.
    ],
    ids=str,
)
def test_quantised_experts_have_the_gradients_of_their_decoded_weights(format, bound):
    p = parameters()
    layer = layer_of(p, format=format)
    with torch.no_grad():
        decoded = dict(zip(("gate", "up", "down"), (each.dequantize() for each in layer.experts.matrices), strict=True))
    assert max(errors(layer, p | decoded).values()) < bound


@on_each_device
@pytest.mark.parametrize("format", [None, "fp8_block", "mxfp4"])
def test_autograd_has_the_bits_of_the_explicit_pass_and_of_a_plain_call(format, device):
    p, (x, dy) = parameters(features=True, device=device), (random(T, H, seed=seed, device=device) for seed in (0, 1))
    layer = layer_of(p, format=format)
    with torch.no_grad():
        expected, y = by_name(layer.backward(dy, x)), layer(x)
    assert_same_bits(layer(x.requires_grad_()), y)
    for name, gradient in gradients(lambda: layer(x), dy, {"x": x, **p}).items():
        assert_same_bits(gradient, expected[name].to(gradient.dtype))


def test_a_routing_function_and_its_parameters_get_gradients():
    p, x, dy, temperature = parameters(), random(T, H), random(T, H, seed=1), torch.ones(1, requires_grad=True)

    def routing(logits):
        weights, ids = (logits * temperature).softmax(1).topk(K)
        return ids, weights

    layer = layer_of(p, routing)
    found = gradients(lambda: layer(x), dy, {"temperature": temperature, **p})
    ids = routing(x.float() @ p["router_weight"].float().T)[0]
    exact = exact_gradients(dy, x, p, ids, numoe.Routing(top_k=K, renormalize=False))
    exact["temperature"] = (exact["router_weight"] * p["router_weight"]).sum()[None]
    assert {name for name in found if distance(found[name], exact[name].detach()) > 0.02} == set()
    with pytest.raises(ValueError, match="routing function, which only torch can differentiate"):
        layer.backward(dy, x)
