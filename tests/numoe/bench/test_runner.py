"""The runner and the graph timer, with a stand-in for torch.cuda whose events are always 2 ms apart."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

torch = pytest.importorskip("torch")

from numoe.bench import graphs, inputs, runner  # noqa: E402
from numoe.bench.cases import BenchCase, Shape  # noqa: E402
from numoe.bench.results import KernelTime  # noqa: E402

SHAPE = Shape("small", experts=2, global_experts=4, top_k=2, hidden=128, width=128)
CASES = [BenchCase(SHAPE, 1), BenchCase(SHAPE, 2)]


def profiled(name, start, end, device=torch.autograd.DeviceType.CUDA):
    return SimpleNamespace(name=name, device_type=device, time_range=SimpleNamespace(start=start, end=end))


@pytest.fixture(autouse=True)
def stand_in_gpu(monkeypatch):
    events = [
        profiled("cudaGraphLaunch", 0, 500, torch.autograd.DeviceType.CPU),
        profiled("scatter", 21, 34),
        profiled("gemm", 20, 30),
        profiled("Memset (Device)", 40, 41),
        *(profiled("void at::native::reduce_kernel<512>", start, start + 9) for start in (1, 42)),
    ]
    memory = {"requested_bytes.all.current": 100, "requested_bytes.all.peak": 1100}
    cuda = Mock(
        stream=nullcontext,
        graph=lambda graph, stream: nullcontext(),
        Event=lambda enable_timing: SimpleNamespace(record=lambda: None, elapsed_time=lambda _: 2.0),
        memory_stats=lambda: memory,
    )
    profiler = Mock(profile=lambda activities: nullcontext(SimpleNamespace(events=lambda: events)))
    monkeypatch.setattr(graphs, "torch", Mock(cuda=cuda, profiler=profiler, autograd=torch.autograd))
    monkeypatch.setattr(graphs, "host_time_us", partial(graphs.host_time_us, calls=1))
    pauses = []
    monkeypatch.setattr(graphs, "time", Mock(wraps=graphs.time, sleep=pauses.append))
    monkeypatch.setattr(runner, "make_weights", partial(inputs.make_weights, device="cpu"))
    monkeypatch.setattr(runner, "numoe_call", partial(inputs.numoe_call, backend="emulate"))
    return pauses


def peer_off_by(**factors):
    def settings(given):
        y = inputs.numoe_call(given, backend="emulate")()
        return {name: partial(Mock, side_effect=lambda _, by=by: y.float() * by) for name, by in factors.items()}

    return SimpleNamespace(settings=settings)


def test_a_row_holds_every_figure():
    row = runner.measure(CASES[:1], {"peer": peer_off_by(near=1.01)})[0]
    assert (row.failure, row.time_us, row.scratch_bytes, row.speedup) == (None, 2000, 1000 - 128 * 2, 1)
    assert row.host_us > 0 and row.floor_us > 0
    assert row.stages == [KernelTime("gemm", 10), KernelTime("scatter", 4)]
    assert row.best_timing("peer").error == pytest.approx(0.01, rel=1e-3)


def test_numoe_and_each_peer_start_from_the_same_pause(stand_in_gpu):
    runner.measure(CASES[:1], {"peer": peer_off_by(near=1.01)})
    assert stand_in_gpu == [pytest.approx(0.4)] * 3  # numoe, the peer, and its GEMMs alone.


def test_failing_peers_spoil_nothing_else():
    loaded = {
        "broken": SimpleNamespace(settings=Mock(side_effect=KeyError("gone"))),
        "mixed": peer_off_by(raises=None, wrong=1.06, nan=torch.nan, right=1),
    }
    first, second = runner.measure(CASES, loaded, crashes={(CASES[1], "mixed"): "it faulted"})
    assert first.peers["broken"][0].failure == "KeyError: 'gone'"
    raises, wrong, nan, right = first.peers["mixed"]
    assert raises.failure.startswith("TypeError") and "6.0%" in wrong.failure and "finite" in nan.failure
    assert first.best_timing("mixed") is right
    assert (second.time_us, second.speedup, second.peers["mixed"][0].failure) == (2000, None, "it faulted")


def test_peers_are_still_timed_where_numoe_fails():
    rows = runner.measure(CASES, {"peer": peer_off_by(right=1)}, tactic="no such tactic")
    assert [(bool(row.failure), row.time_us, row.peer_us("peer")) for row in rows] == [(True, None, 2000)] * 2
