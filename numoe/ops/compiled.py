"""Decorators that compile an op's kernel at first use, and keep it in memory and on disk."""

import inspect
from collections.abc import Callable, Hashable
from functools import cache, partial
from pathlib import Path
from typing import Concatenate, NamedTuple, ParamSpec

from numoe.ops.missing_kernels import MissingKernel
from numoe.ops.sources import import_closure
from ptx.device import Kernel
from ptx.runtime.cache import cached_kernel, source_digest, stored_kernel
from ptx.runtime.compiler import begin_kernel
from ptx.targets import Target, target_named

_Options = ParamSpec("_Options")


class KernelDefinition(NamedTuple):
    function: Callable[..., None]
    threads: int
    name: str | None = None  # The function's own, if None.
    blocks_per_sm: int = 1  # Limits the registers, so that a multiprocessor can hold so many.
    cluster: int = 1


def compiled(
    build: Callable[Concatenate[Target, _Options], KernelDefinition],
) -> Callable[Concatenate[str, _Options], Kernel]:
    """Turns `build(target, *options)` into `kernel(arch, *options)`.

    Options are hashable, and their reprs tell them apart. All other code and data that go into the kernel must come
    from the builder's module, or from what that imports.

    Reading any field of a new kernel compiles it. An op that only hands it to `Program.launch` lets it compile beside
    the call's other kernels.
    """
    return _keep(build, build)


def compiled_as_is(threads: int, name: str | None = None) -> Callable[[Callable[..., None]], Callable[[str], Kernel]]:
    """Turns the function of a kernel that has no options into `kernel(arch)`."""
    return lambda function: _keep(lambda target: KernelDefinition(function, threads, name), function)


@cache
def kernel_source() -> str:
    """Identifies the compilers, and all the code that goes into any op's kernel."""
    return source_digest(import_closure(Path(__file__).parent.rglob("*.py")))


@cache
def _digest_of(file: str) -> str:
    return source_digest(import_closure([Path(file), Path(__file__)]))


def _keep(build: Callable[..., KernelDefinition], origin: Callable[..., object]) -> Callable[..., Kernel]:
    # Read on import: a file that is edited while a program runs must not lend its digest to the code that is loaded.
    # The path counts too, since reports find a kernel's source lines by the paths that it was compiled with.
    file = inspect.getfile(origin)
    prefix = f"{_digest_of(file)} {file} {origin.__qualname__}"

    @cache
    def kernel(arch: str, *options: Hashable, **named: Hashable) -> Kernel:
        def begin() -> Callable[[], Kernel]:
            return begin_kernel(**build(target_named(arch), *options, **named)._asdict(), arch=arch)

        key = f"{prefix} {arch} {options} {named}"
        return stored_kernel(key) or MissingKernel(
            partial(cached_kernel, key, begin), partial(kernel, arch, *options, **named)
        )

    vars(kernel).update(__module__=origin.__module__, __qualname__=origin.__qualname__)  # Pickle goes by these.
    return kernel
