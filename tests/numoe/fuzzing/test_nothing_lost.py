"""A finding survives a failed save and Ctrl-C, replaces no other file, and no hang passes."""

import os
import signal
import time
from itertools import count

import pytest

import numoe
from numoe.testing import faults, replay
from tests.numoe.fuzzing.kernels import plain

SMALL = {"tokens": range(20), "num_experts": 2, "top_k": 1, "hidden": 32, "width": 32}


def negated(*arguments):
    return -plain(*arguments)


@pytest.fixture(scope="module")
def finding():
    return numoe.fuzz(negated, **SMALL).findings[0]


def test_a_save_that_fails_part_way_keeps_the_earlier_file(finding, tmp_path):
    resource, path = pytest.importorskip("resource"), tmp_path / "finding.npz"
    finding.save(path)
    earlier, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(earlier) // 2, limits[1]))
        with pytest.raises(OSError, match="too large"):
            finding.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert path.read_bytes() == earlier and os.listdir(tmp_path) == [path.name]


def test_a_finding_replaces_an_empty_file_or_a_finding_and_nothing_else(finding, tmp_path):
    path = tmp_path / "mine"
    path.touch()
    finding.save(path)
    finding.save(path)
    path.write_text("def kernel(): ...")
    with pytest.raises(FileExistsError, match="mine exists and is not a finding"):
        finding.save(path)
    assert path.read_text() == "def kernel(): ..."


def test_paths_may_start_at_home(finding, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mine.py").write_text("from tests.numoe.fuzzing.kernels import plain")
    finding.save("~/finding.npz")
    assert (tmp_path / "finding.npz").is_file()
    replay("~/mine.py:plain", "~/finding.npz")


@pytest.mark.parametrize("calls", [1, 5, 9, 14])
def test_ctrl_c_after_the_failure_keeps_the_finding(calls, tmp_path):
    counter, failed = count(1), []

    def kernel(*arguments):
        if failed and next(counter) == calls:
            raise KeyboardInterrupt
        return negated(*arguments)

    try:
        report = numoe.fuzz(kernel, progress=failed.append, hidden=[32, 128], width=[32, 128])
    except KeyboardInterrupt:
        pytest.fail("the finding was lost")
    assert "The finding was not fully shrunk, named and confirmed: it was interrupted." in report.unchecked
    report.findings[0].save(tmp_path / "finding.npz")
    with pytest.raises(AssertionError, match="rows are wrong"):
        replay(negated, tmp_path / "finding.npz")


def test_ctrl_c_before_a_failure_is_no_pass():
    def progress(line):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        numoe.fuzz(plain, progress=progress, **SMALL)


def test_a_hang_that_outlasts_the_time_limit_is_a_finding(monkeypatch):
    class HangsLater:
        calls = 0

        def __call__(self, *arguments):
            self.calls += 1
            time.sleep(600 * (self.calls > 1))
            return plain(*arguments)

    def leave_half_a_second(line):
        monkeypatch.setattr(time, "monotonic", lambda offset=deadline - 0.5 - clock(): clock() + offset)  # noqa: B008

    clock = time.monotonic
    deadline = clock() + 1000
    options = {"isolate": True, "time_limit": 1000, "call_timeout": 2, "progress": leave_half_a_second}
    (finding,) = numoe.fuzz(HangsLater(), **options, **SMALL).findings
    assert (finding.symptom, finding.evidence) == ("hung", "there was no answer in 2 s")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"isolate": "False"}, "isolate is 'False'; it must be True or False"),
        ({"call_timeout": 5}, "call_timeout needs isolate=True"),
        ({"target": "router", "activation": "gpt_oss"}, "a kernel of target 'router' has none"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        numoe.fuzz(faults.ragged_groups, **options, **SMALL)
