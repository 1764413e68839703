"""Finds the GGUF file that a source stands for: the file itself, a folder with one model, or a file on the hub."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from numoe.checkpoints.sources import CheckpointSource, Hub
from numoe.outputs import user_path

PART = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)", re.IGNORECASE | re.DOTALL)
_ON_THE_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/((?:[^/.][^/]*/)*[^/]+\.gguf)", re.IGNORECASE)


class GgufSource(NamedTuple):
    source: CheckpointSource
    file: str

    def __str__(self) -> str:
        return os.path.join(self.source.name, self.file)


def find_gguf(source: Any) -> GgufSource | None:
    if not isinstance(source, str | os.PathLike):
        return None
    path = user_path(source)
    if path.is_dir():
        return _only_model_in(path)
    if not _is_gguf(path):
        return None
    # A path whose first folder exists is a local one, even with a slip further on.
    if isinstance(source, str) and (match := _ON_THE_HUB.fullmatch(source)) and not Path(path.parts[0]).exists():
        return GgufSource(Hub(match[1], match[2]), match[2])
    return _local(path)


def _local(path: Path) -> GgufSource:
    return GgufSource(CheckpointSource(str(path.parent), path.parent), path.name)


def _only_model_in(folder: Path) -> GgufSource | None:
    """Safetensors come first. A multimodal projector is no model, and nor is a hidden file."""
    files = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".")]
    if any(path.suffix == ".safetensors" for path in files):
        return None
    models: dict[str, Path] = {}
    for path in files:
        if path.suffix.lower() == ".gguf" and path.is_file() and "mmproj" not in path.name.lower():
            models.setdefault(PART.sub(r"\1", path.name), path)
    if len(models) > 1:
        names = ", ".join(path.name for path in models.values())
        raise ValueError(f"{folder} holds several GGUF models; give the path of one of {names}")
    return next(map(_local, models.values()), None)


def _is_gguf(path: Path) -> bool:
    """A GGUF file is known by its first bytes too, since model caches keep files under their hashes."""
    if path.suffix.lower() == ".gguf":
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"
