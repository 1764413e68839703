"""Measures a call on the GPU: its time as a CUDA graph, each kernel's share, its scratch and its host time."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from numoe.bench.results import KernelRun, KernelTime, stages_of

REPLAYS = 25
FLUSH_BYTES = 512 << 20  # Ten times an H100's L2.
_PROFILED_REPLAYS = 7
_REST_REPLAYS, _LONGEST_REST = 200, 1.0  # A pause is as long as so many replays, up to so many seconds.
_FLUSH_KERNEL = "reduce_kernel"  # Part of the name of torch's kernel for a sum.


class Captured(NamedTuple):
    """A call's graph, and the result that each replay writes again."""

    graph: torch.cuda.CUDAGraph
    result: Any


def capture(call: Callable[[], Any]) -> Captured:
    """Makes the call once, so that it compiles, and then captures it."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()
        with torch.cuda.graph(graph, stream=stream):
            result = call()
    vars(graph)["call"] = call  # A graph has only the addresses of the call's tensors, which must not be freed.
    return Captured(graph, result)


def replay_times_us(captured: Captured, replays: int = REPLAYS) -> list[float]:
    """The time between two events around each replay.

    A long read before each empties L2 and leaves nothing there to write back. It also keeps the GPU busy while the
    host queues the replay, so the host's speed does not count.
    """
    flush = _flush_buffer()
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(replays)]
    captured.graph.replay()  # The first replay uploads the graph.
    for start, end in events:
        flush.sum()
        start.record()
        captured.graph.replay()
        end.record()
    torch.cuda.synchronize()
    return [1e3 * start.elapsed_time(end) for start, end in events]


def rested_time_us(captured: Captured) -> float:
    """The median time after a pause. Under load the card lowers its clock, which would favour the first timed."""
    time.sleep(min(_REST_REPLAYS * replay_times_us(captured, 1)[0] / 1e6, _LONGEST_REST))
    return statistics.median(replay_times_us(captured))


def time_us(call: Callable[[], Any], replays: int = REPLAYS) -> float:
    """The median time of a call's graph, from a cold L2."""
    return statistics.median(replay_times_us(capture(call), replays))


def stage_times(captured: Captured) -> list[KernelTime]:
    """What each kernel adds to a replay. The profiler can slow later launches, so take other timings first."""
    flush = _flush_buffer()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(_PROFILED_REPLAYS):
            flush.sum()
            captured.graph.replay()
        torch.cuda.synchronize()
    on_gpu = [event for event in profile.events() or () if event.device_type == torch.autograd.DeviceType.CUDA]
    replays: list[list[KernelRun]] = [[]]
    for event in sorted(on_gpu, key=lambda event: event.time_range.start):
        if _FLUSH_KERNEL in event.name:
            replays.append([])
        elif not event.name.startswith("Memset"):  # The sum has one of its own.
            replays[-1].append(KernelRun(event.name, event.time_range.start, event.time_range.end))
    return stages_of(replays)


def scratch_bytes(call: Callable[[], torch.Tensor]) -> int:
    """The most memory that a warm call holds at once, besides its result."""
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    result = call()
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - result.nbytes)


def host_time_us(call: Callable[[], Any], calls: int = 50) -> float:
    """The median time until a warm eager call returns. The calls are too few to fill the launch queue."""
    torch.cuda.synchronize()
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return 1e6 * statistics.median(times)


def _flush_buffer() -> torch.Tensor:
    return torch.zeros(FLUSH_BYTES // 4, dtype=torch.float32, device="cuda")
