"""Autograd, tracers and subclasses: each sees a call for what it is, or the call raises."""

import pytest

import numoe
from numoe.testing import assert_same_bits
from tests.numoe.api.support import E, K, moved, slots, small_layer, to_torch, tokens
from tests.numoe.torch_support import on_each_device, torch

NO_GRADIENTS = "numoe computes no gradients"


def torch_layer(device="cpu", format="bf16"):
    return moved(small_layer(format), lambda array: to_torch(array.copy(), device))


SLOTS = [to_torch(array) for array in slots(3)]


def routed(x):
    return [array.to(x.device) for array in SLOTS]


def through_the_stages(layer, x, format):
    experts, (ids, weights) = layer.experts, routed(x)
    rows, offsets, positions = numoe.gather(x, ids, E, format=format)
    gate, up = (numoe.grouped_gemm(rows, matrix, offsets) for matrix in (experts.gate, experts.up))
    hidden = numoe.activate(gate, up, format=format)
    return numoe.scatter(numoe.grouped_gemm(hidden, experts.down, offsets), positions, weights)


def quantized_first(layer, x):
    rows = numoe.quantize(x, "fp8_block", role="activation")
    return numoe.fused_experts(rows, layer.experts.in_format("fp8_block"), *routed(x))


CALLS = {
    "layer": lambda layer, x: layer(x),
    "keyword": lambda layer, x: layer(x=x, recipe=numoe.Recipe()),
    "out": lambda layer, x: layer(x, out=torch.empty_like(x)),
    "fused_experts": lambda layer, x: numoe.fused_experts(x, layer.experts, *routed(x)),
    "as_module": lambda layer, x: numoe.integrations.as_module(layer)(x),
    "stages": lambda layer, x: through_the_stages(layer, x, "bf16"),
    "fp8 stages": lambda layer, x: through_the_stages(torch_layer(x.device, "fp8_block"), x, "fp8_block"),
    "quantised tokens": quantized_first,
    "dequantize": lambda layer, x: numoe.quantize(x, "mxfp4", role="activation").dequantize(),
    "route": lambda layer, x: numoe.route(x[:, :E], layer.routing)[1],
    "trace": lambda layer, x: layer.trace(x)["output"],
    "oracle": lambda layer, x: layer.oracle(x),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@on_each_device
@each_call
def test_the_forward_pass_works_and_the_backward_pass_raises(call, device):
    layer, x = torch_layer(device), to_torch(tokens(3), device)
    expected = call(layer, x)
    y = call(layer, x.requires_grad_())
    assert_same_bits(y, expected)
    with pytest.raises(RuntimeError, match=NO_GRADIENTS):
        (x.sum() + y.sum()).backward()
    with torch.no_grad():
        assert not call(layer, x).requires_grad


@pytest.mark.parametrize("part", ["router", "down"])
def test_a_weight_that_needs_a_gradient_is_not_left_without(part):
    layer = torch_layer()
    (layer.router_weight if part == "router" else layer.experts.down.data).requires_grad_()
    with pytest.raises(RuntimeError, match=NO_GRADIENTS):
        layer(to_torch(tokens(3))).sum().backward()


@pytest.mark.parametrize("name", ["layer", "out", "trace", "route"])
def test_nor_is_a_routing_functions_own_parameter(name):
    temperature, plain = torch.ones(1, requires_grad=True), torch_layer()

    def routing(logits):
        weights, ids = (logits * temperature).softmax(1).topk(K)
        return ids, weights

    y = CALLS[name](numoe.MoELayer(plain.router_weight, routing, plain.experts), to_torch(tokens(3)))
    with pytest.raises(RuntimeError, match=NO_GRADIENTS):
        (temperature.sum() + y.sum()).backward()


def test_quantised_weights_are_a_snapshot():
    dense = [matrix.data.requires_grad_() for matrix in torch_layer().experts.matrices]
    x = to_torch(tokens(3))
    assert not numoe.fused_experts(x, numoe.Experts.from_dense(*dense), *routed(x)).requires_grad


@pytest.mark.parametrize("name", ["layer", "as_module", "fused_experts", "route"])
def test_forward_mode_raises(name):
    layer, x = torch_layer(), to_torch(tokens(3))
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(lambda x: CALLS[name](layer, x), (x,), (torch.ones_like(x),))


@on_each_device
def test_out_counts_as_a_write(device):
    layer, x = torch_layer(device), to_torch(tokens(3), device)
    factor, out = torch.ones_like(x, requires_grad=True), torch.ones_like(x)
    product = (factor * out).sum()
    assert layer(x, out=out) is out
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.filterwarnings("ignore")  # jit.trace is deprecated, and warns of the constant ids.
@pytest.mark.parametrize("tracer", ["jit", "make_fx"])
@pytest.mark.parametrize("name", ["layer", "keyword", "fused_experts", "stages", "route"])
def test_a_traced_call_computes_anew(name, tracer):
    from torch.fx.experimental.proxy_tensor import make_fx

    layer, first, second = torch_layer(), to_torch(tokens(3)), to_torch(tokens(3, seed=1))

    def call(x):
        return CALLS[name](layer, x)

    with torch.no_grad():
        traced = torch.jit.trace(call, first, check_trace=False) if tracer == "jit" else make_fx(call)(first)
        assert_same_bits(traced(second), call(second))


def test_a_compiled_function_that_edits_weights_uses_the_new_ones():
    layer, x = torch_layer(), to_torch(tokens(3))
    down, expected = layer.experts.down.data, -layer(x)

    def edit_and_call(x):
        down.neg_()
        return layer(x)

    assert_same_bits(torch.compile(edit_and_call, fullgraph=True, backend="aot_eager")(x), expected)


def test_a_tensor_without_plain_memory_is_refused():
    from torch.testing._internal.two_tensor import TwoTensor

    gate, up, down = (matrix.data for matrix in torch_layer().experts.matrices)
    with pytest.raises(TypeError, match="down is a TwoTensor, whose values are not plain memory"):
        numoe.Experts(gate, up, TwoTensor(down, down))
