import os
import time
from functools import partial

import pytest

from numoe.cli import main, preconditions, selftest
from numoe.selftest import checks, plan, recording
from numoe.selftest.checks import Outcome, SelfCheck
from numoe.selftest.instructions import INSTRUCTIONS, disagreement
from numoe.selftest.trials import Sort
from numoe.selftest.worker import run_checks
from ptx.runtime.cuda import Gpu
from tests.conftest import NEEDS_CUDA_EXTRA

INTERPRET = ["selftest", "--backend", "interpret"]
PASSES = SelfCheck("kernels", "passes", partial(Outcome, "passed"))


def run_only(monkeypatch, chosen):
    monkeypatch.setattr(selftest, "list_checks", lambda *_: chosen)


@NEEDS_CUDA_EXTRA
def test_the_saved_file_has_each_outcome_and_what_the_instructions_gave(monkeypatch, capsys, tmp_path):
    every = checks.list_checks("interpret", "sm_90", ["fp8_block"])
    names = [str(INSTRUCTIONS["sm_90"][0]), "sort, few slots"]
    run_only(monkeypatch, [check for check in every if check.name in names])
    assert main([*INTERPRET, "--save", str(tmp_path / "résultat")]) == 0
    assert f"passed: {len(names)}\n" in capsys.readouterr().out
    header, measured = recording.load(tmp_path / "résultat")
    assert (header["version"], header["device"], header["arch"]) == (1, "the interpreter", "sm_90")
    assert [(check["name"], check["status"]) for check in header["checks"]] == [(name, "passed") for name in names]
    assert [disagreement(products, "sm_90") for products in measured.values()] == [None]


@NEEDS_CUDA_EXTRA
def test_instructions_come_first_and_every_format_and_tactic_is_checked():
    for arch, formats in plan.FORMATS.items():
        every = checks.list_checks("cuda", arch, formats)
        levels, names = [check.level for check in every], {check.name for check in every}
        assert levels == sorted(levels, key=checks.LEVELS.index) and set(levels) == set(checks.LEVELS)
        assert {f"{f} experts, {tactic}" for f in formats for tactic in plan.tactics_of(arch, f)} <= names


@NEEDS_CUDA_EXTRA
@pytest.mark.slow
def test_all_of_one_format_passes_in_the_interpreter():
    assert main([*INTERPRET, "--format", "fp8_block", "--time-limit", "3000"]) == 0


@pytest.mark.gpu
@pytest.mark.slow
def test_the_gpu_passes():
    assert main(["selftest", "--format", "bf16"]) == 0


def test_a_kernel_that_differs_is_named_with_its_trial(monkeypatch):
    honest = Sort.run

    def run(self, backend, arch):
        results = honest(self, "emulate", arch)
        results["positions"][2, 1] += backend != "emulate"
        return results

    monkeypatch.setattr(Sort, "run", run)
    outcome = next(c for c in checks.list_checks("interpret", "sm_90", []) if c.name == "sort, few slots").run()
    assert outcome.status == "differs"
    assert outcome.detail.startswith("positions: 1 of 111 elements differ; the first is at [2, 1]")
    assert "Sort(seed=0" in outcome.detail


@NEEDS_CUDA_EXTRA
@pytest.mark.slow
def test_checks_go_on_after_an_error_or_a_crash(monkeypatch, capsys):
    raises, crashes = (
        SelfCheck("kernels", "raises", partial(int, "x")),
        SelfCheck("layer", "crashes", partial(os._exit, 7)),
    )
    run_only(monkeypatch, [raises, crashes, PASSES])
    assert main(INTERPRET) == 1
    _, raised, crashed, passed, summary = capsys.readouterr().out.splitlines()
    assert raised.startswith("error") and "raises: ValueError" in raised
    assert crashed.endswith("crashes: the process ended with status 7")
    assert passed.startswith("passed") and summary == "error: 2; passed: 1"


def test_a_hang_ends_at_the_time_limit():
    start, hangs = time.monotonic(), SelfCheck("kernels", "hangs", partial(time.sleep, 600))
    assert [outcome.status for outcome in run_checks([hangs, PASSES], 1, 60)] == ["timed out", "not run"]
    assert time.monotonic() - start < 30


@NEEDS_CUDA_EXTRA
def test_an_interrupted_run_still_saves(monkeypatch, tmp_path):
    def interrupted(*_):
        yield Outcome("passed")
        raise KeyboardInterrupt

    run_only(monkeypatch, [PASSES, PASSES])
    monkeypatch.setattr(selftest, "run_checks", interrupted)
    assert main([*INTERPRET, "--save", str(tmp_path / "report.npz")]) == 1
    assert [check["status"] for check in recording.load(tmp_path / "report.npz")[0]["checks"]] == ["passed", "not run"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "there is no GPU to test (--backend interpret needs none): the driver is missing"),
        (["--time-limit", "0"], "--time-limit is 0"),
        (["--time-limit", "nan"], "--time-limit is nan"),
        (["--save", "."], "a folder"),
        (["--save", "no/such/report.npz"], "--save cannot write in"),
    ],
)
def test_it_says_in_one_line_why_it_cannot_run(monkeypatch, capsys, options, message):
    monkeypatch.setattr(preconditions, "gpus", list)
    monkeypatch.setattr(preconditions, "why_no_gpu", lambda: "the driver is missing")
    assert main(["selftest", *options]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@NEEDS_CUDA_EXTRA
def test_a_run_with_nothing_to_check_does_not_pass(capsys):
    assert main([*INTERPRET, "--arch", "sm_89", "--format", "gguf", "--only", "kernels"]) == 2
    assert "there is no check of gguf on sm_89 at --only kernels" in capsys.readouterr().err


@NEEDS_CUDA_EXTRA
def test_a_gpu_without_kernels_is_named(monkeypatch, capsys):
    for owner in ("ptx.runtime.cuda", "numoe.cli.preconditions"):
        monkeypatch.setattr(f"{owner}.gpus", lambda: [Gpu(0, "Tesla T4", "sm_75", 40)])
    assert main(["selftest"]) == 2
    assert "no kernels for sm_75" in capsys.readouterr().err
