"""Torch's, CuPy's and Numba's GPU arrays, and the promise that a call on them is asynchronous."""

import time
import weakref
from contextlib import contextmanager

import numpy as np
import pytest

import numoe
from numoe.testing import assert_same_bits
from tests.numoe.api.support import (
    BF16,
    FP8,
    E,
    H,
    K,
    by_stages,
    every_format,
    fused,
    moved,
    slots,
    small_layer,
    to_torch,
    tokens,
)

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

BUSY_CYCLES = 10**9  # About half a second: far longer than a call takes, unless it compiles or waits.


def cuda(array):
    return to_torch(array, "cuda")


class Torch:
    put = staticmethod(cuda)

    def __init__(self):
        self.type, self.stream = torch.Tensor, torch.cuda.Stream()
        self.handle = self.stream.cuda_stream

    @contextmanager
    def on_stream(self, array):
        with torch.cuda.stream(self.stream):
            yield array

    def copy(self, target, source):
        target.copy_(source)


class CuPy:
    def __init__(self):
        self.cupy = pytest.importorskip("cupy")
        self.type, self.stream = self.cupy.ndarray, self.cupy.cuda.Stream(non_blocking=True)
        self.handle = self.stream.ptr

    def put(self, array):
        bits = self.cupy.asarray(np.array(array, order="C").view(f"u{array.itemsize}"))
        return bits if array.dtype == FP8 else self.type(bits.shape, array.dtype, bits.data)

    @contextmanager
    def on_stream(self, array):
        with self.stream:
            yield array

    def copy(self, target, source):
        target.data.copy_from_device_async(source.data, source.nbytes, self.stream)


class Numba:
    def __init__(self):
        from numba import cuda
        from numba.cuda.cudadrv.devicearray import DeviceNDArray

        self.cuda, self.type, self._torch_stream = cuda, DeviceNDArray, torch.cuda.Stream()
        self.handle = self._torch_stream.cuda_stream  # Numba's own streams wait for the default one, hiding a mistake.
        self.stream = cuda.external_stream(self.handle)

    def put(self, array):
        bits = self.cuda.to_device(np.array(array, order="C").view(f"u{array.itemsize}"))
        return bits if array.dtype == FP8 else self.type(bits.shape, bits.strides, array.dtype, gpu_data=bits.gpu_data)

    @contextmanager
    def on_stream(self, array):
        yield array.bind(self.stream)

    def copy(self, target, source):
        self.cuda.cudadrv.driver.device_to_device(target, source, source.nbytes, stream=self.stream)


@pytest.fixture(params=[Torch, CuPy, Numba])
def library(request):
    return request.param()


@pytest.mark.parametrize("format", ["fp8_block", "bf16"])
@pytest.mark.parametrize("name", ["auto", "cuda", "emulate"])
def test_results_come_back_as_the_tokens_kind(library, format, name):
    layer, x = small_layer(format), tokens(5)
    expected = layer.trace(x, backend="emulate")
    theirs, x_there = moved(layer, library.put), library.put(x)
    routed = library.put(expected["ids"]), library.put(expected["weights"])
    quantized = numoe.quantize(x_there, format, role="activation", backend=name)
    for y in (
        layer(x_there, backend=name),
        theirs(x_there, backend=name),
        theirs.trace(x_there, backend=name)["output"],
        numoe.fused_experts(x_there, theirs.experts, *routed, backend=name),
        numoe.fused_experts(quantized, theirs.experts, *routed, backend=name),
        by_stages(theirs, x_there, library.put(expected["logits"]), backend=name),
    ):
        assert isinstance(y, library.type)
        assert_same_bits(y, expected["output"])
    assert isinstance(quantized.data, library.type)
    assert_same_bits(
        quantized.dequantize(), numoe.quantize(x, format, role="activation", backend="emulate").dequantize()
    )
    assert_same_bits(theirs(x, backend=name), expected["output"])


@pytest.mark.parametrize("name", ["cuda", "emulate"])
def test_out_and_no_tokens(library, name):
    layer, x, out = small_layer(), library.put(tokens(5)), library.put(tokens(5, seed=1))
    assert layer(x, out=out, backend=name) is out
    assert_same_bits(out, layer(tokens(5), backend="emulate"))
    assert_same_bits(layer(library.put(tokens(0)), backend=name), np.empty((0, H), BF16))


