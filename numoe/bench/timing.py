"""How long a layer takes."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

from emulate.recipe import Recipe
from numoe.arrays import checks
from numoe.layer import MoELayer

_MOST_HOST_CALLS = 25
_HOST_SECONDS = 1.0  # No timed call starts after this long.


@dataclass(frozen=True)
class Timing:
    """The median and the least of `runs` timings, in microseconds."""

    median_us: float
    fastest_us: float
    runs: int
    tokens: int
    backend: str
    arch: str

    def __str__(self) -> str:
        method = "CUDA-graph replays from a cold L2" if self.backend == "cuda" else "calls by the wall clock"
        return (
            f"{self.median_us:,.1f} us for T={self.tokens} on {self.backend}, {self.arch} "
            f"({method}: median of {self.runs}, fastest {self.fastest_us:,.1f} us)"
        )


def benchmark(
    layer: MoELayer,
    x: Any,
    *,
    backend: str = "auto",
    arch: str | None = None,
    recipe: Recipe | None = None,
    tactic: str | None = None,
) -> Timing:
    """Times `layer(x)`, after one untimed call that compiles it.

    On a GPU this needs torch and 512 MiB of free memory, and x is copied there beforehand.
    """
    checks.check_instance("layer", layer, MoELayer)
    home, tokens = layer.check_tokens(x)
    if not tokens.shape[0]:
        raise ValueError("x has no tokens, so there is nothing to time")
    chosen = layer.planner.plan(backend, arch, recipe, home.device).backend
    forward = partial(layer, backend=chosen.name, arch=chosen.arch, recipe=recipe, tactic=tactic)
    if chosen.device is None:
        times = _wall_times_us(partial(forward, x))
    else:
        require_torch_gpu()
        import torch

        from numoe.arrays.torch_tensors import TorchGpu
        from numoe.bench import graphs

        if (home.library, home.device) != ("torch", chosen.device):
            gpu = TorchGpu(chosen.device)
            x = gpu.wrap(gpu.copy_of(home.read(tokens)))
        with torch.cuda.device(chosen.device):
            times = graphs.replay_times_us(graphs.capture(partial(forward, x)))
    return Timing(statistics.median(times), min(times), len(times), tokens.shape[0], chosen.name, chosen.arch)


def require_torch_gpu() -> None:
    """Graphs, events and the profiler are torch's."""
    if not find_spec("torch"):
        raise RuntimeError("timing a GPU needs torch, which is not installed")
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError(f"timing a GPU needs one that torch can use, and torch {torch.__version__} finds none")


def _wall_times_us(call: Callable[[], Any]) -> list[float]:
    call()
    times: list[float] = []
    while len(times) < _MOST_HOST_CALLS and sum(times) < 1e6 * _HOST_SECONDS:
        start = time.perf_counter()
        call()
        times.append(1e6 * (time.perf_counter() - start))
    return times
