"""The one way that files are written. It needs no CUDA extra."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

Contents = bytes | Iterable[bytes]  # A large file comes in pieces, so that it is never in memory whole.


def write_atomically(path: str | os.PathLike[str], contents: Contents) -> None:
    """Readers, writers that race, and whoever comes after a failure see the old file or the new one.

    As with a plain write, a link is followed, and a file keeps its permissions and is refused if they forbid writing.
    """
    path, pieces = Path(os.path.expanduser(path)), [contents] if isinstance(contents, bytes) else contents
    if path.exists() and not path.is_file():  # A pipe or a device has nothing to lose, and must stay what it is.
        with path.open("wb") as file:
            file.writelines(pieces)
        return
    path = path.resolve()
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
