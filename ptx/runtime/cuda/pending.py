"""Keeps objects alive while queued work, or a graph, may still use their memory. Nothing here makes a caller wait."""

import ctypes
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver

from ptx.runtime.cuda.driver import check, context

IsOver = Callable[[], bool]

_POLL_SECONDS = 0.05
_NOT_READY = driver.CUresult.CUDA_ERROR_NOT_READY
_NOT_CAPTURING = driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
_held: list[tuple[Any, list[IsOver]]] = []
_lock = threading.RLock()  # A collection may drop an owner while this thread holds it.
_live_flags: dict[int, ctypes.c_int64] = {}  # The driver writes to one even if nobody reads it any more.


def end_of_graph(ordinal: int, stream: int) -> IsOver:
    """Of the graph that the stream is capturing, with its executables and their last replays."""
    for address in [address for address, flag in list(_live_flags.items()) if flag.value]:
        _live_flags.pop(address, None)
    flag = ctypes.c_int64()
    _live_flags[ctypes.addressof(flag)] = flag
    # The destructor runs on a thread of the driver's, perhaps after Python has ended. C's time() sets its argument.
    set_flag = driver.CUhostFn(ctypes.cast(ctypes.CDLL(None).time, ctypes.c_void_p).value)
    no_sync = driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC.value
    move = driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE.value
    with context(ordinal):
        graph = driver.cuStreamGetCaptureInfo(stream)[3]
        marker = check(driver.cuUserObjectCreate(ctypes.addressof(flag), set_flag, 1, no_sync))
        check(driver.cuGraphRetainUserObject(graph, marker, 1, move))
    return lambda: bool(flag.value)


def end_of_queue(ordinal: int, stream: int, stream_owner: object) -> IsOver:
    """Of the work that the stream has when the result is first called. The owner keeps the stream from destruction."""
    event = None

    def is_over(_: object = stream_owner) -> bool:
        nonlocal event
        with context(ordinal), _beside_captures():
            if event is None:
                if driver.cuStreamIsCapturing(stream)[1] != _NOT_CAPTURING:  # An event would become the graph's.
                    return False
                if driver.cuStreamQuery(stream)[0] != _NOT_READY:
                    return True
                event = check(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))
                driver.cuEventRecord(event, stream)
            if driver.cuEventQuery(event)[0] == _NOT_READY:
                return False
            driver.cuEventDestroy(event)
            return True

    return is_over


def hold(objects: Any, ends: list[IsOver]) -> None:
    if ends := [end for end in ends if not end()]:
        with _lock:
            _held.append((objects, ends))
            if len(_held) == 1:
                threading.Thread(target=_release_when_over, name="numoe-release", daemon=True).start()


def _release_when_over() -> None:
    while True:
        time.sleep(_POLL_SECONDS)
        with _lock, _beside_captures():
            _release()
            if not _held:
                return


def _release() -> None:
    for index in reversed(range(len(_held))):
        ends = _held[index][1]
        ends[:] = [end for end in ends if not end()]
        if not ends:
            del _held[index]


@contextmanager
def _beside_captures() -> Iterator[None]:
    """Queries would otherwise spoil a capture that is going on in any thread."""
    mode = driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)[1]
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(mode)
