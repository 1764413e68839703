"""`on_cpu`: picks the compiler for a kernel, and keeps the record of its launches."""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from emulate.architectures import DEFAULT_ARCH
from ptx.interpreter.arguments import Settings, run_named
from ptx.interpreter.caveats import Run
from ptx.interpreter.launching import DEFAULT_MAX_STEPS, Shape
from ptx.targets import target_named


def on_cpu(
    kernel: Any,
    *,
    arch: str = DEFAULT_ARCH,
    seed: int = 0,
    max_steps: int = DEFAULT_MAX_STEPS,
    check_proxy_fences: bool | None = None,
) -> "OnCpu":
    """Compiles `kernel` for `arch` without a GPU, and runs it in the interpreter on NumPy arrays or CPU tensors.

    `on_cpu(kernel)[grid](*args, **constants)` launches a Triton kernel, and `on_cpu(kernel)[grid, block](*args)` one
    of Numba-CUDA or of numoe's kernel language. `on_cpu(function)(*args)` calls an ordinary function, and interprets
    every Triton kernel that it launches. The other options are those of `interpret`; by default, proxy fences are
    demanded of all kernels but Triton's, whose compiler leaves some out.
    """
    target_named(arch)
    if not (callable(kernel) or _is_tritons(kernel)):
        raise TypeError(f"kernel is a {type(kernel).__name__}; it must be a Triton or Numba-CUDA kernel, or a function")
    return OnCpu(kernel, arch, seed, max_steps, check_proxy_fences)


class OnCpu:
    def __init__(self, kernel: Any, arch: str, seed: int, max_steps: int, check_proxy_fences: bool | None) -> None:
        self._kernel, self._arch, self._fences = kernel, arch, check_proxy_fences
        self._seed, self._max_steps = seed, max_steps
        self.runs: list[Run] = []  # One for each launch of the latest call.

    def __getitem__(self, configuration: Any) -> Callable[..., Run]:
        return partial(self._launch_triton if _is_tritons(self._kernel) else self._launch_numba, configuration)

    def __call__(self, *args: Any, **options: Any) -> Any:
        if _is_tritons(self._kernel) or _is_numbas(self._kernel):
            raise TypeError("a kernel needs its grid: on_cpu(kernel)[grid](...), or [grid, block] for Numba-CUDA")
        return self._with_triton(partial(self._kernel, *args, **options))

    def _with_triton(self, call: Callable[[], Any]) -> Any:
        from ptx.from_source.triton_driver import interpreting

        self.runs = []
        with interpreting(self._arch, self._run_for_triton):
            return call()

    def _launch_triton(self, grid: Any, /, *args: Any, **constants: Any) -> Run:
        from ptx.from_source.triton_arguments import for_triton

        given = {name: for_triton(value) for name, value in constants.items()}
        grid = grid if callable(grid) or isinstance(grid, Sequence) else (grid,)
        self._with_triton(partial(self._kernel[grid], *for_triton(args), **given))
        return self.runs[-1]

    def _launch_numba(self, configuration: Any, /, *args: Any) -> Run:
        if not (_is_numbas(self._kernel) or inspect.isfunction(self._kernel)):
            raise TypeError(f"a {type(self._kernel).__name__} is no kernel, so it takes no grid")
        if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
            raise ValueError(f"the launch needs [grid, block] or [grid, block, stream, bytes]; got {configuration!r}")
        from ptx.from_source.numba_kernels import compiled

        self.runs = []
        grid, block, _, shared_bytes = (*configuration, 0, 0)[:4]
        self._run(*compiled(self._kernel, args, block, self._arch), grid, block, shared_bytes, True)
        return self.runs[-1]

    def _run_for_triton(
        self, source: str, args: Sequence[tuple[str, Any]], grid: tuple[int, ...], block: int, shared_bytes: int
    ) -> None:
        if 0 in grid:  # Triton's own launcher skips it too.
            self.runs.append(Run.of(source, ()))
        else:
            self._run(source, args, grid, block, shared_bytes, False)

    def _run(
        self, source: str, args: Sequence[tuple[str, Any]], grid: Shape, block: Shape, shared_bytes: int, fences: bool
    ) -> None:
        settings = Settings(self._seed, self._max_steps, fences if self._fences is None else self._fences)
        self.runs.append(run_named(source, args, grid, block, shared_bytes, settings))


def _is_tritons(kernel: Any) -> bool:
    return "triton" in sys.modules and isinstance(kernel, sys.modules["triton"].KernelInterface)


def _is_numbas(kernel: Any) -> bool:
    return hasattr(kernel, "py_func") and hasattr(kernel, "targetoptions")
