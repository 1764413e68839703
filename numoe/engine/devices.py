"""The backends that run compiled kernels. This file imports anywhere; the others need a CUDA extra."""

from functools import cache
from typing import Any

from emulate.accumulators import ARCHITECTURES
from numoe.engine.backends import EVERY_ARCH, warn_caller
from numoe.engine.protocol import Backend
from ptx.device import interpreter_seed

__all__ = ["cuda_backend", "interpret_backend", "interpreter_seed"]


@cache
def cuda_backend(ordinal: int, arch: str) -> Backend:
    from ptx.runtime.cuda import gpus
    from ptx.runtime.cuda.device import CudaDevice

    backend = _kernel_backend(arch)("cuda", CudaDevice(gpus()[ordinal]), ordinal)
    if arch in ARCHITECTURES and arch != "sm_90":
        _warn_of_no_silicon(arch)
    return backend


@cache
def _warn_of_no_silicon(arch: str) -> None:
    warn_caller(
        f"numoe's kernels for {arch} have not run on silicon, only in its interpreter. "
        "`numoe selftest --save FILE.npz` checks them on this GPU; please send us the file"
    )


@cache
def interpret_backend(arch: str) -> Backend:
    from ptx.runtime.interpreted_device import InterpretedDevice

    return _kernel_backend(arch)("interpret", InterpretedDevice(arch), None)


def _kernel_backend(arch: str) -> Any:
    if arch not in EVERY_ARCH:
        raise ValueError(f"there are no kernels for {arch}, only for {', '.join(ARCHITECTURES)}")
    try:
        from numoe.engine.gguf.backend import GgufBackend
        from numoe.ops.compiled import kernel_source

        kernel_source()  # Asks the compilers for their versions, and so finds out if they are there.
    except (ImportError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        raise RuntimeError(
            f"kernels cannot be compiled ({reason}); install numoe with the cu12 or cu13 extra"
        ) from error
    return GgufBackend
