"""What a command finds out at once, and not after minutes of work."""

import tempfile
from pathlib import Path

from ptx.runtime.cuda import gpus, why_no_gpu


def check_writable(option: str, path: Path | None) -> None:
    if path is None:
        return
    if path.is_dir():
        raise ValueError(f"{option} is {path}, a folder; it must name a file")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise OSError(f"{option} cannot write in {path.parent}: {error.strerror}") from None


def require_gpu(purpose: str, alternative: str) -> None:
    if not gpus():
        raise RuntimeError(f"there is no GPU to {purpose} ({alternative} needs none): {why_no_gpu()}")
