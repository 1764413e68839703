"""The backends that run compiled kernels. This file imports anywhere; what it loads needs a CUDA extra."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

from emulate.architectures import ARCHITECTURES
from numoe.engine.protocol import Backend
from ptx.device import Device


@cache
def cuda_backend(ordinal: int, arch: str) -> Backend:
    from ptx.runtime.cuda import gpus
    from ptx.runtime.cuda.device import CudaDevice
    from ptx.runtime.cuda.driver import begin_context

    if arch in ARCHITECTURES and find_spec("numba_cuda"):  # A context holds memory, so a refused GPU gets none.
        begin_context(ordinal)  # That takes about as long as importing the compiler.
    return _kernel_backend(arch)("cuda", CudaDevice(gpus()[ordinal]), ordinal)


@cache
def interpret_backend(arch: str) -> Backend:
    from ptx.runtime.interpreted_device import InterpretedDevice

    return _kernel_backend(arch)("interpret", InterpretedDevice(arch), None)


def _kernel_backend(arch: str) -> Callable[[str, Device, int | None], Backend]:
    if arch not in ARCHITECTURES:
        raise ValueError(f"there are no kernels for {arch}, only for {', '.join(ARCHITECTURES)}")
    try:
        from numoe.engine.kernel_backend import KernelBackend
        from numoe.ops.compiled import kernel_source

        kernel_source()  # Asks the compilers for their versions, and so finds out if they are there.
    except (ImportError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        raise RuntimeError(
            f"kernels cannot be compiled ({reason}); install numoe with the cu12 or cu13 extra"
        ) from error
    return KernelBackend
