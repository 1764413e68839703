"""FlashInfer-Bench's MoE problem: its 19 batch sizes, and numoe's speed-up over its way of computing the reference."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from numoe.bench import graphs
from numoe.bench.cases import SHAPES, Shape
from numoe.bench.runner import one_line, relative_error
from numoe.compat.flashinfer import BENCH_ROUTING, BLOCK, flashinfer_bench_moe
from numoe.tables import table_lines

TOKENS = (1, 7, 14, 15, 16, 32, *range(52, 60), 62, 80, 901, 11948, 14107)
RESULTS_VERSION = 1
ERROR_LIMIT = 0.05  # The reference does not quantise between the GEMMs, which costs about 2.7%.
_ROUTED_SCALE = 2.5
_CALLS, _REFERENCE_CALLS = 15, 5
_COLUMNS = ("tokens", "numoe us", "eager us", "reference us", "speed-up", "eager speed-up", "rel. error")
HEADING = "  ".join(_COLUMNS)


@dataclass
class Workload:
    """`time_us` is a CUDA graph's. The reference waits for the GPU, so it can only be timed as `eager_us` is."""

    tokens: int
    time_us: float = 0.0
    eager_us: float = 0.0
    reference_us: float = 0.0
    error: float | None = None
    failure: str | None = None

    def __str__(self) -> str:
        if self.failure:
            return f"{self.tokens:>6}  failed: {self.failure}"
        times = [f"{self.time_us:.1f}", f"{self.eager_us:.1f}", f"{self.reference_us:.0f}"]
        ratios = [f"{self.reference_us / time_us:.1f}x" for time_us in (self.time_us, self.eager_us)]
        return table_lines([_COLUMNS, [str(self.tokens), *times, *ratios, f"{self.error:.1%}"]], left=())[-1]


def measure(
    tokens: Sequence[int], finished: Callable[[Workload], None], shape: Shape = SHAPES["deepseek"]
) -> list[Workload]:
    weights, rows = make_weights(shape), [Workload(count) for count in tokens]
    for row in rows:
        try:
            arguments = make_arguments(shape, row.tokens, weights)
            ours, theirs = partial(flashinfer_bench_moe, *arguments), partial(reference, *arguments)
            captured = graphs.capture(ours)
            row.time_us = statistics.median(graphs.replay_times_us(captured))
            row.error = relative_error(captured.result, theirs())
            row.eager_us, row.reference_us = _eager_us(ours, _CALLS), _eager_us(theirs, _REFERENCE_CALLS)
            if not row.error < ERROR_LIMIT:
                row.failure = f"the output is {row.error:.1%} from the reference's; the limit is {ERROR_LIMIT:.0%}"
        except Exception as error:
            row.failure = one_line(error)
        finished(row)
    return rows


def summary(rows: Sequence[Workload]) -> str:
    if not (timed := [row for row in rows if not row.failure]):
        return "No workload passed."
    graph = statistics.geometric_mean(row.reference_us / row.time_us for row in timed)
    eager = statistics.geometric_mean(row.reference_us / row.eager_us for row in timed)
    return f"{len(timed)} of {len(rows)} passed. Geometric mean of the speed-ups: {graph:.1f}x, eager {eager:.1f}x."


def as_json(rows: Sequence[Workload]) -> dict[str, Any]:
    return {"version": RESULTS_VERSION, "gpu": torch.cuda.get_device_name(), "rows": [asdict(row) for row in rows]}


def make_weights(shape: Shape, device: str = "cuda") -> list[torch.Tensor]:
    """GEMM 1's codes and scales, then GEMM 2's, drawn as FlashInfer-Bench draws its random inputs."""
    normal, tensors = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device), []
    for rows, columns in ((2 * shape.width, shape.hidden), (shape.hidden, shape.width)):
        tensors.append(torch.stack([_codes(normal(rows, columns)) for _ in range(shape.experts)]))
        tensors.append(normal(shape.experts, rows // BLOCK, columns // BLOCK))
    return tensors


def make_arguments(shape: Shape, tokens: int, weights: list[torch.Tensor]) -> tuple[Any, ...]:
    """Seeded logits stand in for the recorded ones. They are drawn again until some slot is local."""
    device, offset = weights[0].device, shape.experts
    normal = partial(torch.randn, generator=torch.Generator(device).manual_seed(tokens), device=device)
    while True:
        logits, bias = normal(tokens, shape.global_experts), (normal(shape.global_experts) / 64).bfloat16()
        if _routing_weights(logits, bias, 1.0)[:, offset : offset + shape.experts].any():
            break
    x, x_scales = _codes(normal(tokens, shape.hidden)), normal(shape.hidden // BLOCK, tokens)
    return logits, bias, x, x_scales, *weights, offset, _ROUTED_SCALE


def reference(
    logits: torch.Tensor,
    bias: torch.Tensor,
    x: torch.Tensor,
    x_scales: torch.Tensor,
    first: torch.Tensor,
    first_scales: torch.Tensor,
    second: torch.Tensor,
    second_scales: torch.Tensor,
    offset: int,
    scale: float,
) -> torch.Tensor:
    """The problem's definition: everything is dequantised to float32, and then a loop runs over the experts."""
    x = x.float() * x_scales.T.repeat_interleave(BLOCK, 1)
    first, second = (
        codes.float() * scales.repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 2)
        for codes, scales in ((first, first_scales), (second, second_scales))
    )
    weights, y = _routing_weights(logits, bias, scale), torch.zeros_like(x)
    for expert in range(len(first)):
        tokens = weights[:, offset + expert].nonzero()[:, 0]
        if len(tokens):
            up, gate = (x[tokens] @ first[expert].T).chunk(2, dim=1)
            outputs = (torch.nn.functional.silu(gate) * up) @ second[expert].T
            y.index_add_(0, tokens, outputs * weights[tokens, offset + expert, None])
    return y.bfloat16()


def _routing_weights(logits: torch.Tensor, bias: torch.Tensor, scale: float) -> torch.Tensor:
    """DeepSeek-V3's routing as [T, experts], with zeros for the experts not chosen."""
    scores = logits.sigmoid()
    keys = (scores + bias).unflatten(1, (BENCH_ROUTING["n_group"], -1))
    best = keys.topk(2).values.sum(dim=2).topk(BENCH_ROUTING["topk_group"]).indices
    dropped = torch.ones(keys.shape[:2], dtype=torch.bool, device=keys.device).scatter_(1, best, False)
    ids = keys.masked_fill(dropped[..., None], -torch.inf).flatten(1).topk(BENCH_ROUTING["top_k"]).indices
    chosen = scores.gather(1, ids)
    return torch.zeros_like(scores).scatter_(1, ids, chosen / (chosen.sum(dim=1, keepdim=True) + 1e-20) * scale)


def _codes(values: torch.Tensor) -> torch.Tensor:
    return values.clamp_(-2, 2).to(torch.float8_e4m3fn)


def _eager_us(call: Callable[[], Any], calls: int) -> float:
    """The median time by the wall clock from an idle GPU until a call's result is there."""
    times = []
    for _ in range(calls):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)
