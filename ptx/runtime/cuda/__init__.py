"""The GPU, through the CUDA driver. This file imports anywhere; the others need a CUDA extra."""

from functools import cache
from typing import Any, NamedTuple


class Gpu(NamedTuple):
    ordinal: int
    name: str
    arch: str
    multiprocessors: int
    shared_bytes: int = 48 * 1024  # The most that a block can have.


def gpus() -> list[Gpu]:
    return _search()[0]


def why_no_gpu() -> str | None:
    return _search()[1]


def run(source: str, args: Any, grid: Any = (1, 1, 1), block: Any = (128, 1, 1), shared_bytes: int = 0) -> None:
    """`ptx.interpret`, but on the first GPU."""
    from ptx.runtime.cuda.standalone import run_once

    run_once(source, args, grid, block, shared_bytes)


@cache
def _search() -> tuple[list[Gpu], str | None]:
    try:
        from ptx.runtime.cuda.driver import find_gpus
    except ImportError:
        return [], "no CUDA extra is installed; install numoe with the cu12 or cu13 extra"
    try:
        found = find_gpus()
    except RuntimeError as error:
        return [], f"the NVIDIA driver is missing or did not start: {str(error).splitlines()[0]}"
    return found, None if found else "the NVIDIA driver sees no GPU"
