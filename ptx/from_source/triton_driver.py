"""A driver for Triton whose device is the interpreter. Triton specialises and compiles just as it does for a GPU."""

import copy
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import Autotuner, driver

from ptx.from_source.triton_arguments import parameters
from ptx.interpreter.types import MAX_THREADS, WARP
from ptx.runtime.interpreted_device import InterpretedDevice
from ptx.targets import target_named

_ONE_AT_A_TIME = threading.RLock()  # Triton has one active driver for the whole process.
_tuned_run = Autotuner.run


@contextmanager
def interpreting(arch: str, run: Callable[..., None]) -> Iterator[None]:
    """Meanwhile each launch becomes `run(ptx, named parameters, grid, threads, shared bytes)`."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("TRITON_INTERPRET is set, so Triton compiles nothing for on_cpu to run; unset it")
    with _ONE_AT_A_TIME, patch.object(driver, "_active", _Driver(arch, run)), patch.object(Autotuner, "run", _untuned):
        yield


def _untuned(tuner: Any, *args: Any, **options: Any) -> Any:
    """Runs the first configuration, on a copy: a choice made without timing must not be remembered for a GPU."""
    tuner = copy.copy(tuner)
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    tuner.configs = list(tuner.prune_configs(options))[:1]
    return _tuned_run(tuner, *args, **options)


class _Driver:
    def __init__(self, arch: str, run: Callable[..., None]) -> None:
        self._target, self.run, self.utils, self.launcher_cls = target_named(arch), run, self, _Launcher

    def get_current_device(self) -> str:
        """Triton keeps compiled kernels under this key, apart from those of any GPU."""
        return f"interpreted {self._target.name}"

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        major, minor = self._target.capability
        return GPUTarget("cuda", 10 * major + minor, WARP)

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cpu")

    def get_device_properties(self, device: object) -> dict[str, int]:
        return {"max_shared_mem": self._target.shared_bytes, "multiprocessor_count": InterpretedDevice.multiprocessors}

    def load_binary(self, name: str, cubin: bytes, shared_bytes: int, device: object) -> tuple[Any, ...]:
        """The module, the function, its registers and spills, and its most threads."""
        return name, name, 0, 0, MAX_THREADS


class _Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self._signature, self._metadata = source.signature, metadata
        files = triton.runtime.cache.get_cache_manager(metadata.hash).get_group(f"{source.name[:150]}.json")
        with open(next(path for name, path in files.items() if name.endswith(".ptx")), encoding="utf-8") as file:
            self._ptx = file.read()

    def __call__(self, *given: Any) -> None:
        grid, args, metadata = given[:3], given[9:], self._metadata  # Between them: the stream, handles and hooks.
        named = list(parameters(self._signature, args, metadata.tensordesc_meta or ()))
        for name in ("global_scratch", "profile_scratch"):
            named.append((name, np.zeros(math.prod(grid) * getattr(metadata, f"{name}_size"), np.uint8)))
        driver.active.run(self._ptx, named, grid, WARP * metadata.num_warps, metadata.shared)
