"""The types against the `gguf` package, and the recipe against its definition."""

import ml_dtypes
import numpy as np
import pytest

import numoe
from emulate.activations.elementary import fma
from emulate.formats.ggml import BLOCK_TYPES, TYPE_NAMES
from emulate.formats.ggml_fields import Codebook
from numoe.ops.fma.layout import pack
from numoe.selftest.inputs import random_weights
from numoe.selftest.plan import MIXES
from numoe.testing import assert_same_bits
from numoe.testing.synthetic import normal, synthetic_layer, synthetic_tokens


@pytest.mark.parametrize("name", TYPE_NAMES)
def test_any_bytes_decode_as_in_the_gguf_package(name):
    gguf = pytest.importorskip("gguf")
    format, kind = numoe.Format(name), gguf.GGMLQuantizationType[name.removeprefix("gguf_").upper()]
    data = np.random.default_rng(0).integers(0, 256, gguf.quant_shape_to_byte_shape((600, 512), kind), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, kind)
    assert 0.9 < np.isfinite(expected).mean() < 1
    assert_same_bits(numoe.Quantized(data.view(format.dtype), None, name).dequantize(), expected)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_quantising_loses_what_the_codes_width_explains(name):
    x = normal((16, 512), 0, "x", dtype=np.float32)
    error = np.linalg.norm(numoe.quantize(x, name, backend="emulate").dequantize() - x) / np.linalg.norm(x)
    kind = BLOCK_TYPES[name]
    bits = 8 * kind.size / kind.values - 0.5 if isinstance(kind.codes, Codebook) else kind.codes.bits
    assert 0.95 < error * 2**bits < 1.9


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_finite_values_stay_finite_and_zeros_stay_zero(name):
    x = np.float32([[0], [1e-30], [3e38], [-3e38]]) * normal((4, 256), 0, "x", dtype=np.float32).clip(-1, 1)
    values = numoe.quantize(x, name, backend="emulate").dequantize()
    assert np.isfinite(values).all() and not values[0].any()


@pytest.mark.parametrize("name", TYPE_NAMES)
def test_repacked_weights_are_little_larger(name):
    weights = random_weights(0, name, (2, 64, 512))
    packed = pack(weights.data, name, 512)
    assert (
        weights.data.nbytes <= packed.nbytes <= (1.8 if name.startswith(("iq2", "iq3")) else 1.35) * weights.data.nbytes
    )


def test_a_product_is_a_chain_of_fmas_in_each_segment_and_the_segments_in_order():
    x, weights = normal((2, 800), 0, "x", dtype=np.float32), random_weights(0, "q5_1", (1, 32, 800))
    values, expected = weights.dequantize()[0], np.zeros((2, 32), np.float32)
    for start in range(0, 800, 256):
        chain = np.float32(0)
        for column in range(start, min(start + 256, 800)):
            chain = fma(x[:, column, None], values[:, column], chain)
        expected += chain
    for arch in ("sm_80", "sm_90", "sm_120"):
        assert_same_bits(numoe.grouped_gemm(x, weights, np.int32([0, 2]), backend="emulate", arch=arch), expected)


@pytest.mark.parametrize("types", MIXES, ids="/".join)
def test_a_layer_has_float32_accuracy(types):
    layer, x = synthetic_layer(types, experts=4), synthetic_tokens(8, 512, dtype=np.float32)
    exact = layer.oracle(x)
    assert np.abs(layer(x, backend="emulate") - exact).max() < 3e-6 * np.abs(exact).max()


def test_the_routers_sums_do_not_depend_on_its_dtype():
    layer, x = synthetic_layer("q8_0", experts=4, hidden=64, width=32), synthetic_tokens(8, 64)
    narrow = numoe.MoELayer(layer.router_weight.astype(ml_dtypes.bfloat16), layer.routing, layer.experts)
    logits = narrow.trace(x, backend="emulate")["logits"]
    assert_same_bits(logits, narrow.trace(x.astype(np.float32), backend="emulate")["logits"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: numoe.quantize(np.ones((2, 96), np.float32), "q4_k"), "96 columns; q4_k needs a multiple of 256"),
        (lambda: numoe.Quantized(np.ones((2, 35), np.uint8), None, "q8_0"), "35 bytes; q8_0 needs a multiple of 34"),
        (lambda: numoe.Format("q4_k", block=(1, 32)), "GGUF type"),
        (lambda: numoe.Recipe(activations=numoe.Format("q8_0")), "does not fit activations"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