def test_after_warmup_a_call_is_queued_on_the_callers_stream_and_does_not_wait(library):
    layer = moved(small_layer(), np.copy)  # A layer that no earlier test has run.
    layer.warmup(300, backend="cuda")
    for count in (1, 77, 300):
        x, filled_later = library.put(tokens(count)), library.put(np.zeros((count, H), BF16))
        torch.cuda.synchronize()
        stream = torch.cuda.ExternalStream(library.handle)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(BUSY_CYCLES)
        with library.on_stream(filled_later) as filled_later:
            library.copy(filled_later, x)
            y = layer(filled_later, backend="cuda")
            assert not stream.query()
        torch.cuda.synchronize()
        assert_same_bits(y, layer(tokens(count), backend="emulate"))


@every_format
def test_torch_sees_no_synchronisation(format):
    layer, x = moved(small_layer(format), cuda), cuda(tokens(33))
    trace = layer.trace(x, backend="emulate")
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [
            layer(x),
            numoe.fused_experts(x, layer.experts, trace["ids"].long(), trace["weights"].double()),
            by_stages(layer, x, trace["logits"]),
        ]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for y in results:
        assert_same_bits(y, trace["output"])


@every_format
@pytest.mark.parametrize("count", [1, 200])
def test_a_captured_call_replays_with_new_tokens_and_routing(format, count):
    layer = moved(small_layer(format), np.copy)
    layer.warmup(256, backend="cuda")
    layer.experts.warmup(256, backend="cuda")
    inputs = x, ids, weights = [cuda(array) for array in (tokens(count), *slots(count))]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        whole, routed = layer(x), numoe.fused_experts(x, layer.experts, ids, weights)
    for seed in (1, 2):
        new = tokens(count, seed=seed), *slots(count, seed=seed)
        new[1][:, 0] = {1: -1, 2: 5}[seed]  # Other row counts than the captured call had.
        for tensor, values in zip(inputs, new, strict=True):
            tensor.copy_(cuda(values))
        later = layer(cuda(tokens(256, seed=9)))  # Neither call may spoil the other.
        graph.replay()
        assert_same_bits(whole, layer(new[0], backend="emulate"))
        assert_same_bits(routed, numoe.fused_experts(new[0], layer.experts, *new[1:], backend="emulate"))
        assert_same_bits(later, layer(tokens(256, seed=9), backend="emulate"))


def test_tokens_that_come_by_tma_are_read_from_each_calls_own_address():
    layer = small_layer("bf16")
    shared = numoe.Experts(*(q.data[:1] for q in (layer.experts.gate, layer.experts.up, layer.experts.down)))
    with_shared = numoe.MoELayer(layer.router_weight, layer.routing, layer.experts, shared=shared)
    batches, graphs = [tokens(700, seed=seed) for seed in range(3)], [torch.cuda.CUDAGraph() for _ in range(3)]
    with_shared(cuda(batches[0]), tactic="wide")
    inputs, results = list(map(cuda, batches)), []
    for graph, x in zip(graphs, inputs, strict=True):  # Each graph has scratch of its own.
        with torch.cuda.graph(graph):
            results.append(with_shared(x, tactic="wide"))
    for graph, x, y in zip(graphs, batches, results, strict=True):
        graph.replay()
        assert_same_bits(y, with_shared(x, backend="emulate"))


def test_a_call_captured_by_cupy_keeps_its_scratch_to_itself():
    library, layer = CuPy(), small_layer()
    layer.warmup(40, backend="cuda")
    x, new = library.put(tokens(40)), library.put(tokens(40, seed=1))
    torch.cuda.synchronize()
    with library.stream as stream:
        stream.begin_capture()
        y = layer(x)
        graph = stream.end_capture()
        bystanders = [library.cupy.zeros(1 << power, np.uint8) for power in range(9, 22)]
        library.copy(x, new)
        graph.launch(stream)
        stream.synchronize()
    assert_same_bits(y, layer(tokens(40, seed=1), backend="emulate"))
    assert not any(array.get().any() for array in bystanders)


def test_a_repeated_call_follows_its_arguments_and_is_refused_as_a_first_one_is():
    layer, (ids, weights) = moved(small_layer("bf16"), cuda), map(cuda, slots(5))
    memory = cuda(tokens(6)).flatten()
    for x in memory[: 5 * H].view(5, H), memory[H:].view(5, H):
        for factors in weights, weights.double(), weights.double(), torch._neg_view(weights), torch._neg_view(weights):
            expected = numoe.fused_experts(x, layer.experts, ids, factors, backend="emulate")
            assert_same_bits(numoe.fused_experts(x, layer.experts, ids, factors), expected)
        assert_same_bits(layer(x), layer(x, backend="emulate"))
    with pytest.raises(ValueError, match="x starts at an address that is no multiple of 16"):
        layer(memory[1 : 5 * H + 1].view(5, H))
    layer.experts.down.data.data = -layer.experts.down.data
    assert_same_bits(layer(x), layer(x, backend="emulate"))


@pytest.mark.parametrize("format", ["fp8_block", "fp8_channel"])
def test_a_repeated_call_follows_the_codes_and_scales_of_quantised_tokens(format):
    experts, (ids, weights) = small_layer(format).experts, map(cuda, slots(5))
    for x in [numoe.quantize(cuda(tokens(5, seed=seed)), format, role="activation") for seed in range(3)]:
        expected = numoe.fused_experts(x, experts, ids, weights, backend="emulate")
        assert_same_bits(numoe.fused_experts(x, experts, ids, weights), expected)


