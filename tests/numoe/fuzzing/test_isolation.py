"""Kernels that crash, hang or print, in a process of their own."""

import os
import threading
import time

import pytest

import numoe
from numoe.fuzzing import runner
from tests.numoe.fuzzing.kernels import plain

SMALL = {"tokens": range(20), "num_experts": 2, "top_k": 1, "hidden": 32, "width": 32}
ONE_SIZE = SMALL | {"tokens": 4}


@pytest.mark.slow
def test_a_crash_is_a_finding_and_replays_in_isolation(tmp_path):
    def kernel(x, experts, ids, weights):
        print("noise on standard output")
        if not len(x):
            os._exit(11)
        return plain(x, experts, ids, weights)

    (finding,) = numoe.fuzz(kernel, isolate=True, **SMALL).findings
    assert (finding.symptom, finding.pitfall) == ("crashed", "empty_batch")
    assert finding.evidence == "the process ended with status 11"
    assert "isolate=True" in finding.as_test("mine:kernel", "finding.npz")
    finding.save(tmp_path / "finding.npz")
    with pytest.raises(AssertionError, match="status 11"):
        numoe.testing.replay(kernel, tmp_path / "finding.npz", isolate=True)


def test_a_hang_is_a_finding_and_replays_with_its_timeout(tmp_path):
    def kernel(x, experts, ids, weights):
        time.sleep(600)

    report = numoe.fuzz(kernel, isolate=True, call_timeout=0.5, **ONE_SIZE)
    (finding,) = report.findings
    assert (finding.symptom, finding.evidence) == ("hung", "there was no answer in 0.5 s")
    finding.save(tmp_path / "finding.npz")
    with pytest.raises(AssertionError, match=r"no answer in 0\.5 s"):
        numoe.testing.replay(kernel, tmp_path / "finding.npz", isolate=True)


def test_a_forked_worker_does_not_hide_a_crash(tmp_path):
    done = tmp_path / "done"

    def kernel(*arguments):
        if os.fork() == 0:
            for _ in range(200):  # For longer than the timeout.
                time.sleep(0 if done.exists() else 0.1)
        os._exit(3)

    numoe.fuzz(lambda *arguments: None, **ONE_SIZE).findings[0].save(tmp_path / "finding.npz")
    try:
        with pytest.raises(AssertionError, match="ended with status 3"):
            numoe.testing.replay(kernel, tmp_path / "finding.npz", isolate=True, call_timeout=15)
    finally:
        done.touch()


def test_the_time_limit_stops_a_call_that_does_not_return():
    began = time.monotonic()
    with pytest.raises(RuntimeError, match="time_limit passed before the kernel had answered once"):
        numoe.fuzz(lambda *arguments: time.sleep(600), isolate=True, time_limit=2, **SMALL)
    assert time.monotonic() - began < 30


@pytest.mark.slow
def test_a_crash_that_needs_earlier_calls_keeps_them():
    class Leaks:
        calls = 0

        def __call__(self, *arguments):
            self.calls += 1
            return os._exit(1) if self.calls == 4 else plain(*arguments)

    (finding,) = numoe.fuzz(Leaks(), isolate=True, **ONE_SIZE).findings
    assert (finding.symptom, finding.pitfall, len(finding.history)) == ("crashed", "unknown", 3)


def test_a_kernel_that_cannot_travel_or_load_is_refused():
    with pytest.raises(TypeError, match="cannot go to another process"):
        numoe.fuzz(lambda *arguments, lock=threading.Lock(): None, isolate=True)  # noqa: B008
    with pytest.raises(ValueError, match="cannot load absent_module:kernel: ModuleNotFoundError"):
        numoe.fuzz("absent_module:kernel", isolate=True)


def test_a_fault_that_takes_the_gpu_with_it_is_still_reported(monkeypatch):
    faults = []

    def upload(array):
        if faults:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return array

    def kernel(x, experts, ids, weights):
        faults.append(True)
        return upload(x)

    monkeypatch.setattr(runner, "_converter", lambda arrays: upload)
    report = numoe.fuzz(kernel)
    assert report.findings[0].symptom == "crashed" and "illegal memory access" in report.findings[0].evidence
    assert any("isolate=True" in note for note in report.unchecked)
