"""Which backend a call runs on."""

from collections.abc import Callable
from functools import cache

from emulate.architectures import ARCHITECTURES, DEFAULT_ARCH
from emulate.checks import integer, one_of
from numoe.engine import devices
from numoe.engine.caller import warn_caller
from numoe.engine.emulated import emulate_backend
from numoe.engine.protocol import Backend
from numoe.tactics.table import FMA_TACTICS, names

BACKENDS = ("auto", "cuda", "interpret", "emulate")

Refusal = Callable[[Backend], str | None]  # Why a backend cannot do the job at hand; None if it can.

_warned_of: set[str] = set()


def choose_backend(name: str, arch: str | None, device: int | None, refusal: Refusal = lambda _: None) -> Backend:
    """The backend that `name` stands for. `device` is the GPU that the call's arrays are on, if any."""
    one_of("backend", name, BACKENDS)
    if arch is not None:
        one_of("arch", arch, ARCHITECTURES)
    if name == "auto" and (on_gpu := _gpu_or_none(arch, device, refusal)):
        return on_gpu
    backend: Backend
    if name == "cuda":
        backend = _gpu_backend(arch, device)
    elif name == "interpret":
        backend = devices.interpret_backend(arch or DEFAULT_ARCH)
    else:
        backend = emulate_backend(arch or DEFAULT_ARCH)
    if reason := refusal(backend):
        raise ValueError(f"backend {backend.name!r} cannot run this on {backend.arch}: {reason}")
    return backend


def check_device(device: int | None) -> None:
    """Of an ordinal that the user gave."""
    if device is not None:
        from ptx.runtime.cuda import gpus

        if integer("device", device, 0) >= len(gpus()):
            raise ValueError(f"device is {device}; it must be None or one of the GPUs {list(range(len(gpus())))}")


def check_tactic(tactic: str) -> None:
    one_of("tactic", tactic, _all_tactics())


@cache
def _all_tactics() -> tuple[str, ...]:
    """Listing them takes longer than the rest of a call."""
    return *names(), *FMA_TACTICS


def _gpu_backend(arch: str | None, device: int | None) -> Backend:
    from ptx.runtime.cuda import gpus, why_no_gpu

    if not gpus():
        raise RuntimeError(f"backend 'cuda' has no GPU to run on ({why_no_gpu()}); 'emulate' runs on any CPU")
    gpu = gpus()[device or 0]
    if arch not in (None, gpu.arch):
        raise ValueError(f"arch is {arch!r}, but the {gpu.name} is {gpu.arch}; backend 'emulate' takes any")
    return devices.cuda_backend(gpu.ordinal, gpu.arch)


def _gpu_or_none(arch: str | None, device: int | None, refusal: Refusal) -> Backend | None:
    """The GPU if it can do the job. If there is one that cannot, this warns once for each reason.

    Arrays on a GPU leave it only for a job that no kernel can do, or for another architecture's bits.
    """
    from ptx.runtime.cuda import gpus

    if device is None and not gpus():
        return None
    try:
        backend = _gpu_backend(arch, device)
    except (RuntimeError, ValueError) as error:
        if device is not None and gpus() and arch in (None, gpus()[device].arch):  # The fault is not in the job.
            raise type(error)(f"{error}; or pass backend='emulate', to compute on the CPU") from error
        reason = str(error)
    else:
        if (refused := refusal(backend)) is None:
            return backend
        reason = refused
    if reason not in _warned_of:
        _warned_of.add(reason)
        warn_caller(f"numoe is using the CPU emulator instead of the GPU: {reason}")
    return None
