"""A call uses the weights as they are now, or the edit or the call raises."""

import numpy as np
import pytest

import numoe
from numoe.testing import assert_same_bits
from numoe.testing.synthetic import synthetic_layer
from tests.conftest import NEEDS_CUDA_EXTRA
from tests.numoe.api.support import E, moved, slots, small_layer, to_torch, tokens
from tests.numoe.torch_support import torch

ON_GPU = [pytest.param(device, "cuda", marks=pytest.mark.gpu) for device in ("cpu", "cuda")]
everywhere = pytest.mark.parametrize(("device", "backend"), [("cpu", "emulate"), *ON_GPU])


def matrices(device):
    return [to_torch(matrix.data.copy(), device) for matrix in small_layer("bf16").experts.matrices]


def run(experts, device, backend):
    x, ids, weights = (to_torch(array, device) for array in (tokens(3), *slots(3)))
    with torch.no_grad():
        return numoe.fused_experts(x, experts, ids, weights, backend=backend)


def test_weights_that_move_to_shared_memory_are_found_there():
    layer, x = moved(small_layer("bf16"), lambda array: to_torch(array.copy()).clone()), to_torch(tokens(3))
    expected = layer(x, backend="emulate")
    for tensor in (layer.router_weight, *(matrix.data for matrix in layer.experts.matrices)):
        tensor.share_memory_()
    layer.experts.down.data.neg_()
    assert_same_bits(layer(x, backend="emulate"), -expected)


@everywhere
@pytest.mark.parametrize("transposed", [False, True])
def test_an_edit_is_followed(transposed, device, backend):
    gate, up, down = matrices(device)
    down = down.mT.contiguous().mT if transposed else down
    experts = numoe.Experts(gate, up, down)
    before = run(experts, device, backend)
    down.neg_()
    assert_same_bits(run(experts, device, backend), -before)


@everywhere
def test_an_edit_of_a_16_bit_bias_is_followed(device, backend):
    gate, up, down = matrices(device)
    bias = torch.zeros(E, down.shape[1], dtype=torch.bfloat16, device=device)
    experts = numoe.Experts(gate, up, down, down_bias=bias)
    run(experts, device, backend)
    bias.add_(1)
    expected = run(numoe.Experts(gate, up, down, down_bias=bias.float()), device, "emulate")
    assert_same_bits(run(experts, device, backend), expected)


@everywhere
def test_a_fused_optimisers_step_is_followed(device, backend):
    gate, up, down = matrices(device)
    stored = torch.nn.Parameter(down.mT.contiguous())
    experts = numoe.Experts(gate, up, stored.mT)
    before = run(experts, device, backend)
    stored.grad = torch.ones_like(stored)
    torch.optim.Adam([stored], lr=0.1, fused=True).step()
    after = run(experts, device, backend)
    assert_same_bits(after, run(numoe.Experts(gate, up, stored.mT.contiguous()), device, "emulate"))
    assert not torch.equal(after, before)


@everywhere
def test_a_write_that_no_library_sees_can_be_announced(device, backend):
    gate, up, down = matrices(device)
    experts = numoe.Experts(gate, up, down := down.mT.contiguous().mT)
    before = run(experts, device, backend)
    down.data.neg_()
    experts.refresh()
    assert_same_bits(run(experts, device, backend), -before)


@NEEDS_CUDA_EXTRA
def test_an_edit_of_numpy_weights_that_kernels_read_repacked_is_followed():
    backend = "interpret"
    experts = synthetic_layer("gguf_f32", experts=2, hidden=32, width=32).experts
    arguments = tokens(1, 32), experts, np.int32([[1]]), np.float32([[1]])
    before = numoe.fused_experts(*arguments, backend=backend)
    np.negative(experts.down.data, out=experts.down.data)
    assert_same_bits(numoe.fused_experts(*arguments, backend=backend), -before)


@pytest.mark.gpu
def test_numpy_weights_are_read_only_while_a_gpu_has_a_copy():
    layer, x = moved(small_layer("bf16"), np.copy), tokens(3)
    before, down = layer(x, backend="cuda"), layer.experts.down.data
    with pytest.raises(ValueError, match="read-only"):
        np.negative(down, out=down)
    down.flags.writeable = True
    np.negative(down, out=down)
    assert_same_bits(layer(x, backend="cuda"), -before)
    del layer
    assert down.flags.writeable
