"""The emulator against recorded digests. They bind the bits: a change that fails here breaks saved results."""

import json
from pathlib import Path

import pytest

from emulate.formats import FORMAT_NAMES
from numoe.selftest.plan import FORMATS
from tests.numoe.kernels.record_digests import digests

RECORDINGS = [json.loads(path.read_text()) for path in sorted(Path(__file__).with_name("digests").glob("*.json"))]
# An alias has the very record of its original, so those are left to `-m slow`.
EFFORT = {"sm_90": (), **dict.fromkeys(["sm_80", "sm_89", "sm_100", "sm_120"], pytest.mark.thorough)}
CASES = [
    pytest.param(backend, arch, format, recorded, marks=marks, id=f"{backend}-{arch}-{format}")
    for recording in RECORDINGS
    for arch in [recording["arch"]]
    for backend, marks in (("emulate", EFFORT.get(arch, pytest.mark.slow)), ("cuda", pytest.mark.gpu(arch=arch)))
    for format, recorded in recording["digests"].items()
]


def test_a_recording_says_whether_it_comes_from_a_gpu():
    sources = {(recording["backend"], recording["device"]) for recording in RECORDINGS}
    assert sources == {("cuda", "NVIDIA H100 80GB HBM3"), ("emulate", "the emulator")}


@pytest.mark.parametrize("arch", FORMATS)
def test_every_format_has_digests_on_every_architecture_with_kernels(arch):
    recorded = {format for recording in RECORDINGS if recording["arch"] == arch for format in recording["digests"]}
    assert set(FORMAT_NAMES) - recorded == set()


@pytest.mark.parametrize(("backend", "arch", "format", "recorded"), CASES)
def test_the_recorded_digests_come_back(backend, arch, format, recorded):
    assert digests(format, backend, arch) == recorded
