"""Writes tensors into a folder as safetensors files of a bounded size, with their index."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from numoe.checkpoints.files import INDEX, header_bytes, widest_first
from ptx.runtime.files import write_atomically


class Shards:
    """It holds one shard in memory: at most `most_bytes`, or a single larger tensor."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder, self._most_bytes = folder, most_bytes
        self._waiting: dict[str, np.ndarray] = {}
        self._files: dict[str, str] = {}
        self._count = self._waiting_bytes = self._total_bytes = 0

    def add(self, name: str, array: np.ndarray) -> None:
        if self._waiting and self._waiting_bytes + array.nbytes > self._most_bytes:
            self._write()
        self._waiting[name] = array
        self._waiting_bytes += array.nbytes

    def finish(self) -> None:
        self._write()
        index = {"metadata": {"total_size": self._total_bytes}, "weight_map": self._files}
        write_atomically(self._folder / INDEX, json.dumps(index, indent=2).encode())

    def _write(self) -> None:
        self._count += 1
        file = f"model-{self._count:05}.safetensors"
        write_atomically(self._folder / file, _pieces(widest_first(self._waiting)))
        self._files |= dict.fromkeys(self._waiting, file)
        self._total_bytes += self._waiting_bytes
        self._waiting, self._waiting_bytes = {}, 0


def _pieces(arrays: dict[str, np.ndarray]) -> Iterator[bytes]:
    yield header_bytes({"format": "pt"}, arrays)
    for array in arrays.values():
        yield array.tobytes()
