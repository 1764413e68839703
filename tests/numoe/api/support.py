"""Small layers and inputs that the tests of the public API share."""

from functools import cache

import ml_dtypes
import numpy as np
import pytest

import numoe
from numoe.testing.bits import to_numpy
from numoe.testing.synthetic import normal, synthetic_layer

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
E, H, I, K = 8, 256, 128, 2  # noqa: E741
FORMATS = ["fp8_block", "bf16", "fp16"]
# Against the oracle. E4M3 keeps 4 bits and costs about 2.7% at each of three places; bf16 keeps 8, fp16 11.
ERROR_BOUNDS = {"fp8_block": 0.07, "bf16": 0.006, "fp16": 0.003}

every_format = pytest.mark.parametrize("format", FORMATS)


@cache
def small_layer(format="fp8_block", hidden=H, width=I):
    return synthetic_layer(format, experts=E, hidden=hidden, width=width, routing=numoe.Routing(top_k=K))


def tokens(count, hidden=H, *, seed=0, dtype=BF16):
    return normal((count, hidden), seed, "test tokens", dtype=dtype)


def slots(count, *, seed=0):
    """Distinct ids and positive weights for each token."""
    ids = np.argsort(normal((count, E), seed, "test ids", dtype=np.float32), axis=1)[:, :K].astype(np.int32)
    return ids, np.abs(normal((count, K), seed, "test weights", dtype=np.float32)) + np.float32(0.1)


def exact_experts(x, experts, ids, weights):
    """`fused_experts` in float64, written as plainly as can be."""
    gate, up, down = (to_numpy(q.dequantize()).astype(float) for q in (experts.gate, experts.up, experts.down))
    y = np.zeros(x.shape)
    for (token, slot), expert in np.ndenumerate(ids):
        if 0 <= expert < len(gate):
            g, u = gate[expert] @ x[token].astype(float), up[expert] @ x[token].astype(float)
            y[token] += float(weights[token, slot]) * (down[expert] @ (g / (1 + np.exp(-g)) * u))
    return y


def relative_error(y, exact):
    return np.linalg.norm(to_numpy(y).astype(float) - exact) / np.linalg.norm(exact)


def checked_experts(x, experts, ids, weights, backend):
    """`fused_experts`, once it has been seen to be near the exact result and to have the emulator's bits."""
    y = numoe.fused_experts(x, experts, ids, weights, backend=backend)
    assert relative_error(y, exact_experts(x, experts, ids, weights)) < ERROR_BOUNDS[str(experts.gate.format)]
    if backend != "emulate":
        numoe.testing.assert_same_bits(y, numoe.fused_experts(x, experts, ids, weights, backend="emulate"))
    return y


def to_torch(array, device="cpu"):
    """A copy, made without numoe."""
    torch = pytest.importorskip("torch")
    bits = torch.from_numpy(np.array(array, order="C").view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name)).to(device)


def moved(layer, convert):
    """The layer with `convert` applied to each of its arrays."""

    def matrix(q):
        return numoe.Quantized(convert(q.data), None if q.scales is None else convert(q.scales), q.format)

    experts = numoe.Experts(*map(matrix, (layer.experts.gate, layer.experts.up, layer.experts.down)))
    return numoe.MoELayer(convert(layer.router_weight), layer.routing, experts)


def fused(experts):
    """The codes and scales of gate and up, one after the other."""
    gate, up = experts.gate, experts.up
    scales = None if gate.scales is None else np.concatenate([gate.scales, up.scales], axis=1)
    return np.concatenate([gate.data, up.data], axis=1), scales


def by_stages(layer, x, logits, **options):
    """The layer, rebuilt from the public stages."""
    experts, format = layer.experts, str(layer.experts.gate.format)
    ids, weights = numoe.route(logits, layer.routing, layer.selection_bias, **options)
    rows, offsets, positions = numoe.gather(x, ids, experts.gate.shape[0], format=format, **options)
    gate, up = (numoe.grouped_gemm(rows, b, offsets, **options) for b in (experts.gate, experts.up))
    down = numoe.grouped_gemm(numoe.activate(gate, up, format=format, **options), experts.down, offsets, **options)
    return numoe.scatter(down, positions, weights, dtype=x.dtype, **options)
