import json

import pytest

from numoe.bench import timing
from numoe.bench.results import Row
from numoe.cli import bench, main


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--tokens 0", "tokens is 0"),
        ("--whole-layer --routing skewed", "from its router"),
        ("--vllm absent.py", "--vllm is absent.py"),
        ("--json absent/run.json", "--json cannot write in absent"),
        ("--plot run.txt", ".png, .svg or .pdf"),
        ("", "needs torch"),
    ],
)
def test_what_is_wrong_or_missing_takes_one_line(words, cause, capsys, monkeypatch):
    monkeypatch.setattr(timing, "find_spec", lambda _: None)
    assert main(["bench", *words.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_torch_without_a_gpu_is_named(capsys, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("torch").cuda, "is_available", lambda: False)
    assert main(["bench"]) == 2
    assert "finds none" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("words", ["", "--whole-layer"])
def test_a_small_run_measures_everything(words, tmp_path):
    pytest.importorskip("torch")
    words = f"bench --shape granite --tokens 200 --peers torch {words}".split()
    assert main([*words, "--json", str(tmp_path / "run.json")]) == 0
    (row,) = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert row["over_floor"] > 1 and row["scratch_bytes"] > 0 and row["host_us"] > 0
    assert 0.5 < sum(stage["time_us"] for stage in row["stages"]) / row["time_us"] < 1.5
    assert [timing["failure"] for timing in row["peers"]["torch"]] == [None]


def test_ctrl_c_keeps_the_rows_measured_so_far(monkeypatch, tmp_path):
    torch = pytest.importorskip("torch")
    from numoe.bench import runner

    def measure(cases, loaded, *, finished, **options):
        finished(Row(cases[0], floor_us=10, time_us=20))
        raise KeyboardInterrupt

    monkeypatch.setattr(runner, "measure", measure)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A GPU")
    for name in ("require_torch_gpu", "choose_backend"):
        monkeypatch.setattr(bench, name, lambda *arguments: None)
    for _ in range(2):  # The second run replaces the first one's file.
        assert main(["bench", "--peers", "none", "--json", str(tmp_path / "run.json")]) == 130
    assert [row["time_us"] for row in json.loads((tmp_path / "run.json").read_text())["rows"]] == [20]
