"""Runs checks in another process: a hung kernel can only be killed with its process, and a fault spoils that too."""

import time
from collections.abc import Generator, Sequence

from numoe.processes import Worker, WorkerDied, WorkerHung
from numoe.selftest.checks import Outcome, SelfCheck


def run_checks(checks: Sequence[SelfCheck], seconds: float, seconds_each: float) -> Generator[Outcome, None, None]:
    """Each check's outcome in turn. After an error or a hang, a new process takes the rest."""
    deadline, done = time.monotonic() + seconds, 0
    while done < len(checks) and time.monotonic() < deadline:
        with Worker() as worker:
            healthy = True
            while healthy and done < len(checks) and (time_left := deadline - time.monotonic()) > 0:
                outcome = _run_in(worker, checks[done], min(seconds_each, time_left))
                healthy, done = outcome.status in ("passed", "differs"), done + 1
                yield outcome
    yield from [Outcome("not run")] * (len(checks) - done)


def _run_in(worker: Worker, check: SelfCheck, timeout: float) -> Outcome:
    try:
        return worker.call(_run, check, timeout=timeout)
    except WorkerDied as death:
        return Outcome("error", str(death))
    except WorkerHung as hang:
        return Outcome("timed out", str(hang))


def _run(check: SelfCheck) -> Outcome:
    try:
        return check.run()
    except Exception as error:
        return Outcome("error", f"{type(error).__name__}: {error}")
