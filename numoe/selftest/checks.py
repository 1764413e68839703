"""The self-test's checks, in order: instructions, then kernels, then the layer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import ptx
import ptx.runtime.cuda
from numoe.selftest import plan
from numoe.selftest.instructions import INSTRUCTIONS, ProbedInstruction, Products, disagreement, measure
from numoe.selftest.trials import Trial

LEVELS = ("instructions", "kernels", "layer")
GGUF = "gguf"  # Stands for all its types among the formats.
_ROUNDS = 4  # Through the corners of each instruction's arithmetic. All are saved.


class Outcome(NamedTuple):
    status: str  # "passed", "differs", "error", "timed out" or "not run".
    detail: str = ""
    products: Products | None = None


class SelfCheck(NamedTuple):
    level: str
    name: str
    run: Callable[[], Outcome]


def list_checks(backend: str, arch: str, formats: Sequence[str]) -> list[SelfCheck]:
    others = [format for format in formats if format != GGUF]
    checks = [] if formats and not others else _tensor_core_checks(backend, arch, others)
    large = backend == "cuda"
    trials = plan.fma_trials(large) | plan.decoded_gguf_trials(arch, large) if GGUF in formats else {}
    return checks + [SelfCheck(LEVELS[2], name, partial(_check_trial, t, backend, arch)) for name, t in trials.items()]


def _tensor_core_checks(backend: str, arch: str, formats: Sequence[str]) -> list[SelfCheck]:
    checks = [SelfCheck(LEVELS[0], str(i), partial(_check_instruction, i, backend, arch)) for i in INSTRUCTIONS[arch]]
    for level, trials_of in zip(LEVELS[1:], (plan.kernel_trials, plan.layer_trials), strict=True):
        trials = trials_of(arch, tuple(formats), large=backend == "cuda")
        checks += [
            SelfCheck(level, name, partial(_check_trial, trial, backend, arch)) for name, trial in trials.items()
        ]
    return checks


def _check_instruction(instruction: ProbedInstruction, backend: str, arch: str) -> Outcome:
    products = measure(instruction, ptx.runtime.cuda.run if backend == "cuda" else ptx.interpret, _ROUNDS)
    difference = disagreement(products, arch)
    return Outcome("differs", difference, products) if difference else Outcome("passed", "", products)


def _check_trial(trial: Trial, backend: str, arch: str) -> Outcome:
    try:
        trial.check(backend, arch)
    except AssertionError as difference:
        return Outcome("differs", str(difference))
    return Outcome("passed")
