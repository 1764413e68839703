"""Calls a kernel in a process of its own, which is replaced when it dies or hangs.

The process is kept from call to call, so that a kernel's memory of earlier calls is still tested.
"""

import contextlib
import faulthandler
import os
import pickle
import subprocess
import sys
import threading
import time
from dataclasses import replace
from typing import Any

import cloudpickle

from numoe.fuzzing.case import Case, Symptom
from numoe.fuzzing.runner import OUT_OF_TIME, Interrupted, Kernel, LocalRunner, Outcome

CALL_TIMEOUT = 60.0
_START = "import sys; sys.path[:] = sys.argv[1:]; from numoe.fuzzing.isolation import serve; serve()"
_LEAST_START_SECONDS = 120  # Importing a large library is no hang.
_LONGEST_WAIT = 86400.0


class IsolatedRunner:
    def __init__(self, kernel: Kernel | str, arrays: str, timeout: float, deadline: float) -> None:
        try:
            self._greeting = cloudpickle.dumps(kernel), arrays
        except (TypeError, ValueError, pickle.PicklingError) as error:
            raise TypeError(f"the kernel cannot go to another process ({error}); pass 'module:function'") from error
        self._timeout, self._deadline = timeout, deadline
        self._process: subprocess.Popen[bytes] | None = None
        self._can_capture = False

    def can_capture(self) -> bool:
        self._start()
        return self._can_capture

    def perform(self, case: Case, action: str) -> Outcome:
        self._start()
        outcome: Outcome = self._exchange((replace(case), action), self._timeout)  # The copy has no cached answer.
        if isinstance(outcome, Symptom) and outcome.fatal:
            self.close()
        return outcome

    def restart(self) -> bool:
        self.close()
        return True

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(OSError), process:  # Closing the pipe to a dead process fails.
                process.kill()
            process.wait()

    def _start(self) -> None:
        if self._process is not None:
            return
        pipe = subprocess.PIPE
        self._process = subprocess.Popen([sys.executable, "-c", _START, *map(str, sys.path)], stdin=pipe, stdout=pipe)
        answer = self._exchange(self._greeting, max(self._timeout, _LEAST_START_SECONDS))
        if isinstance(answer, Symptom):
            self.close()
            raise ValueError(answer.evidence if answer.kind == "raised" else f"loading the kernel: {answer.evidence}")
        self._can_capture = answer

    def _exchange(self, message: Any, timeout: float) -> Any:
        process = self._process
        assert process is not None and process.stdin is not None and process.stdout is not None
        began = time.monotonic()
        patience = min(timeout, self._deadline - began, _LONGEST_WAIT)
        watchdog = threading.Timer(patience, process.kill)
        watchdog.start()
        try:
            pickle.dump(message, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = process.wait()
            self.close()
        finally:
            watchdog.cancel()
        waited = time.monotonic() - began
        if waited < 0.99 * patience:
            how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            return Symptom("crashed", f"the process {how}")
        if patience < timeout:
            raise Interrupted(f"{OUT_OF_TIME} after {waited:.0f} s without an answer")
        return Symptom("hung", f"there was no answer in {timeout:g} s")


def serve() -> None:
    """The other process: answers requests until its parent goes away."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What the kernel prints must not reach the answers.
    sys.stdout = sys.stderr
    faulthandler.enable()
    if sys.platform != "win32":  # A worker that the kernel forks would keep the pipes open, and so hide its death.
        for pipe in (requests.raw, answers.raw):
            os.register_at_fork(after_in_child=pipe.close)

    def answer(message: Any) -> None:
        pickle.dump(message, answers)
        answers.flush()

    with contextlib.suppress(EOFError, KeyboardInterrupt):
        kernel, arrays = pickle.load(requests)
        try:
            runner = LocalRunner(pickle.loads(kernel), arrays)
        except (ImportError, TypeError, ValueError) as error:
            return answer(Symptom("raised", str(error)))
        answer(runner.can_capture())
        while True:
            answer(runner.perform(*pickle.load(requests)))
