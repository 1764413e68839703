"""The orders in which kernels read weights."""

import numpy as np
import pytest

from emulate.architectures import ARCHITECTURES_WITH_RECIPES
from emulate.formats import resolve_format
from emulate.formats.presets import FORMAT_NAMES
from emulate.recipe import resolve_recipe
from numoe.arrays.host import HOST, host_array
from numoe.engine.backends import choose_backend
from numoe.selftest.inputs import random_weights
from numoe.testing import assert_same_bits

pytest.importorskip("numba_cuda", reason="needs the extra cu12 or cu13")


def layout_of(arch, weights):
    return choose_backend("interpret", arch, None).layout(weights, resolve_recipe(None, weights, arch))


@pytest.mark.parametrize("arch", ARCHITECTURES_WITH_RECIPES)
@pytest.mark.parametrize("format", FORMAT_NAMES)
def test_each_layout_survives_a_round_trip(format, arch):
    weights = random_weights(0, format, (2, 96, 256))
    layout, plain = layout_of(arch, resolve_format(format)), weights.stored.on_host()
    for back, original in zip(layout.unpack(layout.of(weights.stored, HOST), HOST), plain, strict=True):
        if original is not None and original is not plain.format:
            assert_same_bits(host_array(back).view(np.uint8), host_array(original).view(np.uint8))


def test_a_matrix_holds_two_layouts_at_once():
    torch = pytest.importorskip("torch")  # On the host, only copies of arrays that count their writes are kept.
    import numoe

    weights = numoe.quantize(torch.randn(2, 128, 256), "mxfp4", backend="emulate")
    layouts = [layout_of(arch, weights.format) for arch in ("sm_100", "sm_120")]
    first, again = ([layout.of(weights.stored, HOST).scales.address for layout in layouts] for _ in range(2))
    assert first == again and len(set(first)) == 2
