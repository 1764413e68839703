"""Code in a process of its own, and the processes that it starts."""

import math
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from numoe.processes import Worker, WorkerDied, WorkerHung

ROOT = Path(__file__).parents[2]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to the keeper")
# It starts a child, a child in a session of its own and an orphan in another, and prints their ids and its own.
SPAWNS = """
import os, subprocess
ids = [os.getpid(), *(subprocess.Popen(["sleep", "60"], start_new_session=new).pid for new in (False, True))]
ids.append(int(subprocess.check_output("sleep 60 >/dev/null & echo $!", shell=True, start_new_session=True)))
with open({path!r} + ".part", "w") as file:
    print(*ids, file=file)
os.rename(file.name, {path!r})
"""


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def survivors(path):
    alive = []
    for process_id in map(int, path.read_text().split()):
        with suppress(psutil.NoSuchProcess):
            alive += [process_id] * (psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE)
    return alive


def test_calls_share_another_process():
    with Worker() as worker:
        assert worker.call(os.getpid, timeout=60) == worker.call(os.getpid, timeout=math.inf) != os.getpid()


@pytest.mark.parametrize(
    ("call", "message"),
    [((os._exit, 7), "ended with status 7"), ((signal.raise_signal, 15), "signal 15"), ((int, "x"), "status 1")],
)
def test_a_death_is_named(call, message):
    with Worker() as worker, pytest.raises(WorkerDied, match=message):
        worker.call(*call, timeout=60)


def test_a_timeout_may_pass_before_the_process_has_started():
    with pytest.raises(WorkerHung):
        Worker().call(time.sleep, 600, timeout=0)


@on_linux
@pytest.mark.parametrize(
    ("call", "timeout", "error"), [((time.sleep, 600), 0.1, WorkerHung), ((os._exit, 3), 60, WorkerDied)]
)
def test_no_process_outlives_a_hang_or_a_crash(call, timeout, error, tmp_path):
    worker = Worker()
    worker.call(exec, SPAWNS.format(path=str(tmp_path / "ids")), {}, timeout=60)
    assert len(survivors(tmp_path / "ids")) == 4
    with pytest.raises(error):
        worker.call(*call, timeout=timeout)
    assert survivors(tmp_path / "ids") == []


@on_linux
@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGKILL", -9)])
def test_no_process_of_a_hung_kernel_outlives_the_command(name, status, tmp_path):
    ids = tmp_path / "ids"
    hangs = "import ctypes; ctypes.PyDLL(None).sleep(60)"  # With the interpreter's lock held.
    (tmp_path / "hangs.py").write_text(f"def kernel(*_): exec({SPAWNS.format(path=str(ids)) + hangs!r}, {{}})")
    script = "import signal, numoe.cli; signal.signal(2, signal.default_int_handler); exit(numoe.cli.main())"
    with subprocess.Popen([sys.executable, "-c", script, "fuzz", f"{tmp_path}/hangs.py:kernel"], cwd=ROOT) as command:
        started = eventually(ids.exists)
        command.send_signal(getattr(signal, name))
    assert started and eventually(lambda: not survivors(ids))
    assert command.returncode == status


def test_a_worker_has_the_callers_environment_and_its_own_on_top(monkeypatch):
    monkeypatch.setenv("OF_THE_CALLER", "kept")
    monkeypatch.setenv("OF_BOTH", "old")
    with Worker(OF_BOTH="new") as worker:
        assert [worker.call(os.getenv, name, timeout=60) for name in ("OF_THE_CALLER", "OF_BOTH")] == ["kept", "new"]
