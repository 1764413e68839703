"""Compiled kernels on disk. Whatever goes wrong with the cache costs only a recompile."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import numba
import numba_cuda
from cuda.bindings import nvvm
from platformdirs import user_cache_path

from ptx.device import Kernel
from ptx.runtime.assembler import assembler_version
from ptx.runtime.files import write_atomically
from ptx.runtime.pending_kernels import PendingKernel

_FORMAT = b"numoe kernel 1\n"
_DIGEST_BYTES = 32


def cache_folder() -> Path:
    return Path(os.environ.get("NUMOE_CACHE_DIR") or user_cache_path("numoe")).expanduser()


def source_digest(files: Iterable[Path]) -> str:
    """Changes with any of the files, and with the compilers."""
    digest = hashlib.sha256(
        repr((numba.__version__, numba_cuda.__version__, nvvm.version(), assembler_version())).encode()
    )
    for path in sorted(files):
        digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def stored_kernel(key: str) -> Kernel | None:
    with contextlib.suppress(OSError, ValueError):
        return _decode(_path_of(key).read_bytes(), key)
    return None


def cached_kernel(key: str, begin: Callable[[], Callable[[], Kernel]]) -> Kernel:
    """On a miss, `begin` runs at once. The function that it returns makes the kernel, in a thread."""
    if stored := stored_kernel(key):
        return stored
    path, finish = _path_of(key), begin()

    def finish_and_store() -> Kernel:
        kernel = finish()
        with contextlib.suppress(OSError):
            write_atomically(path, _encode(kernel, key))
        return kernel

    return PendingKernel(finish_and_store)


def _path_of(key: str) -> Path:
    return cache_folder() / "kernels" / hashlib.sha256(key.encode()).hexdigest()


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(_FORMAT + key.encode() + body).digest()


def _encode(kernel: Kernel, key: str) -> bytes:
    name, text, cubin, threads = dataclasses.astuple(kernel)
    body = f"{name}\0{threads}\0{text}\0".encode() + cubin
    return _checksum(key, body) + body


def _decode(contents: bytes, key: str) -> Kernel:
    checksum, body = contents[:_DIGEST_BYTES], contents[_DIGEST_BYTES:]
    if checksum != _checksum(key, body):
        raise ValueError("damaged")
    name, threads, text, cubin = body.split(b"\0", 3)
    return Kernel(name.decode(), text.decode(), cubin, int(threads))
