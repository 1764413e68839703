"""How the hot loops are compiled, kept on disk and spread over the cores."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numba.extending
from numba.core.caching import FunctionCache

_PACKAGE = Path(__file__).parent
# The float64 reference shares no arithmetic with the rest, so nothing compiled can depend on it.
_SOURCES = sorted(path for path in _PACKAGE.rglob("*.py") if not path.is_relative_to(_PACKAGE / "reference"))
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:16]
_WORK_FOR_THREADS = 1 << 24  # Multiply-adds. Below this, starting threads costs more than it saves.

# Numba's annotations miss some of njit's options, and count an intrinsic's typing context as a caller's argument.
_njit: Any = numba.njit
intrinsic: Any = numba.extending.intrinsic
# Nothing compiled here allocates, and counting references to arrays would take half of an inner loop's time.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


class _ForgivingCache(FunctionCache):
    """Numba's cache, except that a damaged or unwritable file costs only a recompile."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # Reading damaged bytes can raise anything.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


def compiled(function: Callable[..., Any]) -> Any:
    """Compiles a function that Python calls. Call it with one signature only: Numba's cache races over several."""
    # Numba watches only the function's own file. The name goes into the cache's file names, so any edit here is seen.
    function.__qualname__ += f"_{_DIGEST}"
    dispatcher = _njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # No folder can be written.
        dispatcher._cache = _ForgivingCache(function)
    return dispatcher


def helper(function: Callable[..., Any]) -> Any:
    """Compiles a function that only compiled code calls."""
    return _njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)


def run_jobs(jobs: Sequence[Callable[[], None]], work: int) -> None:
    """Runs independent jobs on NUMBA_NUM_THREADS threads (all cores by default), if there is enough work."""
    threads = min(numba.config.NUMBA_NUM_THREADS, len(jobs))  # type: ignore[attr-defined]
    if threads < 2 or work < _WORK_FOR_THREADS:
        for job in jobs:
            job()
        return
    # Not parallel=True: Numba's fallback thread pool aborts the process when two Python threads enter it.
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda job: job(), jobs))
