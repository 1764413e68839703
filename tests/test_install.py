"""numoe as a user installs it, in a fresh environment outside the checkout. pip needs its index for these."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from numoe.cli import main

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    """Runs a program of the fresh environment."""
    builder = venv.EnvBuilder(with_pip=True)
    builder.create(tmp_path / "venv")
    programs = Path(builder.ensure_directories(tmp_path / "venv").bin_path)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program, *arguments, status=0):
        command = [programs / program, *arguments]
        finished = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert finished.returncode == status, finished.stdout + finished.stderr
        return finished.stderr if status else finished.stdout

    return run


@pytest.fixture
def expected_digest(capsys):
    main(["run", "--backend", "emulate", "--tokens", "1", "--json"])
    return json.loads(capsys.readouterr().out)["digest"]


def test_a_wheel_without_a_cuda_extra_emulates_and_says_what_is_missing(run, tmp_path, expected_digest):
    run("pip", "wheel", "--no-deps", ROOT)
    run("pip", "install", "--no-compile", *tmp_path.glob("numoe-*.whl"))
    assert json.loads(run("numoe", "run", "--tokens", "1", "--json"))["digest"] == expected_digest
    assert "stale_padding" in run("numoe", "pitfalls")
    for command in (["selftest"], ["selftest", "--backend", "interpret"], ["run", "--backend", "cuda"]):
        (line,) = run("numoe", *command, status=2).splitlines()
        assert "cu12 or cu13" in line


@pytest.mark.skipif(sys.platform == "darwin", reason="numba-cuda has no macOS build")
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
@pytest.mark.parametrize("extra", ["cu12", "cu13"])
def test_a_git_url_with_a_cuda_extra_compiles_kernels(run, expected_digest, extra):
    url = ROOT.as_uri().replace("file:///", "git+file://localhost/")  # Older pips need a host in the URL.
    run("pip", "install", "--no-compile", f"numoe[{extra}] @ {url}")
    report = run("numoe", "run", "--backend", "interpret", "--tokens", "1", "--json")
    assert json.loads(report)["digest"] == expected_digest
