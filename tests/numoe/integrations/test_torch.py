"""numoe's torch ops: eager, compiled, captured, and asked for gradients."""

import copy
import gc
import weakref

import pytest

import numoe
from numoe import compat, integrations
from numoe.testing import assert_same_bits
from tests.numoe.api.support import H, fused, slots, small_layer, to_torch, tokens
from tests.numoe.torch_support import on_each_device, torch


def compiled(function, device, **options):
    """On a CPU without Inductor, which would need a C++ compiler."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager", **options)


def vllm_arguments(device, format="fp8_block"):
    experts = small_layer(format).experts
    (w1, w1_scale), w2, w2_scale = fused(experts), experts.down.data, experts.down.scales
    config = None if w1_scale is None else compat.QuantConfig(to_torch(w1_scale, device), to_torch(w2_scale, device))
    return to_torch(w1, device), to_torch(w2, device), config


def batch(count, device, seed=0):
    return [to_torch(array, device) for array in (tokens(count, seed=seed), *slots(count, seed=seed))]


def emulated(x, ids, weights, format="fp8_block"):
    return numoe.fused_experts(x, small_layer(format).experts, ids, weights, backend="emulate")


@on_each_device
def test_a_layer_compiles_whole_for_any_batch(device):
    module = integrations.as_module(small_layer())
    function = compiled(lambda x: module(2 * x) * 2, device, dynamic=True)
    for count in (6, 10):
        x = to_torch(tokens(count), device)
        expected = small_layer()(2 * x, backend="emulate") * 2
        assert_same_bits(function(x.view(2, -1, H)), expected.view(2, -1, H))
        assert_same_bits(module(2 * x) * 2, expected)


@on_each_device
def test_experts_compile_whole_with_their_weights_as_tensors(device):
    (w1, w2, config), fused_experts = vllm_arguments(device), compat.fused_experts
    expert_map = torch.arange(len(w1), dtype=torch.int32, device=device)
    function = compiled(
        lambda x, ids, weights: fused_experts(x, w1, w2, weights, ids, expert_map=expert_map, quant_config=config),
        device,
    )
    for count in (5, 9):
        assert_same_bits(function(*batch(count, device)), emulated(*batch(count, device)))


def test_the_op_keeps_torchs_rules():
    from torch.fx.experimental.proxy_tensor import make_fx

    (x, ids, weights), (w1, w2, config) = batch(3, "cpu"), vllm_arguments("cpu")
    module, checks = integrations.as_module(small_layer().experts), ("test_schema", "test_faketensor")
    (call,) = (node for node in make_fx(module)(x, ids, weights).graph.nodes if "numoe" in str(node.target))
    torch.library.opcheck(torch.ops.numoe.run, (call.args[0], [x, ids, weights]), test_utils=checks)
    assert_same_bits(module(x, ids, weights), compat.fused_experts(x, w1, w2, weights, ids, quant_config=config))


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("wants_gradient", ["x", "w1"])
def test_both_ops_carry_gradients(compile, wants_gradient):
    (x, ids, weights), (w1, w2, _) = batch(3, "cpu"), vllm_arguments("cpu", "bf16")
    module, fused_experts = integrations.as_module(small_layer("bf16").experts), compat.fused_experts

    def function(x, w1):
        return module(x, ids, weights) if wants_gradient == "x" else fused_experts(x, w1, w2, weights, ids)

    exact = numoe.fused_experts_backward(x, x, small_layer("bf16").experts, ids, weights)
    leaf, expected = (x, exact.x) if wants_gradient == "x" else (w1, torch.cat([exact.gate, exact.up], 1).bfloat16())
    leaf.requires_grad_()
    y = (compiled(function, "cpu") if compile else function)(x, w1)
    assert_same_bits(y, emulated(x, ids, weights, "bf16"))
    y.backward(x.detach())
    assert_same_bits(leaf.grad, expected)


def test_a_copy_of_a_module_outlives_the_original():
    module, x = integrations.as_module(small_layer()), to_torch(tokens(2))
    twin, original = copy.deepcopy(module), weakref.ref(module)
    del module
    assert original() is None
    assert_same_bits(twin(x), small_layer()(x))


def test_a_wrong_call_is_named():
    with pytest.raises(TypeError, match="layer is a str"):
        integrations.as_module("granite")
    with pytest.raises(TypeError, match="one of Experts takes x, ids and weights"):
        integrations.as_module(small_layer().experts)(to_torch(tokens(2)))


@on_each_device
def test_remembered_plans_read_the_weights_in_place_and_own_none(device):
    from numoe.integrations.torch_experts import FusedWeights

    (x, ids, weights), (w1, w2, config) = batch(4, device), vllm_arguments(device)

    def run():
        return numoe.fused_experts(x, FusedWeights(w1, w2, config.w1_scale, config.w2_scale).remembered(), ids, weights)

    assert_same_bits(run(), emulated(x, ids, weights))
    config.w2_scale.mul_(2)
    assert_same_bits(run(), 2 * emulated(x, ids, weights))
    w2.view(torch.uint8).zero_()
    assert not run().any()
    storage = weakref.ref(w1.untyped_storage())
    w1 = None
    gc.collect()
    assert storage() is None


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["capture", "reduce-overhead"])
def test_both_ops_replay_with_new_routing(how):
    (w1, w2, config), fused_experts = vllm_arguments("cuda"), compat.fused_experts
    module = integrations.as_module(small_layer())
    small_layer().warmup(8)

    def function(x, ids, weights):
        return module(fused_experts(x, w1, w2, weights, ids, quant_config=config))

    if how == "capture":
        from numoe.bench import graphs

        held = batch(8, "cuda")
        captured = graphs.capture(lambda: function(*held))

        def replay(*arrays):
            torch._foreach_copy_(held, arrays)
            captured.graph.replay()
            return captured.result
    else:
        replay = compiled(function, "cuda", mode=how)
    for seed in range(1, 5):
        new = batch(8, "cuda", seed)
        assert_same_bits(replay(*new), small_layer()(emulated(*new), backend="emulate"))
