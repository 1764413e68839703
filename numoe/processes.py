"""Runs code that may crash or hang in a process of its own, and leaves no process behind.

Between the caller and that worker stands a keeper, which runs none of the code and so cannot hang. When the worker or
the caller ends, however it ends, the keeper kills all that the worker started.
"""

import ctypes
import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, TypeVar

_Result = TypeVar("_Result")
_POLL_SECONDS = 0.1
_SIGNALLED = 128  # As in a shell, the keeper's status is this plus the signal that killed the worker.
_PR_SET_CHILD_SUBREAPER = 36


class WorkerDied(Exception):
    """The message says how."""


class WorkerHung(Exception):
    """A call took longer than its timeout."""


class Worker:
    """Calls share the process, and so its state. After one that dies, hangs or is interrupted, the worker is closed."""

    def __init__(self, **environment: str) -> None:
        # In a session of its own, so that a signal to the caller's process group leaves the keeper to do its job.
        self._keeper = subprocess.Popen(
            _command(f"keep({os.getpid()})"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | environment,
            start_new_session=True,
        )

    def call(self, function: Callable[..., _Result], *arguments: Any, timeout: float) -> _Result:
        """The function, its arguments and its result travel by pickle. An exception in it ends the process."""
        request = pickle.dumps((function, arguments))
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self._kill()

        watchdog = threading.Timer(min(timeout, threading.TIMEOUT_MAX), expire)
        watchdog.daemon = True
        watchdog.start()
        try:
            result = self._exchange(request)
        except BaseException as error:
            self.close()
            if not (isinstance(error, WorkerDied) and expired.is_set()):
                raise
        finally:
            watchdog.cancel()
            watchdog.join()
        if expired.is_set():
            self.close()
            raise WorkerHung(f"there was no answer in {max(timeout, 0):.4g} s")
        return result

    def close(self) -> None:
        self._kill()
        with suppress(OSError), self._keeper:  # Closing the pipe to a dead process fails.
            pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _exchange(self, request: bytes) -> Any:
        requests, answers = self._keeper.stdin, self._keeper.stdout
        assert requests is not None and answers is not None
        try:
            requests.write(request)
            requests.flush()
            return pickle.load(answers)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self._keeper.wait()
        number = -status if status < 0 else status - _SIGNALLED
        how = f"was killed by signal {number}" if 0 < number < signal.NSIG else f"ended with status {status}"
        raise WorkerDied(f"the process {how}")

    def _kill(self) -> None:
        while self._keeper.poll() is None:  # It may not have started the worker yet.
            _kill_descendants(self._keeper.pid)
            with suppress(subprocess.TimeoutExpired):
                self._keeper.wait(_POLL_SECONDS)


def keep(caller_id: int) -> None:
    """The keeper's process."""
    if sys.platform == "linux":  # Orphans then become the keeper's children, even those in another session.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    worker = subprocess.Popen(_command("serve()"), start_new_session=True)
    import psutil  # Not before, or the worker would wait for this import twice.

    with suppress(psutil.NoSuchProcess):
        caller = psutil.Process(caller_id)
        while worker.poll() is None and caller.is_running() and caller.status() != psutil.STATUS_ZOMBIE:
            with suppress(subprocess.TimeoutExpired):
                worker.wait(_POLL_SECONDS)
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.pid, signal.SIGKILL)
    while _kill_descendants(os.getpid()):
        pass
    status = worker.wait()
    sys.exit(_SIGNALLED - status if status < 0 else status)


def serve() -> None:
    """The worker's process."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What the code prints must not reach the answers.
    sys.stdout = sys.stderr
    faulthandler.enable()
    while requests.peek(1):
        function, arguments = pickle.load(requests)
        try:
            answer = pickle.dumps(function(*arguments))
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)  # An orderly exit would wait for the code's own threads.
        answers.write(answer)
        answers.flush()


def _command(call: str) -> list[str]:
    """Runs a function of this module in a new process that finds the same modules as this one."""
    script = f"import sys; sys.path[:] = sys.argv[1:]; from numoe import processes; processes.{call}"
    return [sys.executable, "-c", script, *map(str, sys.path)]


def _kill_descendants(process_id: int) -> bool:
    """Whether any was still alive."""
    import psutil

    found = False
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(process_id).children(recursive=True):
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                alive = process.status() != psutil.STATUS_ZOMBIE
                process.kill()
                found |= alive
    return found
