"""What a benchmark run finds, the figures that follow from it, and its JSON form."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from numoe.bench.cases import BenchCase
from numoe.outputs import FileKind

JSON_VERSION = 1
RESULTS = FileKind("a benchmark's results", lambda path: {"gpu", "rows"} <= json.loads(path.read_bytes()).keys())

# How far a peer's output may lie from numoe's, as |peer - numoe| / |numoe|. A peer in bf16 does not round its
# activations to FP8, which alone makes about 3%.


def error_limit(case: BenchCase) -> float:
    """How far a peer's output may be from numoe's."""
    return 0.05 if case.token_format == "fp8_block" else 0.02


class KernelRun(NamedTuple):
    name: str
    start_us: float
    end_us: float


@dataclass(frozen=True)
class KernelTime:
    kernel: str
    time_us: float


@dataclass
class PeerTiming:
    """A peer in one of its settings. With a `failure`, its times do not count."""

    setting: str
    time_us: float | None = None
    gemms_us: float | None = None
    error: float | None = None  # None where numoe gave no output to compare with.
    failure: str | None = None


@dataclass
class Row:
    """One case. A figure is None where a failure kept it from being measured."""

    case: BenchCase
    floor_us: float | None = None
    time_us: float | None = None
    host_us: float | None = None
    scratch_bytes: int | None = None
    stages: list[KernelTime] = field(default_factory=list)
    failure: str | None = None
    profile_failure: str | None = None
    peers: dict[str, list[PeerTiming]] = field(default_factory=dict)

    def best_timing(self, peer: str) -> PeerTiming | None:
        counted = [timing for timing in self.peers.get(peer, ()) if timing.failure is None and timing.time_us]
        return min(counted, key=lambda timing: timing.time_us or 0, default=None)

    def peer_us(self, peer: str) -> float | None:
        timing = self.best_timing(peer)
        return timing.time_us if timing else None

    @property
    def speedup(self) -> float | None:
        """The best peer's time over numoe's."""
        return _ratio(min(filter(None, map(self.peer_us, self.peers)), default=None), self.time_us)

    @property
    def over_floor(self) -> float | None:
        return _ratio(self.time_us, self.floor_us)


@dataclass
class Run:
    gpu: str
    versions: dict[str, str]
    tactic: str | None
    peers: list[str]
    absent_peers: dict[str, str]  # Why each could not be loaded.
    rows: list[Row] = field(default_factory=list)

    def title(self, case: BenchCase) -> str:
        """`case` is any of the run's: they differ only in shape and tokens."""
        tokens = f" on {case.activations} tokens" if case.activations else ""
        scope = "whole layer" if case.whole_layer else f"experts, {case.routing} routing"
        return f"{self.gpu}: {case.format}{tokens} {scope}" + (f", tactic {self.tactic}" if self.tactic else "")

    def as_json(self) -> dict[str, Any]:
        rows = [{**asdict(row), "speedup": row.speedup, "over_floor": row.over_floor} for row in self.rows]
        means = {name: geometric_mean(row[name] for row in rows) for name in ("speedup", "over_floor")}
        return {"version": JSON_VERSION, **asdict(self), "rows": rows, "geometric_means": means}


def save_results(path: Path, results: dict[str, Any]) -> None:
    RESULTS.write(path, f"{json.dumps(results, indent=1)}\n".encode())


def geometric_mean(ratios: Iterable[float | None]) -> float | None:
    """Of the ratios that were measured."""
    measured = [ratio for ratio in ratios if ratio is not None]
    return statistics.geometric_mean(measured) if measured else None


def stages_of(replays: list[list[KernelRun]]) -> list[KernelTime]:
    """The median time that each kernel adds to a replay.

    A kernel may start before the one ahead of it ends and then wait, so it is charged from that end to its own.
    The profiler can lose records, so only the replays with the most kernels count.
    """
    kernels = max(map(len, replays), default=0)
    if not kernels:
        raise RuntimeError("torch.profiler recorded no kernels")
    whole = [replay for replay in replays if len(replay) == kernels]
    added = zip(*map(_added_times, whole), strict=True)
    return [KernelTime(run.name, statistics.median(times)) for run, times in zip(whole[0], added, strict=True)]


def _added_times(replay: list[KernelRun]) -> list[float]:
    times, reached = [], replay[0].start_us
    for run in replay:
        times.append(max(run.end_us - reached, 0.0))
        reached = max(reached, run.end_us)
    return times


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None
