import json

import pytest

from numoe.bench import report
from numoe.bench.cases import make_cases
from numoe.bench.plot import draw
from numoe.bench.results import KernelRun, KernelTime, PeerTiming, Row, Run, stages_of


@pytest.fixture
def run():
    """Made-up figures."""
    first, second, third = make_cases(["qwen3"], [1, 16, 128])
    timings = [
        PeerTiming("slow", 50, 45, 0.01),
        PeerTiming("fast", 40, 30, 0.01),
        PeerTiming("wrong", 1, 1, 0.9, "its output is off"),
    ]
    rows = [
        Row(
            first,
            10,
            20,
            30,
            2**20,
            [KernelTime("gate_up", 12)],
            peers={"vllm": timings, "torch": [PeerTiming("bf16", 90, 80)]},
        ),
        Row(
            second,
            10,
            80,
            peers={"vllm": [PeerTiming("broken", failure="no luck")], "torch": [PeerTiming("bf16", 640, 600)]},
        ),
        Row(third, 10, failure="ValueError: refused"),
    ]
    return Run("A GPU", {"torch": "2"}, None, ["vllm", "torch"], {"deepgemm": "not installed"}, rows)


def test_ratios_leave_out_whatever_failed(run):
    saved = json.loads(json.dumps(run.as_json()))
    assert saved["version"] == 1 and saved["rows"][0]["case"]["shape"]["hidden"] == 2048
    assert [(row["speedup"], row["over_floor"]) for row in saved["rows"]] == [(2, 2), (8, 8), (None, None)]
    assert saved["geometric_means"] == pytest.approx({"speedup": 4, "over_floor": 4})


def test_the_report_shows_each_failure_in_its_row(run):
    lines = [" ".join(report.table_row(row, run.peers).split()) for row in run.rows]
    assert lines == [
        "qwen3 T=1 20.0 40 (30) 90 (80) 2.00 10 2.00 1.0 30",
        "qwen3 T=16 80.0 failed 640 (600) 8.00 10 8.00 - -",
        "qwen3 T=128 failed - - - 10 - - -",
    ]
    text = report.heading(run, run.rows[0].case) + report.summary(run)
    for part in (
        "deepgemm is left out",
        "4.000 (2.00 to 8.00, 2 of 3 cases)",
        "gate_up 12.0",
        "vllm (broken): no luck",
    ):
        assert part in text


def test_an_overlapping_kernel_is_charged_from_the_end_before():
    def replay(start, second_end):
        spans = {"sort": (0, 5), "gemm": (1, second_end), "scatter": (2, second_end + 3)}
        return [KernelRun(name, start + begin, start + end) for name, (begin, end) in spans.items()]

    replays = [[], replay(0, 99)[1:], replay(100, 25), replay(200, 26), replay(300, 90)]
    assert stages_of(replays) == [KernelTime("sort", 5), KernelTime("gemm", 21), KernelTime("scatter", 3)]
    with pytest.raises(RuntimeError, match="no kernels"):
        stages_of([[], []])


def test_the_plot_names_every_line(run, tmp_path):
    draw(run, tmp_path / "run.svg")
    picture = (tmp_path / "run.svg").read_text(encoding="utf-8")
    assert all(label in picture for label in ("numoe", "vLLM", "grouped_mm", "floor", "qwen3"))


@pytest.mark.parametrize("name", ["run.png", "run.svg", "run.pdf"])
def test_a_plot_replaces_an_earlier_one_and_takes_the_gguf_peer(run, tmp_path, name):
    draw(run, tmp_path / name)
    earlier, run.peers = (tmp_path / name).read_bytes(), ["per_expert"]
    draw(run, tmp_path / name)
    assert (tmp_path / name).read_bytes() != earlier
