"""The GPU, through the CUDA driver. This file imports anywhere; the others need a CUDA extra."""

from typing import Any

from ptx.runtime.cuda.discovery import gpus, why_no_gpu
from ptx.runtime.cuda.gpu import Gpu

__all__ = ["Gpu", "gpus", "run", "why_no_gpu"]


def run(source: str, args: Any, grid: Any = (1, 1, 1), block: Any = (128, 1, 1), shared_bytes: int = 0) -> None:
    """`ptx.interpret`, but on the first GPU."""
    from ptx.runtime.cuda.standalone import run_once

    run_once(source, args, grid, block, shared_bytes)
