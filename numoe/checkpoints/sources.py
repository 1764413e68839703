"""Where a checkpoint's bytes are: in a folder, or on the Hugging Face hub, which is asked for just those needed."""

import io
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from numoe.checkpoints.local_file import LocalFile

CONFIG = "config.json"
_BYTES_PER_REQUEST = 64 << 20  # Neighbouring spans share a request up to this size: the hub limits their number.
_REQUESTS_AT_ONCE = 8
_CHUNK = 1 << 20
_NOT_COMPANIONS = (CONFIG, "*.safetensors", "*.index.json", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.onnx")


class Span(NamedTuple):
    """Some bytes of a file."""

    file: str
    start: int
    size: int


def open_source(source: str | os.PathLike[str]) -> "CheckpointSource":
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source is {source!r}; it must be a hub id or a folder")
    name, path = os.fspath(source), Path(os.path.expanduser(source))
    if path.is_file():
        raise ValueError(f"{name} is a file; give the folder that holds config.json and the safetensors")
    if name and path.is_dir():
        return CheckpointSource(name, path)
    if not isinstance(source, str):
        raise FileNotFoundError(f"there is no folder {name}")
    return Hub(name)


class CheckpointSource:
    """A folder."""

    bytes_to_read_ahead = 1 << 16

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self._folder = name, folder
        self._local: dict[str, LocalFile] = {}

    def on_disk(self, file: str) -> Path | None:
        return self._folder / file if (self._folder / file).is_file() else None

    def local(self, file: str) -> LocalFile | None:
        if file not in self._local and (path := self.on_disk(file)):
            self._local[file] = LocalFile(path)
        return self._local.get(file)

    def whole(self, file: str) -> Path:
        if path := self.on_disk(file):
            return path
        raise FileNotFoundError(f"{self.name} has no {file}")

    def prefetch(self, spans: Iterable[Span], description: str | None = None) -> None:
        """Announces what `read` will be asked for."""

    def download_all(self, weights: Collection[str]) -> list[Path]:
        """Brings these files to disk. Returns those that go with any weights, such as the tokenizer and the licence."""
        files = (path for path in self._folder.iterdir() if path.is_file() and not path.name.startswith("."))
        return [path for path in files if not any(map(path.match, _NOT_COMPANIONS))]

    def size_of(self, file: str) -> int:
        return self._existing(file).size

    def read(self, span: Span) -> np.ndarray:
        local = self._existing(span.file)
        if span.start + span.size > local.size:
            raise self.damaged(span.file, "it ends too early")
        return local.read(span.start, span.size)

    def stream(self, file: str) -> BinaryIO:
        return io.BufferedReader(_RawStream(self, file), self.bytes_to_read_ahead)

    def _existing(self, file: str) -> LocalFile:
        if (local := self.local(file)) is None:
            raise FileNotFoundError(f"{self.name} has no {file}")
        return local

    def damaged(self, file: str, cause: object) -> ValueError:
        return ValueError(
            f"{self.name}/{file} is cut off or is no {Path(file).suffix[1:]} file ({cause}); download it again"
        )


class _RawStream(io.RawIOBase):
    def __init__(self, source: CheckpointSource, file: str) -> None:
        self._source, self._file, self._size, self._place = source, file, source.size_of(file), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = min(offset + (0, self._place, self._size)[whence], self._size)
        return self._place

    def readinto(self, buffer: Any) -> int:
        if size := min(len(buffer), self._size - self._place):
            buffer[:size] = self._source.read(Span(self._file, self._place, size)).data
            self._place += size
        return size


class Hub(CheckpointSource):
    """One commit of a model. A file that the hub's own cache has whole is read there; of others, spans are cached."""

    bytes_to_read_ahead = 1 << 21

    def __init__(self, name: str, file: str = CONFIG) -> None:
        """`file` settles the commit. A config is downloaded for that, so that it settles it offline too."""
        import huggingface_hub

        self.name = name
        with self._explained(file):
            found = huggingface_hub.hf_hub_download(name, file, dry_run=file != CONFIG)
        path = Path(found if isinstance(found, str) else found.local_path)
        super().__init__(name, path.parents[file.count("/")])
        self._commit = self._folder.name

    def size_of(self, file: str) -> int:
        import huggingface_hub

        with self._explained(file):
            size = huggingface_hub.hf_hub_download(self.name, file, revision=self._commit, dry_run=True).file_size
        if size is None:
            raise OSError(f"the hub does not say how large {file} of {self.name} is; run `hf download` first")
        return size

    def whole(self, file: str) -> Path:
        import huggingface_hub

        with self._explained(file):
            return self.on_disk(file) or Path(huggingface_hub.hf_hub_download(self.name, file, revision=self._commit))

    def prefetch(self, spans: Iterable[Span], description: str | None = None) -> None:
        from huggingface_hub.utils import tqdm

        wanted = sorted(span for span in set(spans) if not self.on_disk(span.file) and not self._has(span))
        if not wanted:
            return
        size, stop = sum(span.size for span in wanted), threading.Event()
        bar = tqdm(desc=description, total=size, unit="B", unit_scale=True, disable=not description)
        with bar, ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            try:
                list(pool.map(lambda run: self._download(run, bar.update, stop), _runs(wanted)))
            finally:
                stop.set()  # After a failure or Ctrl-C.

    def download_all(self, weights: Collection[str]) -> list[Path]:
        import huggingface_hub

        with self._explained("the list of files"):
            files = huggingface_hub.list_repo_files(self.name, revision=self._commit)
        for file in files:
            if file in weights or not ("/" in file or any(map(Path(file).match, _NOT_COMPANIONS))):
                self.whole(file)
        return super().download_all(weights)

    def read(self, span: Span) -> np.ndarray:
        if self.on_disk(span.file):
            return super().read(span)
        self.prefetch([span])
        return np.fromfile(self._piece(span), np.uint8)

    def _piece(self, span: Span) -> Path:
        from huggingface_hub import cached_assets_path

        folder = cached_assets_path("numoe", self.name, self._commit)
        return folder / f"{sha256(span.file.encode()).hexdigest()[:16]}-{span.start}-{span.size}"

    def _has(self, span: Span) -> bool:
        piece = self._piece(span)
        return piece.is_file() and piece.stat().st_size == span.size

    def _download(self, run: list[Span], advance: Callable[[int], object], stop: threading.Event) -> None:
        """Each span of the run goes into a file of its own, which gets its name only once it is complete."""
        chunks, rest = self._stream(Span(run[0].file, run[0].start, sum(span.size for span in run))), memoryview(b"")
        for span in run:
            piece = self._piece(span)
            partial = piece.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
            try:
                with partial.open("wb") as file:
                    while left := span.size - file.tell():
                        if stop.is_set():
                            return
                        if not (rest := rest or memoryview(next(chunks, b""))):
                            raise self.damaged(span.file, "it ends too early")
                        advance(file.write(rest[:left]))
                        rest = rest[left:]
                partial.replace(piece)
            finally:
                partial.unlink(missing_ok=True)

    def _stream(self, span: Span) -> Iterator[bytes]:
        from huggingface_hub import constants, hf_hub_url, utils

        url, timeout = hf_hub_url(self.name, span.file, revision=self._commit), constants.HF_HUB_DOWNLOAD_TIMEOUT
        headers = utils.build_hf_headers(library_name="numoe") | {"Accept-Encoding": "identity"}
        headers["Range"] = f"bytes={span.start}-{span.start + span.size - 1}"
        with (
            self._explained(span.file),
            utils.http_stream_backoff("GET", url, headers=headers, timeout=timeout) as reply,
        ):
            utils.hf_raise_for_status(reply)
            if not reply.headers.get("Content-Range", "").startswith(f"bytes {span.start}-"):
                raise OSError(f"the server does not send parts of files; run `hf download {self.name}` first")
            yield from reply.iter_bytes(_CHUNK)

    @contextmanager
    def _explained(self, file: str) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
            return
        except errors.HFValidationError:
            raise FileNotFoundError(f"{self.name!r} is neither a folder nor a hub id such as 'owner/model'") from None
        except errors.GatedRepoError:
            refusal = "the model is gated; accept its terms and run `hf auth login`"
        except errors.RepositoryNotFoundError:
            refusal = "there is no such model, or it is private"
        except errors.RemoteEntryNotFoundError:
            refusal = "there is no such file"
        except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
            refusal = "it is not in the cache, and the hub is out of reach or refused"
        except Exception as error:  # The HTTP client's errors, which are not OSErrors, among them.
            raise OSError(f"downloading {file} of {self.name} failed: {error}") from error
        raise FileNotFoundError(f"{self.name} is no folder, and the Hugging Face hub gave no {file} for it: {refusal}")


def _runs(spans: list[Span]) -> list[list[Span]]:
    """Sorted spans, grouped where one follows straight on another."""
    runs: list[list[Span]] = []
    for span in spans:
        if runs:
            first, last = runs[-1][0], runs[-1][-1]
            follows = (span.file, span.start) == (last.file, last.start + last.size)
            if follows and span.start - first.start < _BYTES_PER_REQUEST:
                runs[-1].append(span)
                continue
        runs.append([span])
    return runs
