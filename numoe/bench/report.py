"""A run as text: a table with a row for each case, then each case's stages, and what failed."""

import re
from collections.abc import Sequence

from numoe.bench.cases import BenchCase
from numoe.bench.results import Row, Run, error_limit, geometric_mean
from numoe.tables import table_lines

_CASE_WIDTH = 17
_TIME_WIDTH = 8
_PEER_WIDTH = 13
_COLUMNS = ("vs best", "floor", "x floor", "scratch MiB", "host us")


def heading(run: Run, case: BenchCase) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    lines = [f"{run.title(case)} ({versions})"]
    lines += [f"{name} is left out: {reason}" for name, reason in run.absent_peers.items()]
    lines.append("Microseconds per CUDA-graph replay from a cold L2. The floor is an H100's.")
    if run.peers:
        lines.append(
            f"A peer's time is its best setting's with an output within {error_limit(case):.0%} of numoe's; "
            "its two GEMMs alone are in brackets."
        )
    return "\n".join([*lines, "", _line(["case", "numoe", *run.peers, *_COLUMNS], run.peers)])


def table_row(row: Row, peers: Sequence[str]) -> str:
    scratch = None if row.scratch_bytes is None else row.scratch_bytes / 2**20
    figures = [
        _figure(row.speedup, ".2f"),
        _figure(row.floor_us, ".0f"),
        _figure(row.over_floor, ".2f"),
        _figure(scratch, ".1f"),
        _figure(row.host_us, ".0f"),
    ]
    ours = "failed" if row.failure else _figure(row.time_us, ".1f")
    return _line([str(row.case), ours, *(_peer_cell(row, peer) for peer in peers), *figures], peers)


def summary(run: Run) -> str:
    rows = run.rows
    lines = [
        _mean("the best peer's time over numoe's", [row.speedup for row in rows]),
        _mean("numoe's time over the floor", [row.over_floor for row in rows]),
    ]
    sections = {
        "Stages, each from the end of the one before": [_stages(row) for row in rows],
        "Best settings, and how far their outputs are from numoe's": [_settings(row) for row in rows],
        "Failures": _failures(rows),
    }
    blocks = ["\n".join(filter(None, lines))]
    blocks += ["\n".join([f"{title}:", *filter(None, body)]) for title, body in sections.items() if any(body)]
    return "".join(f"\n{block}\n" for block in blocks if block).rstrip()


def kernel_label(name: str) -> str:
    """The function's own name, without namespaces, template arguments or parameters."""
    bare = re.split(r"[\[<(]", name.replace("(anonymous namespace)::", ""), maxsplit=1)[0]
    return bare.removeprefix("void ").rpartition("::")[2].strip()[:48]


def _line(cells: Sequence[str], peers: Sequence[str]) -> str:
    """Rows are printed as they are measured, so each is laid out beneath a row of the widest cells expected."""
    widest = ["." * _CASE_WIDTH, "." * _TIME_WIDTH, *["." * _PEER_WIDTH] * len(peers), *_COLUMNS]
    return table_lines([widest, cells])[-1]


def _figure(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def _peer_cell(row: Row, peer: str) -> str:
    if best := row.best_timing(peer):
        return f"{best.time_us:.0f} ({best.gemms_us:.0f})"
    return "failed" if row.peers.get(peer) else "-"


def _mean(what: str, ratios: list[float | None]) -> str:
    measured = [ratio for ratio in ratios if ratio is not None]
    if not measured:
        return ""
    return (
        f"Geometric mean of {what}: {geometric_mean(measured):.3f} "
        f"({min(measured):.2f} to {max(measured):.2f}, {len(measured)} of {len(ratios)} cases)"
    )


def _labelled(row: Row, parts: list[str], separator: str) -> str:
    return f"{row.case!s:<{_CASE_WIDTH}} {separator.join(parts)}" if parts else ""


def _stages(row: Row) -> str:
    return _labelled(row, [f"{kernel_label(stage.kernel)} {stage.time_us:.1f}" for stage in row.stages], ", ")


def _settings(row: Row) -> str:
    timings = [(peer, timing) for peer in row.peers if (timing := row.best_timing(peer))]
    parts = [f"{peer} {t.setting}: {'unchecked' if t.error is None else format(t.error, '.2%')}" for peer, t in timings]
    return _labelled(row, parts, "; ")


def _failures(rows: list[Row]) -> list[str]:
    """Each distinct failure once, with the cases that it struck."""
    struck: dict[str, list[str]] = {}
    for row in rows:
        failed = {"numoe": row.failure, "profiler": row.profile_failure}
        for peer, timings in row.peers.items():
            failed |= {f"{peer} ({timing.setting})": timing.failure for timing in timings}
        for who, failure in failed.items():
            if failure:
                struck.setdefault(f"{who}: {failure}", []).append(str(row.case))
    return [f"{', '.join(cases)}\n  {failure}" for failure, cases in struck.items()]
