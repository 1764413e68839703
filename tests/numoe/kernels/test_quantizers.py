"""The kernels that quantise to MXFP8, MXFP4 and NVFP4, in any role and on every architecture."""

import numpy as np
import pytest

import numoe
from emulate.formats import resolve_format
from numoe.selftest import inputs
from numoe.testing import assert_same_bits
from tests.conftest import NEEDS_CUDA_EXTRA
from tests.numoe.kernels.rigs import Rig, each_arch, launched_kernels

each_format = pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])


def agree(rig, call):
    assert_same_bits(call(backend=rig.backend, arch=rig.arch), call(backend="emulate", arch=rig.arch))


def around(values):
    """Each value and its neighbours in float32, with both signs."""
    values = np.asarray(values, np.float32)
    values = np.concatenate([np.nextafter(values, np.float32(0)), values, np.nextafter(values, np.float32(np.inf))])
    return np.concatenate([values, -values])


@each_arch
@each_format
def test_every_rounding_boundary_of_codes_and_scales(rig, format):
    largest = resolve_format(format).element_type.largest
    ties = around(np.arange(0, 6, 0.25))
    maxima = around(np.ldexp(largest, [-149, -130, -128, -127, -126, -125, -10, -9, 0, 100, 119]))
    x = np.zeros((len(ties) + len(maxima) + 2, 32), np.float32)
    x[: len(ties), 0], x[: len(ties), 17], x[: len(ties), [1, 16]] = ties, ties[::-1], largest
    x[len(ties) : -2, 3], x[len(ties) : -2, 19] = maxima, maxima[::-1] / 3
    x[-2:, 5] = np.inf, -np.nan
    agree(rig, lambda **where: numoe.quantize(x, format, role="activation", **where))


@each_arch
@each_format
@pytest.mark.parametrize(("role", "shape"), [("weight", (2, 13, 352)), ("weight", (5, 32)), ("activation", (9, 2080))])
def test_quantize(rig, format, role, shape):
    x = inputs.rows(1, shape, "bfloat16", wild=role == "activation")
    agree(rig, lambda **where: numoe.quantize(x, format, role=role, **where))


@NEEDS_CUDA_EXTRA
@pytest.mark.parametrize("format", ["bf16", "mxfp4", "fp8_channel", "nvfp4", "int4_g32"])
@pytest.mark.parametrize("part", [np.s_[:, :5], np.s_[:, :, :96]], ids=["half of the rows", "rows with gaps"])
def test_all_experts_are_quantised_in_one_launch(format, part):
    x = inputs.rows(5, (3, 10, 160), "float32", wild=False)[part]
    with launched_kernels() as launched:
        ours = numoe.quantize(x, format, backend="interpret")
    assert_same_bits(ours, numoe.quantize(x, format, backend="emulate"))
    assert len(launched) == 1


@pytest.mark.parametrize("format", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "rig",
    [
        *(pytest.param(Rig("brief", arch), marks=NEEDS_CUDA_EXTRA) for arch in ("sm_80", "sm_90")),
        pytest.param(Rig("gpu", "sm_90"), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_16_bit_types_saturate_only_finite_values_and_keep_the_smallest(rig, format):
    largest = resolve_format(format).element_type.largest
    values = around([0, 2.0**-149, 2.0**-133, 2.0**-24, 1, largest, 1.002 * largest, 3.4e38])
    x = np.resize(np.array([*values, np.inf, -np.inf, np.nan], np.float32), (2, 32))
    agree(rig, lambda **where: numoe.quantize(x, format, role="activation", **where))


@each_arch
@each_format
@pytest.mark.parametrize("quantized", [False, True])
def test_gather(rig, format, quantized):
    x, ids = inputs.rows(2, (9, 96), "float16", wild=True), inputs.indices(0, (9, 2), 3, "ragged")
    x = numoe.quantize(x, format, role="activation", backend="emulate") if quantized else x
    agree(rig, lambda **where: numoe.gather(x, ids, 3, format=format, **where)[0])


@each_arch
@each_format
def test_activate(rig, format):
    gate, up = (inputs.rows(seed, (11, 160), "bfloat16", wild=True) for seed in (3, 4))
    agree(rig, lambda **where: numoe.activate(gate, up, format=format, **where))
