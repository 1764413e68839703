"""Which GPUs there are, or why there is none. It needs no CUDA extra."""

from functools import cache

from ptx.runtime.cuda.gpu import Gpu


def gpus() -> list[Gpu]:
    return _search()[0]


def why_no_gpu() -> str | None:
    return _search()[1]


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
