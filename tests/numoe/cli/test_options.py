"""Every option is obeyed or refused, and no output replaces a file of another kind."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import numoe
from numoe.cli import bench, fuzz, main
from numoe.fuzzing.findings import Report

RAGGED = "fuzz numoe.testing.faults:ragged_groups --no-isolate --hidden 32 --width 32"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty home, and another empty folder to work in."""
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(sys, "path", sys.path[:])
    return tmp_path / "home"


def status(line):
    try:
        return main(line.split() if isinstance(line, str) else line)
    except SystemExit as exit:
        return exit.code


def test_the_version(capsys):
    assert status("--version") == 0
    assert capsys.readouterr().out == f"numoe {numoe.__version__}\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{RAGGED} --tokens 4,096", "write 4096 without one"),
        (f"{RAGGED} --tokens 1-1,024", "write 1024 without one"),
        (f"{RAGGED} --tokens 16,384", "write 16384, or --tokens 16 --tokens 384"),
        (f"{RAGGED} --tokens 1-8,192", "write 1-8192, or --tokens 1-8 --tokens 192"),
        (f"{RAGGED} --tokens 7,64-8", "the range 64-8"),
        (f"{RAGGED} --call-timeout 5", "leave out --no-isolate"),
        (f"{RAGGED} --replay finding.npz", "--replay takes only --signature, --arrays, --no-isolate, --call-timeout"),
        ("fuzz a:b --replay finding.npz --save other.npz", "not --save"),
        ("fuzz a:b --replay finding.npz --time-limit 5", "not --time-limit"),
        ("bench --tokens 4,096", "invalid int value"),
        ("bench --peers none torch", "--peers none cannot come with other peers"),
        ("bench --format mxfp4 --peers torch", "torch, which does not take mxfp4"),
        ("bench --peers torch --vllm fused_moe.py", "vllm is not among the peers"),
        ("bench --json run.png --plot ./run.png", "each needs a file of its own"),
        ("bench --flashinfer-bench --shape qwen3", "not --shape"),
        ("run --tokens 4,096", "invalid int value"),
        ("run --format=", "--format is empty"),
        ("run ./model --input x.npy --seed 1", "--seed has nothing to seed"),
        ("tune --tokens 0 --tokens 1", "--tokens is 0"),
        ("tiles --tile 1,024x128 --no-registers", "--tile is '1,024x128'"),
        ("pitfalls --copy=", "the path is empty"),
        ("pitfalls 9 --layer 2", "--layer needs --model"),
    ],
)
def test_an_option_that_would_be_misread_or_ignored_is_refused(line, message, capsys):
    assert status(line) == 2
    assert message in capsys.readouterr().err and os.listdir() == []


@pytest.mark.parametrize(
    ("words", "sizes"),
    [
        (["1,7,64"], [1, 7, 64]),
        (["128,256"], [128, 256]),
        (["16, 384"], [16, 384]),
        (["0-2,100,200,300"], [0, 1, 2, 100, 200, 300]),
        (["16", "--tokens", "384"], [16, 384]),
    ],
)
def test_the_fuzzer_gets_the_sizes_that_were_typed(words, sizes, monkeypatch):
    given = {}
    monkeypatch.setattr(fuzz, "fuzz", lambda kernel, **options: given.update(options) or Report((), (), (), 1))
    assert status(["fuzz", "a:b", "--tokens", *words]) == 0
    assert given["tokens"] == sizes


def test_a_list_option_given_twice_keeps_both(monkeypatch):
    def record(shapes, tokens, **options):
        raise ValueError(given.extend([*shapes, *tokens]))

    given = []
    monkeypatch.setattr(bench.cases, "make_cases", record)
    status("bench --shape granite --tokens 1 --shape mixtral --tokens 2")
    assert given == ["granite", "mixtral", 1, 2]


def test_paths_may_start_at_home(home, capsys):
    np.save(home / "x.npy", np.ones((3, 512), np.float32))
    assert status("run --backend emulate --input=~/x.npy --json") == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == 3
    assert status("pitfalls --copy=~/lessons") == status("pitfalls 0 --picture=~/basics.svg") == 0
    assert status(f"{RAGGED} --save=~/finding.npz") == 1
    assert status("fuzz numoe.testing.faults:ragged_groups --no-isolate --replay=~/finding.npz") == 1
    assert sorted(os.listdir(home)) == ["basics.svg", "finding.npz", "lessons", "x.npy"] and os.listdir() == []


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("fuzz k.py:k --no-isolate --save", "k.py"),
        (f"{RAGGED} --save", "weights.npz"),
        ("selftest --backend interpret --only instructions --time-limit 1 --save", "weights.npz"),
        ("bench --json", "config.json"),
        ("bench --plot", "paper.pdf"),
    ],
)
def test_a_file_of_another_kind_is_not_overwritten(line, name, capsys):
    Path("k.py").write_text("def k(*arguments): ...")
    Path("config.json").write_text('{"version": 1}')
    Path("paper.pdf").write_text("%PDF-1.4")
    np.savez("weights.npz", gate=np.ones(3))
    before = Path(name).read_bytes()
    assert status(f"{line} {name}") == 2
    assert f"{name} exists and is not a" in capsys.readouterr().err and Path(name).read_bytes() == before