@pytest.mark.parametrize(
    ("format", "tactic", "count", "call"),
    [
        ("fp8_block", "unsorted_fused", 1, "layer"),
        ("fp8_block", "unsorted", 1, "layer"),
        ("fp8_block", "unsorted", 1, "experts"),
        ("fp8_block", "narrow16", 40, "layer"),
        ("fp8_block", "wide", 1100, "layer"),
        ("mxfp4", "mixed", 48 * E // K, "layer"),
        ("bf16", "wide", 600, "backward"),
    ],
)
def test_ten_thousand_replays_beside_another_kernel_give_the_same_bits(format, tactic, count, call):
    """Two batches take turns with one scratch, so that a kernel which reads it too early finds the other's values."""
    from numoe.bench import capture

    def results(x, **options):
        if call == "layer":
            return [layer(x, **options).view(torch.int16)]
        if call == "experts":
            return [numoe.fused_experts(x, layer.experts, *given_slots, **options).view(torch.int16)]
        gradients = layer.backward(x, x, **options)
        return [each.view(torch.int16) for each in (gradients.x, gradients.gate, gradients.up, gradients.down)]

    def count_wrong():
        for x, expected in batches:
            for ours, bits in zip(results(x, tactic=tactic), expected, strict=True):
                wrong.add_((ours != bits).sum())

    layer, wrong = small_layer(format, hidden=512, width=256), torch.zeros((), dtype=torch.int64, device="cuda")
    given_slots = [*map(cuda, slots(count))]
    batches = [(x := cuda(tokens(count, 512, seed=seed)), results(x, backend="emulate")) for seed in range(2)]
    captured = capture(count_wrong)
    other_stream, square = torch.cuda.Stream(), torch.ones(4096, 4096, dtype=torch.bfloat16, device="cuda")
    for _ in range(1000):
        with torch.cuda.stream(other_stream):
            square @ square
        for _ in range(10):
            captured.graph.replay()
    assert wrong.item() == 0


def eventually(condition):
    deadline = time.monotonic() + 5
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def test_a_call_captured_by_cupy_gives_its_memory_back_with_the_graph():
    library, layer = CuPy(), small_layer()
    layer.warmup(40, backend="cuda")
    x, pool = library.put(tokens(40)), library.cupy.cuda.MemoryPool()
    with library.cupy.cuda.using_allocator(pool.malloc), library.stream as stream:
        stream.begin_capture()
        layer(x)
        graph = stream.end_capture()
    graph.launch(stream)
    stream.synchronize()
    time.sleep(0.2)
    assert pool.used_bytes() > 0
    del graph
    assert eventually(lambda: pool.used_bytes() == 0)


@pytest.mark.parametrize("where", ["host", "gpu"])
def test_a_dropped_layer_lasts_as_long_as_its_queued_calls(where):
    layer = moved(small_layer("bf16"), np.copy if where == "host" else cuda)
    x, stream = cuda(tokens(9)), torch.cuda.Stream()
    expected, weights = layer(x).cpu(), weakref.ref(layer.experts.down.data)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(BUSY_CYCLES)
        y = layer(x)
    del layer
    assert weights() is not None and not stream.query()
    other = moved(small_layer("bf16"), lambda array: cuda(np.zeros_like(array)))  # It would get the freed memory.
    other(x)
    torch.cuda.synchronize()
    assert_same_bits(y, expected)
    assert eventually(lambda: weights() is None)


@every_format
def test_fused_weights_on_the_gpu_are_used_in_place(format):
    host, x = small_layer(format), cuda(tokens(6))
    data, scales = (None if array is None else cuda(array) for array in fused(host.experts))
    down = moved(host, cuda).experts.down
    experts = numoe.Experts.from_fused(numoe.Quantized(data, scales, format), down)
    assert experts.up.data.data_ptr() == data[:, data.shape[1] // 2 :].data_ptr()
    layer = numoe.MoELayer(cuda(host.router_weight), host.routing, experts)
    before = layer(x, backend="cuda")
    assert_same_bits(before, host(x, backend="emulate"))
    data.view(torch.uint8)[:, ::2] = 0
    after = layer(x, backend="cuda")
    assert not torch.equal(after, before)
    assert_same_bits(after, layer(x, backend="emulate"))


def test_dense_weights_are_quantised_where_they_are():
    gate_up, down = tokens(2 * 384).reshape(2, 384, H), tokens(2 * H, 192).reshape(2, H, 192)
    experts = numoe.Experts.from_fused(cuda(gate_up).requires_grad_(), cuda(down), format="fp8_block")
    expected = numoe.Experts.from_fused(gate_up, down, format="fp8_block", backend="emulate")
    assert (experts.up.data.is_cuda, experts.up.data.dtype) == (True, torch.float8_e4m3fn)
    for name in ("gate", "up", "down"):
        assert_same_bits(getattr(experts, name), getattr(expected, name))


def test_strided_tensors_are_honoured_or_refused_by_name():
    layer, x = small_layer(), cuda(tokens(6))
    expected, wide = layer(x, backend="emulate"), torch.cat([x, x, x], dim=1)
    assert_same_bits(layer(wide[:, H : 2 * H], backend="cuda"), expected)
    assert_same_bits(layer(x, out=torch.zeros_like(wide)[:, H : 2 * H], backend="cuda"), expected)
    ids, weights = map(cuda, slots(6))
    assert_same_bits(
        numoe.fused_experts(x, layer.experts, ids.T.contiguous().T, weights.T.contiguous().T, backend="cuda"),
        numoe.fused_experts(x, layer.experts, ids, weights, backend="emulate"),
    )
    for view in (x.T.contiguous().T, wide.roll(1, dims=1)[:, 1 : H + 1], x.repeat_interleave(2, dim=1)[:, ::2]):
        assert_same_bits(layer(view, backend="emulate"), expected)
        with pytest.raises(ValueError, match=r"\bx\b"):
            layer(view, backend="cuda")


def test_arrays_on_different_devices_are_refused():
    with pytest.raises(ValueError, match="ids is on the host; it must be on GPU 0"):
        numoe.fused_experts(cuda(tokens(2)), small_layer().experts, *slots(2))


def test_a_recipe_without_kernels_is_refused_by_the_gpu_and_emulated_by_auto(monkeypatch):
    monkeypatch.setattr("numoe.engine.backends._warned_of", set())
    layer, x, recipe = moved(small_layer(), cuda), cuda(tokens(2)), numoe.Recipe(promote_every=32)
    with pytest.raises(ValueError, match="backend 'cuda' cannot run this"):
        layer(x, backend="cuda", recipe=recipe)
    with pytest.warns(RuntimeWarning, match="CPU emulator"):
        assert_same_bits(layer(x, recipe=recipe), small_layer()(tokens(2), backend="emulate", recipe=recipe))
