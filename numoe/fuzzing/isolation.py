"""Calls a kernel in a process of its own, which is replaced when it dies or hangs.

The process is kept from call to call, so that a kernel's memory of earlier calls is still tested.
"""

import math
import pickle
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cloudpickle

from numoe.fuzzing.runner import OUT_OF_TIME, Interrupted, Kernel, LocalRunner
from numoe.fuzzing.symptoms import Outcome, Symptom
from numoe.processes import Worker, WorkerDied, WorkerHung

CALL_TIMEOUT = 60.0
_LEAST_START_SECONDS = 120  # Importing a large library is no hang.

_local_runner: LocalRunner  # In the other process.


class IsolatedRunner:
    def __init__(self, kernel: Kernel | str, arrays: str, timeout: float, deadline: float) -> None:
        """Loading the kernel is given up at `deadline`."""
        try:
            self._pickled_kernel = cloudpickle.dumps(kernel)
        except (TypeError, ValueError, pickle.PicklingError) as error:
            raise TypeError(f"the kernel cannot go to another process ({error}); pass 'module:function'") from error
        self._arrays, self._timeout, self._deadline = arrays, timeout, deadline
        self._worker: Worker | None = None
        self._can_capture = False

    def can_capture(self) -> bool:
        self._start()
        return self._can_capture

    def perform(self, case: Any, action: str, cut_off: float = math.inf) -> Outcome:
        self._start()
        without_answer = replace(case)  # The copy lacks the cached one.
        outcome: Outcome = self._call(_perform, without_answer, action, timeout=self._timeout, cut_off=cut_off)
        if isinstance(outcome, Symptom) and outcome.fatal:
            self.close()
        return outcome

    def restart(self) -> bool:
        self.close()
        return True

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close()

    def _start(self) -> None:
        if self._worker is not None:
            return
        self._worker = Worker()
        timeout = max(self._timeout, _LEAST_START_SECONDS)
        answer = self._call(_load, self._pickled_kernel, self._arrays, timeout=timeout, cut_off=self._deadline)
        if isinstance(answer, Symptom):
            self.close()
            raise ValueError(answer.evidence if answer.kind == "raised" else f"loading the kernel: {answer.evidence}")
        self._can_capture = answer

    def _call(self, function: Callable[..., Any], *arguments: Any, timeout: float, cut_off: float) -> Any:
        assert self._worker is not None
        time_left = cut_off - time.monotonic()
        try:
            return self._worker.call(function, *arguments, timeout=min(timeout, time_left))
        except WorkerDied as death:
            return Symptom("crashed", str(death))
        except WorkerHung as hang:
            if time_left < timeout:
                self.close()
                raise Interrupted(OUT_OF_TIME) from None
            return Symptom("hung", str(hang))


def _load(pickled_kernel: bytes, arrays: str) -> bool | Symptom:
    """Whether the kernel can be captured, or why it does not load."""
    global _local_runner
    try:
        _local_runner = LocalRunner(pickle.loads(pickled_kernel), arrays)
    except (ImportError, TypeError, ValueError) as error:
        return Symptom("raised", str(error))
    return _local_runner.can_capture()


def _perform(case: Any, action: str) -> Outcome:
    return _local_runner.perform(case, action)
