"""`numoe selftest`: the GPU at hand against the emulator."""

import argparse
import platform
from collections import Counter
from contextlib import closing, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from emulate.architectures import ARCHITECTURES
from emulate.checks import one_of
from numoe import __version__
from numoe.cli.options import path_option
from numoe.cli.preconditions import check_output, require_gpu
from numoe.engine.backends import choose_backend
from numoe.selftest import recording
from numoe.selftest.checks import GGUF, LEVELS, Outcome, SelfCheck, list_checks
from numoe.selftest.plan import FORMATS
from numoe.selftest.worker import run_checks
from ptx.runtime.cuda import gpus

_PACKAGES = ("numba", "numba-cuda", "cuda-bindings", "numpy", "ml-dtypes")
_SHARE_OF_A_CHECK = 0.2  # Of the time limit, so that one hang leaves time for the rest.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = dict.fromkeys(format for formats in FORMATS.values() for format in formats)
    parser.add_argument("--only", nargs="+", action="extend", choices=LEVELS, help="default: all three")
    parser.add_argument(
        "--format", nargs="+", action="extend", choices=[*formats, GGUF], help="default: all with kernels"
    )
    parser.add_argument("--backend", choices=("cuda", "interpret"), default="cuda", help="default: the first GPU")
    parser.add_argument("--arch", choices=ARCHITECTURES, help="whose kernels to interpret (default: sm_90)")
    parser.add_argument("--time-limit", type=float, default=3600, metavar="SECONDS", help="in all (default: 3600)")
    parser.add_argument(
        "--save", type=path_option, metavar="FILE.npz", help="write the results, to send with a bug report"
    )


def run(arguments: argparse.Namespace) -> int:
    _check_options(arguments)
    arch = choose_backend(arguments.backend, arguments.arch, None).arch
    available = (*FORMATS[arch], GGUF)
    formats = arguments.format or available
    for format in formats:
        one_of(f"on {arch}, --format", format, available)
    levels = arguments.only or LEVELS
    checks = [check for check in list_checks(arguments.backend, arch, formats) if check.level in levels]
    if not checks:  # An exit status of 0 would say that something passed.
        raise ValueError(f"there is no check of {', '.join(formats)} on {arch} at --only {' '.join(levels)}")
    device = gpus()[0].name if arguments.backend == "cuda" else "the interpreter"
    print(f"{device} ({arch}) against the emulator: {len(checks)} checks", flush=True)

    outcomes: list[Outcome] = []
    running = run_checks(checks, arguments.time_limit, arguments.time_limit * _SHARE_OF_A_CHECK)
    with suppress(KeyboardInterrupt), closing(running):
        for check, outcome in zip(checks, running, strict=True):
            outcomes.append(outcome)
            if outcome.status != "not run":
                detail = outcome.detail and f": {outcome.detail}"
                print(f"{outcome.status:10}{check.level:14}{check.name}{detail}", flush=True)
    outcomes += [Outcome("not run")] * (len(checks) - len(outcomes))

    counts = Counter(outcome.status for outcome in outcomes)
    print("; ".join(f"{status}: {count}" for status, count in counts.items()))
    if counts["timed out"]:
        print("A first run compiles every kernel. If this machine is slow, run again or raise --time-limit.")
    if arguments.save:
        _save(arguments.save, {"device": device, "arch": arch, "backend": arguments.backend}, checks, outcomes)
        print(f"wrote {arguments.save}")
    return int(counts["passed"] < len(checks))


def _check_options(arguments: argparse.Namespace) -> None:
    if not arguments.time_limit > 0:
        raise ValueError(f"--time-limit is {arguments.time_limit:g}; it must be a positive number of seconds")
    check_output("--save", arguments.save, recording.RECORDING)
    if arguments.backend == "cuda":
        require_gpu("test", "--backend interpret")


def _save(path: Path, header: dict[str, Any], checks: list[SelfCheck], outcomes: list[Outcome]) -> None:
    versions = {"python": platform.python_version(), "system": platform.system(), "numoe": __version__}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    pairs = list(zip(checks, outcomes, strict=True))
    listed = [{"level": c.level, "name": c.name, "status": o.status, "detail": o.detail} for c, o in pairs]
    measured = {check.name: outcome.products for check, outcome in pairs if outcome.products is not None}
    recording.save(path, header | {"versions": versions, "checks": listed}, measured)
