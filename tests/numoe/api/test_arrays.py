"""NumPy arrays and torch's CPU tensors, in every layout."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import numoe
from numoe.testing import assert_same_bits
from tests.numoe.api.support import BF16, E, H, by_stages, every_format, moved, slots, small_layer, to_torch, tokens


def misaligned(array, by):
    buffer = np.empty(array.nbytes + 64, np.uint8)
    view = np.ndarray(array.shape, array.dtype, buffer, -buffer.ctypes.data % 32 + by)
    view[...] = array
    return view


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


LAYOUTS = {
    "transposed": np.asfortranarray,
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "every other": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "off by an element": lambda array: misaligned(array, array.itemsize),
    "off by a byte": lambda array: misaligned(array, 1),
    "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder()) if array.dtype.kind in "fi" else array,
    "read-only": read_only,
}


@pytest.mark.parametrize("format", ["fp8_block", "fp16"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_numpy_arrays_of_any_layout_are_honoured(any_backend, format, layout):
    layer, x, (ids, weights) = small_layer(format), tokens(5, dtype=np.float16), slots(5)
    odd = moved(layer, layout)
    assert_same_bits(odd(layout(x), backend=any_backend), layer(x, backend="emulate"))
    assert_same_bits(
        numoe.fused_experts(layout(x), odd.experts, layout(ids), layout(weights), backend=any_backend),
        numoe.fused_experts(x, layer.experts, ids, weights, backend="emulate"),
    )


def test_broadcast_arrays_are_honoured(any_backend):
    experts, row = small_layer().experts, (tokens(1), *slots(1))
    x, ids, weights = (np.broadcast_to(array, (3, array.shape[1])) for array in row)
    alone = numoe.fused_experts(row[0], experts, *row[1:], backend="emulate")
    assert_same_bits(numoe.fused_experts(x, experts, ids, weights, backend=any_backend), alone.repeat(3, axis=0))


def test_out_is_filled_and_returned_and_its_gaps_are_kept(any_backend):
    layer, x, buffer = small_layer(), tokens(4), np.full((H, 8), 7, BF16)
    out = buffer.T[::2]
    assert layer(x, out=out, backend=any_backend) is out
    assert_same_bits(out, layer(x, backend="emulate"))
    assert (buffer[:, 1::2] == 7).all()


def test_out_may_be_x(any_backend):
    experts, x, (ids, weights) = small_layer().experts, tokens(4), slots(4)
    expected = numoe.fused_experts(x, experts, ids, weights, backend="emulate")
    assert_same_bits(numoe.fused_experts(x, experts, ids, weights, out=x, backend=any_backend), expected)


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float64])
def test_logits_weights_and_biases_of_any_float_type_are_made_float32(any_backend, dtype):
    experts, x, (ids, weights) = small_layer().experts, tokens(4), slots(4)
    weights, logits = weights.astype(dtype), tokens(4, E, dtype=dtype)
    assert_same_bits(
        numoe.fused_experts(x, experts, ids, weights, backend=any_backend),
        numoe.fused_experts(x, experts, ids, weights.astype(np.float32), backend="emulate"),
    )
    routing, wide = numoe.Routing(3, scoring="sigmoid"), logits.astype(np.float32)
    routed = numoe.route(logits, routing, logits[0], backend=any_backend)
    for result, expected in zip(routed, numoe.route(wide, routing, wide[0], backend="emulate"), strict=True):
        assert_same_bits(result, expected)


def test_scales_may_be_stored_in_16_bits():
    q = numoe.Quantized(np.full((1, 32), 0x38, np.uint8), np.array([[3]], BF16), "fp8_block")
    assert_same_bits(q.scales, np.array([[3]], BF16))
    assert (q.dequantize() == 3).all()


@every_format
def test_torch_in_gives_torch_out(backend, format):
    torch = pytest.importorskip("torch")
    layer, x = small_layer(format), tokens(5)
    theirs, tensor = moved(layer, to_torch), to_torch(x).requires_grad_()
    trace = theirs.trace(tensor, backend=backend)
    results = [theirs(tensor, backend=backend), by_stages(theirs, tensor, trace["logits"], backend=backend)]
    for y in [*results, layer(tensor, backend=backend), trace["output"]]:
        assert (type(y), y.dtype, y.requires_grad) == (torch.Tensor, torch.bfloat16, True)
        assert torch.equal(y, to_torch(layer(x, backend="emulate")))
    assert trace["hidden"].data.dtype == theirs.experts.up.data.dtype == to_torch(layer.experts.up.data).dtype
    assert torch.equal(theirs.experts.up.dequantize(), to_torch(layer.experts.up.dequantize()))
    assert theirs.oracle(tensor).dtype == torch.float64
    assert isinstance(theirs(x, backend=backend), np.ndarray)


@pytest.mark.parametrize("element", ["e3m2", "e5m6", "e8m10", "int4", "int12", "int24", "nf4"])
def test_torch_holds_codes_of_every_width(element):
    format, x = numoe.Format(element), tokens(2, dtype=np.float32)
    again = numoe.Quantized(numoe.quantize(to_torch(x), format, backend="emulate").data, None, format)
    assert_same_bits(again.dequantize(), numoe.quantize(x, format, backend="emulate").dequantize())


@pytest.mark.parametrize("format", ["fp8_block", "mxfp8", "nvfp4"])
def test_torchs_fp8_codes_and_scales_can_be_pickled(format):
    q = numoe.quantize(to_torch(tokens(2)), format, backend="emulate")
    assert_same_bits(pickle.loads(pickle.dumps(q)), q)


def test_torch_views_are_honoured(backend):
    torch = pytest.importorskip("torch")
    layer, x = small_layer(), to_torch(tokens(4, dtype=np.float32))
    expected = layer(x, backend="emulate")
    lazily_negated = torch.complex(x, -x).conj().imag
    for view in (x.T.contiguous().T, torch.cat([x, x], dim=1)[:, H:], lazily_negated):
        assert_same_bits(layer(view, backend=backend), expected)
    out = torch.zeros(H, 4).T
    assert layer(x, out=out, backend=backend) is out
    assert_same_bits(out, expected)


def test_a_modules_weights_are_shared_and_its_conversion_is_noticed():
    torch = pytest.importorskip("torch")
    values = tokens(64, 32, dtype=np.float16).reshape(1, 64, 32).copy()
    module, memory = torch.nn.ParameterList([torch.from_numpy(values)]), weakref.ref(values)
    del values
    experts = numoe.Experts.from_fused(module[0], np.zeros((1, 32, 32), np.float16))
    assert experts.up.data.data_ptr() == module[0][:, 32:].data_ptr()
    module.float()
    assert memory() is not None
    with pytest.raises(RuntimeError, match=r"gate_up was float16 \[1, 64, 32\] on the host .* is float32"):
        experts.up.dequantize()


def test_torch_tensors_that_cannot_be_read_or_written_are_refused():
    torch = pytest.importorskip("torch")
    layer, x = small_layer(), torch.zeros(2, H)
    with pytest.raises(ValueError, match="x is on the device meta"):
        layer(x.to("meta"))
    with pytest.raises(TypeError, match=r"x is a torch\.sparse_coo tensor"):
        layer(x.to_sparse())
    with pytest.raises(ValueError, match="out requires a gradient"):
        layer(x, out=x.clone().requires_grad_())
    with pytest.raises(ValueError, match="its elements must not overlap"):
        layer(x, out=x[:1].expand(2, H))
    with pytest.raises(ValueError, match="out is a lazily negated view"):
        layer(x, out=torch.complex(x, x).conj().imag)
    with pytest.raises(TypeError, match="data has dtype float8_e4m3fnuz; it must be float8_e4m3fn or uint8"):
        numoe.Quantized(x.to(torch.float8_e4m3fnuz), torch.ones(1, 2), "fp8_block")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_of_a_layer_has_its_own_memory(duplicate):
    original, x = moved(small_layer(), np.copy), tokens(3)
    expected = original(x, backend="emulate")
    twin = duplicate(original)
    original.experts.up.data[...] = original.router_weight[...] = 0
    assert not original(x, backend="emulate").any()
    del original
    gc.collect()
    assert_same_bits(twin(x, backend="emulate"), expected)
