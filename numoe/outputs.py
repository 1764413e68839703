"""The files that the tools write. One replaces only a file of its own kind, and never by halves."""

import json
import os
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ptx.runtime.files import Contents, write_atomically

# What reading a damaged or foreign .npz or JSON file may raise.
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, AttributeError, TypeError, ValueError, RuntimeError)


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded, which a shell does not do after `--option=`, nor Python anywhere."""
    return Path(os.path.expanduser(path))


class FileKind(NamedTuple):
    name: str
    recognizes: Callable[[Path], bool]

    def check_replaceable(self, path: Path) -> None:
        if not path.is_file() or path.stat().st_size == 0:
            return
        try:
            recognized = self.recognizes(path)
        except DAMAGE:
            recognized = False
        if not recognized:
            raise FileExistsError(f"{path} exists and is not {self.name}; choose another name, or remove it")

    def write(self, path: str | os.PathLike[str], contents: Contents) -> None:
        self.check_replaceable(user_path(path))
        write_atomically(path, contents)


def npz_header(path: Path, entry: str) -> Any:
    """The JSON in one entry of an .npz file."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        return json.loads(archive[entry].item())


# matplotlib names itself in the metadata of each .png, .svg and .pdf.
PLOT = FileKind("a plot", lambda path: b"Matplotlib v" in path.read_bytes())
