"""The streams that read some weights, whose memory must outlast the calls that are queued there."""

import os
import sys
from collections.abc import Callable
from typing import Any

from numoe.arrays.place import Place


class Readers:
    """When this is dropped, `weights` stay alive until the queued calls have run.

    A graph does not hold them, as it holds none of torch's tensors either: that would cost each replay 2 us.
    """

    def __init__(self, weights: Any) -> None:
        self._weights = weights
        self._ends: dict[tuple[int, int], Callable[[], bool]] = {}

    def add(self, memory: Place) -> None:
        """Notes a call on the place's current stream."""
        if memory.device is not None and (key := (memory.device, memory.stream)) not in self._ends:
            from ptx.runtime.cuda import pending

            self._hold = pending.hold
            self._process = os.getpid()
            self._ends[key] = pending.end_of_queue(*key, memory.stream_owner)

    def __del__(self, getpid: Callable[[], int] = os.getpid, is_ending: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._ends and not is_ending() and getpid() == self._process:  # A fork has no GPU.
            self._hold(self._weights, list(self._ends.values()))
