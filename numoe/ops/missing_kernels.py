"""Compiles the kernels that a program lacks, side by side. Numba holds the GIL, so other processes take a share.

They only fill the disk cache. Whatever is not there afterwards the caller compiles, and so it meets any error itself.
"""

import math
import os
import pickle
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from functools import cache, partial
from itertools import chain
from pathlib import Path

from numoe.processes import Worker
from ptx.device import Kernel
from ptx.runtime.pending_kernels import PendingKernel, finished
from ptx.static import Static

_MOST_PROCESSES = 8
_SPARE_CORES = 2  # For the caller and its assembler.
_BYTES_TO_A_PROCESS = 4 << 30  # Of a container's memory. A process takes under a tenth of that.
_CONTAINER = Path("/sys/fs/cgroup")
_MOST_SECONDS = 300  # For one kernel.
_NO_THREAD_POOLS = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # NumPy's would spin on every core at first.


class MissingKernel(PendingKernel):
    """`begin` gives the kernel, which may be pending. `request` does the same after pickling, in another process."""

    def __init__(self, begin: Callable[[], Kernel], request: partial[Kernel]) -> None:
        self.request, self.is_begun, self._begin = request, False, cache(begin)

    @property
    def family(self) -> Hashable:
        """Kernels for one static record, such as a GEMM's configuration, share most of their device functions."""
        return next((option for option in self.request.args if isinstance(option, Static)), self)

    def begin(self) -> Kernel:
        self.is_begun = True
        return self._begin()

    def finished(self) -> Kernel:
        return finished(self.begin())


def begin_together(kernels: Iterable[Kernel]) -> None:
    """The slowest should come first. The caller takes that one, while the other processes still start."""
    missing = [each for each in dict.fromkeys(kernels) if isinstance(each, MissingKernel) and not each.is_begun]
    families: dict[Hashable, list[MissingKernel]] = {}
    for kernel in missing:
        families.setdefault(kernel.family, []).append(kernel)
    if len(families) > 1 and (processes := min(len(families) - 1, _most_processes())):
        _share_out(list(families.values()), processes)
    for kernel in missing:
        kernel.begin()


def _share_out(families: list[list[MissingKernel]], processes: int) -> None:
    def ask_for(share: list[MissingKernel], worker: Worker) -> None:
        for kernel in share:
            with suppress(pickle.PicklingError, AttributeError):  # A local function's kernel is left to the caller.
                worker.call(_compile, pickle.dumps(kernel.request), timeout=_MOST_SECONDS)
        worker.close()  # That takes a while too, so it should not be left until the last has ended.

    own, *shares = (list(chain(*families[first :: processes + 1])) for first in range(processes + 1))
    with ThreadPoolExecutor(processes) as threads, ExitStack() as workers:
        running = []
        with suppress(OSError, RuntimeError):  # No more processes or threads may start.
            for share in shares:
                worker = workers.enter_context(Worker(**_NO_THREAD_POOLS))
                running.append(threads.submit(ask_for, share, worker))
        for kernel in own:
            kernel.begin()
        wait(running)


def _most_processes() -> int:
    if not (given := os.environ.get("NUMOE_COMPILE_PROCESSES")):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        cores_allowed = min(cores, _container_limit("cpu.max"))
        bytes_allowed = _container_limit("memory.max")
        return int(max(min(cores_allowed - _SPARE_CORES, bytes_allowed / _BYTES_TO_A_PROCESS, _MOST_PROCESSES), 0))
    if not given.strip().isdecimal():
        raise ValueError(f"NUMOE_COMPILE_PROCESSES is {given!r}; it must be a whole number, 0 or more")
    return int(given)


def _container_limit(name: str) -> float:
    """The file has a number or "max", and for cores also the period that the number is a share of."""
    try:
        limit, *period = map(int, (_CONTAINER / name).read_text().split())
    except (OSError, ValueError):
        return math.inf
    return limit / math.prod(period)


def _compile(request: bytes) -> None:
    with suppress(Exception):  # It may be a kernel that only the caller's script defines.
        finished(pickle.loads(request)())
