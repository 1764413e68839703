"""Commit groups, as `cp.async`, bulk copies and `wgmma` have them."""

import numpy as np

from ptx.interpreter.lanes import Lanes

PENDING_COUNTS = range(64)  # How many groups a wait may leave pending.


class CommitGroups:
    """For each thread, the times of its commits, latest first. A group holds what was issued before its commit."""

    def __init__(self, threads: int) -> None:
        self.commits = np.zeros((threads, len(PENDING_COUNTS)), np.int32)

    def commit(self, lanes: Lanes, now: int) -> None:
        self.commits[lanes.index, 1:] = self.commits[lanes.index, :-1]
        self.commits[lanes.index, 0] = now

    def complete_until(self, lanes: Lanes, pending: int) -> np.ndarray:
        """For each lane, the time up to which its work has ended if only `pending` groups have not."""
        return self.commits[lanes.index, pending]
