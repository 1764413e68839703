"""The one way that files are written. It needs no CUDA extra."""

import errno
import os
import shutil
import tempfile
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], contents: bytes) -> None:
    """Readers, writers that race, and whoever comes after a failure see the old file or the new one.

    As with a plain write, a link is followed, and a file keeps its permissions and is refused if they forbid writing.
    """
    path = Path(os.path.expanduser(path))
    if path.exists() and not path.is_file():  # A pipe or a device has nothing to lose, and must stay what it is.
        path.write_bytes(contents)
        return
    path = path.resolve()
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
