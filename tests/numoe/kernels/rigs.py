"""Where a kernel test runs. Each is written once, and gets the GPU, a short interpretation for CI and a long one."""

import zlib
from contextlib import contextmanager
from itertools import cycle
from typing import NamedTuple
from unittest import mock

import pytest
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

from numoe.selftest.plan import FORMATS, tactics_of
from ptx.device import interpreter_seed
from tests.conftest import NEEDS_CUDA_EXTRA


class Rig(NamedTuple):
    effort: str  # "gpu", "brief" or "long".
    arch: str
    format: str | None = None
    tactic: str | None = None

    @property
    def backend(self):
        return "cuda" if self.large else "interpret"

    @property
    def large(self):
        return self.effort == "gpu"

    def __str__(self):
        return "-".join(filter(None, self))

    def check(self, trial):
        """No two rigs have the same order of blocks and warps."""
        self._check(trial, zlib.crc32(str(self).encode()))

    def search(self, trials, **examples):
        """Tries so many examples as are given for this rig's effort. Only a long run takes the time to shrink."""
        phases = [Phase.generate, Phase.shrink] if self.effort == "long" else [Phase.generate]
        count = examples[self.effort]
        if (
            self.effort == "long" and self.arch != "sm_90"
        ):  # But for the GEMMs, whose counts are low, the source is one.
            count = min(count, 8)

        @seed(str(self))
        @settings(max_examples=count, phases=phases, report_multiple_bugs=False)
        @given(trials, st.integers(0, 2**16))
        def agree(trial, order):
            self._check(trial, order)

        agree()

    def _check(self, trial, order):
        previous = interpreter_seed.set(order)
        try:
            trial.check(self.backend, self.arch)
        finally:
            interpreter_seed.reset(previous)


@contextmanager
def launched_kernels():
    """Gives a list of the kernels that calls write down meanwhile, which experts do only for a new kind of call."""
    from numoe.engine.kernel_backend import KernelBackend
    from numoe.ops.program import Program

    def run_anew(backend, *arguments, run=KernelBackend._run):
        backend._planless.clear()
        run(backend, *arguments)

    kernels = []
    with (
        mock.patch.object(KernelBackend, "_run", run_anew),
        mock.patch.object(Program, "launch", autospec=True, side_effect=Program.launch) as launch,
    ):
        yield kernels
    kernels += [call.args[1] for call in launch.call_args_list]


def _on(choices_of, brief=True, long_takes_all=True):
    """`choices_of(arch)` gives every choice of format and tactic, and those that CI interprets.

    test_blackwell.py has CI's choices for the other architectures.
    """
    cases = []
    for arch in FORMATS:
        every, few = choices_of(arch)
        efforts = [
            ("gpu", every, [pytest.mark.gpu(arch=arch)]),
            ("brief", few if brief and arch == "sm_90" else [], [NEEDS_CUDA_EXTRA]),
            ("long", every if long_takes_all else few, [NEEDS_CUDA_EXTRA, pytest.mark.slow]),
        ]
        for effort, choices, marks in efforts:
            cases += [pytest.param(Rig(effort, arch, *choice), marks=marks) for choice in choices]
    return pytest.mark.parametrize("rig", cases, ids=str)


def _formats(arch):
    return ([(format,) for format in FORMATS[arch]],) * 2


def _tactics(arch):
    """CI takes each tactic once and each format at least once."""
    every = [(format, tactic) for format in FORMATS[arch] for tactic in tactics_of(arch, format)]
    few = {}
    for tactic, turn in zip(dict.fromkeys(tactic for _, tactic in every), cycle(FORMATS[arch])):
        few[(turn, tactic) if (turn, tactic) in every else next(pair for pair in every if pair[1] == tactic)] = None
    for pair in every:
        if all(format != pair[0] for format, _ in few):
            few[pair] = None
    return every, list(few)


each_arch = _on(lambda arch: ([()], [()]))
each_format = _on(_formats)
each_format_outside_ci = _on(_formats, brief=False)
first_format_in_ci = _on(lambda arch: (_formats(arch)[0], _formats(arch)[0][:1]))
each_tactic = _on(_tactics)
each_tactic_outside_ci = _on(_tactics, brief=False, long_takes_all=False)
