"""A file that is read piece by piece. It is never mapped, so what has been read outlasts any change to it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np


class LocalFile:
    """All pieces come from one state of the file, or reading raises."""

    def __init__(self, path: Path) -> None:
        status = path.stat()
        self.path, self.size = path, status.st_size
        self._state = _state(status)

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        with self.path.open("rb") as file:
            yield file
            if _state(os.fstat(file.fileno())) != self._state:
                raise OSError(f"{self.path} changed while it was being read; load it again")

    def read(self, start: int, size: int) -> np.ndarray:
        with self.opened() as file:
            return np.fromfile(file, np.uint8, size, offset=start)


def _state(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns
