"""Autograd, tracers and subclasses: each sees a call for what it is, or the call raises."""

import copy
import io
import pickle
from functools import partial

import pytest

import numoe
from numoe.testing import assert_same_bits
from tests.numoe.api.support import E, K, moved, slots, small_layer, to_torch, tokens
from tests.numoe.torch_support import on_each_device, torch

forward_ad = torch.autograd.forward_ad
NO_GRADIENTS = "has no gradient, and this backward pass goes through it"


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
WITH_GRADIENTS = {"layer", "keyword", "out", "fused_experts", "as_module", "route"}


def assert_reaches(leaf, y, has_gradient=True):
    """The leaf also enters the loss directly, so a gradient that was dropped would leave ones."""
    loss = leaf.sum() + y.square().sum()
    if has_gradient:
        loss.backward()
        assert leaf.grad.isfinite().all() and (leaf.grad != 1).any()
    else:
        with pytest.raises(RuntimeError, match=NO_GRADIENTS):
            loss.backward()


@on_each_device
@pytest.mark.parametrize("name", CALLS)
def test_the_forward_pass_works_and_the_backward_pass_carries_a_gradient_or_raises(name, device):
    call, layer, x = CALLS[name], torch_layer(device), to_torch(tokens(3), device)
    expected = call(layer, x)
    y = call(layer, x.requires_grad_())
    assert_same_bits(y, expected)
    assert_reaches(x, y, name in WITH_GRADIENTS)
    with torch.no_grad():
        assert not call(layer, x).requires_grad


@pytest.mark.parametrize("part", ["router", "down"])
def test_a_weight_that_needs_a_gradient_is_not_left_without(part):
    layer = torch_layer()
    weight = (layer.router_weight if part == "router" else layer.experts.down.data).requires_grad_()
    assert_reaches(weight, layer(to_torch(tokens(3))))


@pytest.mark.parametrize("name", ["layer", "out", "trace", "route"])
def test_nor_is_a_routing_functions_own_parameter(name):
    temperature, plain = torch.ones(1, requires_grad=True), torch_layer()

    def routing(logits):
        weights, ids = (logits * temperature).softmax(1).topk(K)
        return ids, weights

    y = CALLS[name](numoe.MoELayer(plain.router_weight, routing, plain.experts), to_torch(tokens(3)))
    assert_reaches(temperature, y, name in WITH_GRADIENTS)


def test_weights_that_are_quantised_without_gradients_get_none():
    dense = [matrix.data.requires_grad_() for matrix in torch_layer().experts.matrices]
    with torch.no_grad():
        x, experts = to_torch(tokens(3)), numoe.Experts.from_dense(*dense)
    assert not numoe.fused_experts(x, experts, *routed(x)).requires_grad


@pytest.mark.parametrize("name", ["layer", "as_module", "fused_experts", "route"])
def test_forward_mode_raises(name):
    layer, x = torch_layer(), to_torch(tokens(3))
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(lambda x: CALLS[name](layer, x), (x,), (torch.ones_like(x),))


@pytest.mark.filterwarnings("ignore")  # jit.trace is deprecated.
@pytest.mark.parametrize("way", ["jit", "export", "compile", "outer level"])
def test_forward_mode_raises_through_a_graph_and_at_any_level(way):
    module, x, one = numoe.integrations.as_module(torch_layer()), to_torch(tokens(3)), torch.ones(())
    call = {
        "jit": lambda: torch.jit.trace(module, x),
        "export": lambda: torch.export.export(module, (x,)).module(),
        "compile": lambda: torch.compile(module, backend="aot_eager"),
        "outer level": lambda: lambda x: torch.func.jvp(lambda factor: factor * module(x), (one,), (one,))[1],
    }[way]()
    assert_same_bits(call(x), module(x))
    with pytest.raises(RuntimeError, match="forward-mode"):
        if way == "compile":
            with forward_ad.dual_level():
                call(forward_ad.make_dual(x, x))
        else:
            torch.func.jvp(call, (x,), (x,))


@pytest.mark.parametrize("name", ["layer", "as_module", "fused_experts", "route"])
def test_torchs_function_transforms_see_an_ordinary_op(name):
    call, batch = partial(CALLS[name], torch_layer()), torch.stack([to_torch(tokens(3, seed=s)) for s in (0, 1)])
    assert_same_bits(torch.vmap(call)(batch), torch.stack([call(x) for x in batch]))
    assert_same_bits(torch.func.functionalize(call)(batch[0]), call(batch[0]))
    assert (torch.func.grad(lambda x: x.sum() + call(x.detach()).sum())(batch[0]) == 1).all()


def test_out_gives_its_dtype_to_rows_that_need_gradients():
    rows, positions = to_torch(tokens(3 * K)), torch.arange(3 * K, dtype=torch.int32).view(3, K)
    expected = numoe.scatter(rows, positions, SLOTS[1], dtype=torch.float32)
    out = numoe.scatter(rows.requires_grad_(), positions, SLOTS[1], out=torch.empty_like(expected))
    assert_same_bits(out, expected)


def through_torch_save(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_torch_save])
@pytest.mark.parametrize("edited", ["gate_up", "bias", "shared_gate"])
def test_a_copy_of_a_layer_and_its_parameters_follows_the_copied_parameters(duplicate, edited):
    plain, x = torch_layer(), to_torch(tokens(3))
    gate, up, down = (matrix.data for matrix in plain.experts.matrices)
    arrays = {"gate_up": torch.cat([gate, up], 1), "bias": torch.ones(E, 2 * gate.shape[1]), "shared_gate": x[:1] / 8}

    def layer_of(gate_up, bias, shared_gate):
        experts, shared = numoe.Experts.from_fused(gate_up, down, gate_up_bias=bias), numoe.Experts(*one)
        return numoe.MoELayer(plain.router_weight, plain.routing, experts, shared=shared, shared_gate=shared_gate)

    one, parameters = [matrix[:1] for matrix in (gate, up, down)], torch.nn.ParameterDict(arrays)
    original = layer_of(**parameters)
    expected = original(x)
    copied, layer = duplicate((parameters, original))
    assert layer(x).requires_grad
    with torch.no_grad():
        copied[edited].neg_()
    assert_same_bits(layer(x), layer_of(**copied)(x))
    assert not torch.equal(layer(x), expected)
    assert_same_bits(original(x), expected)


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
