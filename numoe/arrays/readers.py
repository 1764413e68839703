"""The streams and graphs that read some weights, whose memory must outlast them."""

import os
import sys
from collections.abc import Callable
from typing import Any

from numoe.arrays.place import Place


class Readers:
    """When this is dropped, `weights` stay alive until the queued calls have run and the graphs are gone."""

    def __init__(self, weights: Any) -> None:
        self._weights = weights
        self._streams: dict[tuple[int | None, int], Callable[[], bool]] = {}
        self._graphs: list[Callable[[], bool]] = []

    def add(self, memory: Place) -> None:
        """Notes a call on the place's current stream."""
        if memory.device is None or ((memory.device, memory.stream) in self._streams and not memory.is_capturing()):
            return
        from ptx.runtime.cuda import pending

        self._hold = pending.hold
        self._process = os.getpid()
        if memory.is_capturing():
            self._graphs = [end for end in self._graphs if not end()]
            self._graphs.append(pending.end_of_graph(memory.device, memory.stream))
        else:
            end = pending.end_of_queue(memory.device, memory.stream, memory.stream_owner)
            self._streams[memory.device, memory.stream] = end

    def __del__(self, getpid: Callable[[], int] = os.getpid, is_ending: Callable[[], bool] = sys.is_finalizing) -> None:
        if (self._streams or self._graphs) and not is_ending() and getpid() == self._process:  # A fork has no GPU.
            self._hold(self._weights, [*self._streams.values(), *self._graphs])
