"""What a command finds out at once, and not after minutes of work."""

import os
import tempfile
from pathlib import Path

from numoe.outputs import FileKind
from ptx.runtime.cuda import gpus, why_no_gpu


def check_output(option: str, path: Path | None, kind: FileKind) -> None:
    if path is None:
        return
    if path.is_dir():
        raise ValueError(f"{option} is {path}, a folder; it must name a file")
    if not path.parent.is_dir():
        raise OSError(f"{option} cannot write in {path.parent}; it must name a file in a folder that exists")
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(f"{option} is {path}, which may not be written")
    if path.exists() and not path.is_file():  # A pipe or a device.
        return
    kind.check_replaceable(path)
    folder = path.resolve().parent
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"{option} cannot write in {folder}: {error.strerror}") from None


def require_gpu(purpose: str, alternative: str) -> None:
    if not gpus():
        raise RuntimeError(f"there is no GPU to {purpose} ({alternative} needs none): {why_no_gpu()}")
