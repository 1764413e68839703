"""The orders in which kernels read weights."""

import numpy as np
import pytest

import numoe
from emulate.formats.ggml import BLOCK_TYPES, TYPE_NAMES
from emulate.formats.quantizers import dequantize
from emulate.recipe import resolve_recipe
from numoe.arrays.host import HOST
from numoe.arrays.tensor import BFLOAT16
from numoe.engine.backends import choose_backend
from numoe.engine.emulated import as_arrays
from numoe.selftest.inputs import random_weights
from numoe.selftest.plan import FORMATS
from numoe.testing import assert_same_bits
from tests.numoe.kernels.made_up import MADE_UP

pytest.importorskip("numba_cuda", reason="needs the extra cu12 or cu13")


def layout_of(arch, weights, recipe=None):
    return choose_backend("interpret", arch, None).layout(weights, resolve_recipe(recipe, weights, arch))


def round_trip(weights, arch, recipe=None):
    layout = layout_of(arch, weights.format, recipe)
    return dequantize(as_arrays(layout.unpack(layout.of(weights.stored, HOST), HOST)))


@pytest.mark.parametrize(
    ("arch", "format"), [(arch, name) for arch, names in FORMATS.items() for name in (*names, *TYPE_NAMES)]
)
def test_each_layout_survives_a_round_trip(arch, format):
    weights = random_weights(0, format, (2, 96, 256))
    assert_same_bits(round_trip(weights, arch), weights.dequantize())


@pytest.mark.parametrize("format", [*BLOCK_TYPES, *MADE_UP], ids=str)
def test_so_do_weights_that_are_decoded(format):
    weights = random_weights(0, format, (2, 96, 256 if format in BLOCK_TYPES else 288))
    values, expected = round_trip(weights, "sm_90", numoe.Recipe(activations="bf16")), weights.dequantize()
    if weights.format.block and weights.format.block[1] % 16:  # Those are decoded when they are packed.
        expected = expected.astype(BFLOAT16).astype(np.float32)
    assert_same_bits(values, expected)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8", "int4_g32", "int4_g128", "uint4_g32", *BLOCK_TYPES])
def test_packed_weights_are_little_larger(format):
    weights = random_weights(0, format, (1, 64, 1024))
    packed = layout_of("sm_90", weights.format, numoe.Recipe(activations="bf16")).of(weights.stored, HOST)
    assert 8 * packed.data.strides[0] <= (
        1.75 if str(weights.format).startswith(("q2", "iq2", "iq3")) else 1.1
    ) * weights.format.stored_bits(weights.shape)


@pytest.mark.parametrize("part", ["data", "zero_points"])
def test_a_code_that_its_bits_cannot_hold_is_refused(part):
    weights = random_weights(0, numoe.Format("uint4", block=(1, 32)), (1, 32, 32))
    getattr(weights, part)[0, 0, 0] = 16
    with pytest.raises(ValueError, match="of these weights is outside the range of uint4"):
        layout_of("sm_90", weights.format).of(weights.stored, HOST)
    if part == "zero_points":
        with pytest.raises(ValueError, match="a zero point of these weights is outside the range"):
            weights.dequantize()


@pytest.mark.parametrize(
    "format", ["mxfp8", "nvfp4", "fp8_block", "fp8_channel", "uint4_g32", "q4_k", *MADE_UP], ids=str
)
def test_arrays_of_any_strides_are_packed_alike(format):
    def by_columns(array):
        return array if array is None or array.ndim < 3 else array.swapaxes(1, 2).copy().swapaxes(1, 2)

    dense = random_weights(0, format, (2, 32, 256))
    data, scales, zero_points = map(by_columns, (dense.data, dense.scales, dense.zero_points))
    strided = numoe.Quantized(data, scales, dense.format, global_scale=dense.global_scale, zero_points=zero_points)
    layout = layout_of("sm_90", dense.format, numoe.Recipe(activations="bf16"))
    assert_same_bits(*(HOST.read(layout.of(each.stored, HOST).data) for each in (strided, dense)))


def test_a_matrix_holds_two_layouts_at_once():
    torch = pytest.importorskip("torch")  # On the host, only copies of arrays that count their writes are kept.
    weights = numoe.quantize(torch.randn(2, 128, 256), "mxfp4", backend="emulate")
    layouts = [layout_of(arch, weights.format) for arch in ("sm_100", "sm_120")]
    first, again = ([layout.of(weights.stored, HOST).scales.address for layout in layouts] for _ in range(2))
    assert first == again and len(set(first)) == 2
