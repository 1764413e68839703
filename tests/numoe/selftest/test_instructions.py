"""`emulate.mma` against single tensor-core instructions: recorded ones, and live where there is a GPU."""

from pathlib import Path

import numpy as np
import pytest

import ptx.runtime.cuda
from numoe.selftest import recording
from numoe.selftest.instructions import INSTRUCTIONS, disagreement, measure

RECORDINGS = Path(__file__).with_name("recordings")
RECORDED = [
    pytest.param(header["arch"], products, id=f"{header['arch']} {name}")
    for header, measured in map(recording.load, sorted(RECORDINGS.glob("*.npz")))
    for name, products in measured.items()
]


@pytest.mark.parametrize(("arch", "products"), RECORDED)
def test_the_emulator_reproduces_every_recorded_result(arch, products):
    assert disagreement(products, arch) is None


def test_the_h100_recording_reaches_each_corner():
    header, measured = recording.load(RECORDINGS / "sm_90.npz")
    assert "H100" in header["device"]
    assert list(measured) == list(map(str, INSTRUCTIONS["sm_90"]))
    for a, b, c, d, *_ in measured.values():
        assert np.isnan(a).any() and np.isnan(c).any() and (a == 0).any() and (b == 0).any()
        assert np.isnan(d).any() and np.isinf(d).any() and (d == 0).any()
        assert ((d != 0) & (abs(d) < np.finfo(np.float32).smallest_normal)).any()
        assert np.count_nonzero(c) > c.size // 2
    a, b, c, d, *_ = measured["wgmma bf16 x bf16"]
    finite_tiles = np.logical_and.reduce([np.isfinite(part).all(axis=(1, 2)) for part in (a, b, c)])
    assert np.isinf(d[finite_tiles]).any()  # An overflow, which the other types' products are too small for.


def test_one_wrong_bit_is_found_and_its_corner_named():
    products = recording.load(RECORDINGS / "sm_90.npz")[1]["wgmma fp16 x fp16"]
    products.d.view(np.uint32)[1, 2, 3] ^= 1
    assert "1 of 4096 results differ (1 in 'accumulators'); the first is at [1, 2, 3]" in disagreement(
        products, "sm_90"
    )


@pytest.mark.parametrize(
    ("arch", "instruction"),
    [
        pytest.param(arch, instruction, marks=pytest.mark.gpu(arch=arch), id=f"{arch} {instruction}")
        for arch, instructions in INSTRUCTIONS.items()
        for instruction in instructions
    ],
)
def test_the_emulator_agrees_with_the_gpu(arch, instruction):
    assert disagreement(measure(instruction, ptx.runtime.cuda.run, rounds=16), arch) is None
