"""Dot products recorded on GPUs: `.target` alone must pick their arithmetic. Tiles are in test_blackwell.py."""

import numpy as np
import pytest

import ptx
from tests.emulate.recordings import recorded
from tests.ptx.interpreter.probes.tensors import descriptor, listed
from tests.ptx.interpreter.probes.writer import Probe


def diagonal(probe, count):
    """A warp takes eight dot products, as the diagonal of the upper half of %r40 to %r43."""
    probe.record("even", "%r40")
    probe.record("odd", "%r41")
    results, row = probe.run(ptx.interpret), np.arange(count)
    holder = 4 * row + row % 8 // 2
    return np.where(row % 2, results["odd"][holder], results["even"][holder])


def load_rows(probe, register, rows):
    """Each four threads get a row's words, as the upper half of a fragment. Returns how many each thread has."""
    words = np.ascontiguousarray(rows.view(np.uint32).reshape(len(rows), -1, 4).swapaxes(1, 2))
    probe.pointer("%d0", words, per_thread=words[0, 0].nbytes)
    for index in range(words.shape[2]):
        probe += f"ld.global.b32 %r{register + index}, [%d0 + {4 * index}];"
    return words.shape[2]


def mma_sync(target, type_, a, b, c):
    probe = Probe((160,), (len(a) // 40,), target=target)
    halves = load_rows(probe, 10, a)
    load_rows(probe, 20, b)
    probe.pointer("%d0", c.repeat(4), per_thread=4)
    probe += "ld.global.b32 %r30, [%d0]; mov.b32 %r1, 0;"
    rows = ", ".join(f"%r{10 + half}, %r1" for half in range(halves))
    probe += f"mma.sync.aligned.m16n8k{a.shape[1]}.row.col.f32.{type_}.{type_}.f32"
    probe += f"{listed(40, 4)}, {{{rows}}}, {listed(20, halves)}, {{%r30, %r30, %r1, %r1}};"
    return diagonal(probe, len(a))


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("a100_wmma_f16", "sm_80"),
        ("a100_wmma_bf16", "sm_80"),
        ("a100_wmma_f16", "sm_86"),
        ("ada_wmma_f16", "sm_89"),
        ("ada_wmma_bf16", "sm_89"),
        ("ada_mmasync_e4m3", "sm_89"),
        ("h100_wmma_f16", "sm_90"),
        ("h100_wmma_bf16", "sm_90"),
        ("h100_mmasync_e4m3", "sm_90"),
        ("b200_wmma_f16", "sm_100"),
        ("b200_wmma_bf16", "sm_100"),
    ],
)
def test_mma_sync_gives_the_recorded_results(name, target):
    a, b, c, d = map(recorded(name).get, "abcd")
    assert np.array_equal(mma_sync(target, name.split("_")[-1], a, b, c), d)


@pytest.mark.parametrize("type_", ["e4m3", "e5m2"])
def test_wgmma_gives_the_recorded_results(type_):
    """All four warps of a block share B, so each takes the same eight dot products."""
    a, b, d = map(recorded(f"h100_wgmma_{type_}").get, "abd")
    probe = Probe((128,), (len(a) // 8,), shared_bytes=256)
    for register, rows in ((10, a), (20, b)):
        load_rows(probe, register, rows.reshape(-1, 8, 32).repeat(4, axis=0).reshape(-1, 32))
    probe += "mad.lo.u32 %r2, %lane, 4, %shared; st.shared.b32 [%r2], %r20; st.shared.b32 [%r2 + 128], %r21;"
    probe += descriptor("%d6", 0, 0, 128, 256) + "mov.b32 %r1, 0; fence.proxy.async; bar.sync 0;"
    probe += f"wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n8k32.f32.{type_}.{type_}"
    probe += f"{listed(40, 4)}, {{%r10, %r1, %r11, %r1}}, %d6, 0, 1, 1;"
    probe += "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
    assert np.array_equal(diagonal(probe, 4 * len(a)).reshape(-1, 4, 8)[:, 0].ravel(), d)


@pytest.mark.parametrize(("target", "kept"), [("sm_80", 0), ("sm_86", 0), ("sm_89", 0), ("sm_90", 2.0**-22)])
def test_ampere_and_ada_keep_a_bit_less_than_hopper(target, kept):
    """Eight products of 2^-25 join a running value of 1."""
    a, b = (np.pad(np.full((40, 8), 2.0**power, np.float16), ((0, 0), (0, 8))) for power in (-12, -13))
    d = mma_sync(target, "f16", a, b, np.ones(40, np.float32))
    assert set(d.astype(np.uint32).view(np.float32).tolist()) == {1 + kept}


@pytest.mark.parametrize(("target", "type_", "dtype"), [("sm_75", "f16", np.uint16), ("sm_80", "e4m3", np.uint8)])
def test_a_target_whose_arithmetic_is_unknown_is_refused(target, type_, dtype):
    zeros = np.zeros((40, 32), np.uint8).view(dtype)
    with pytest.raises(ptx.PTXError, match=rf"needs a \.target among .*sm_89.*, not {target}"):
        mma_sync(target, type_, zeros, zeros, np.zeros(40, np.float32))
