"""From a loop in torch to the fused layer, a step at a time, and the dead ends beside it. Needs a GPU and torch.

python experiments/ladder/measure.py ladder.jsonl
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import silu

import numoe
from numoe.bench import graphs
from numoe.bench.cases import SHAPES, BenchCase, Shape, draw_ids
from numoe.bench.inputs import ScaledTensor, StackedWeights, make_weights

SHAPE, TOKENS = SHAPES["qwen3"], (1, 128, 4096)
ONE_TILE = "wide"

# Every step takes the layer, bf16 tokens, int32 ids and float32 routing weights.
Tensor = torch.Tensor


def torch_loop(layer: StackedWeights, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    y = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        tokens, slots = torch.where(ids == expert)
        gate, up = (x[tokens] @ layer.gate_up.data[expert].T).chunk(2, dim=1)
        y.index_add_(0, tokens, (silu(gate) * up) @ layer.down.data[expert].T * weights[tokens, slots, None])
    return y.to(x.dtype)


def torch_grouped(layer: StackedWeights, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    in_order, order = ids.flatten().sort()
    experts = torch.arange(len(layer.down.data), dtype=ids.dtype, device=ids.device)
    multiply = partial(torch._grouped_mm, offs=torch.searchsorted(in_order, experts, right=True, out_int32=True))
    gate, up = multiply(x[order // ids.shape[1]], layer.gate_up.data.mT).chunk(2, dim=1)
    slots = multiply(silu(gate) * up, layer.down.data.mT)[order.argsort()].unflatten(0, ids.shape)
    return torch.bmm(weights[:, None].to(x.dtype), slots)[:, 0]


def stages(layer: StackedWeights, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    gate_up, down = (numoe.Quantized(*part, layer.format) for part in (layer.gate_up, layer.down))
    rows, offsets, positions = numoe.gather(x, ids, down.shape[0], format=layer.format)
    gate, up = numoe.grouped_gemm(rows, gate_up, offsets, tactic=ONE_TILE).chunk(2, dim=1)
    hidden = numoe.activate(gate, up, format=layer.format)
    return numoe.scatter(numoe.grouped_gemm(hidden, down, offsets, tactic=ONE_TILE), positions, weights)


def fused(layer: StackedWeights, x: Tensor, ids: Tensor, weights: Tensor, tactic: str | None = None) -> Tensor:
    return numoe.fused_experts(x, layer.experts, ids, weights, tactic=tactic)


def in_chunks(chunks: list[StackedWeights], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Each chunk's intermediate rows stay in L2. Slots of the other chunks' experts are skipped."""
    x, size = numoe.quantize(x, "fp8_block", role="activation"), len(chunks[0].down.data)
    first, *others = (fused(chunk, x, ids - index * size, weights) for index, chunk in enumerate(chunks))
    return sum(others, first)


def gathered_first(layer: StackedWeights, x: Tensor, sorted_ids: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """GEMM 1 reads rows that a kernel has just put in order. Only the kernels up to it can be compared."""
    rows = numoe.gather(x, ids, len(layer.down.data))[0]
    return fused(layer, rows, sorted_ids, weights.view(-1, 1), ONE_TILE)


def chunks_of(layer: StackedWeights, count: int) -> list[StackedWeights]:
    gate_ups, downs = (map(ScaledTensor, *(part.chunk(count) for part in both)) for both in (layer.gate_up, layer.down))
    return [StackedWeights(layer.format, *pair) for pair in zip(gate_ups, downs, strict=True)]


def per_tensor(layer: StackedWeights) -> StackedWeights:
    """The same values quantised again, with one scale for each expert's matrix."""

    def again(values: Tensor, like: Tensor) -> ScaledTensor:
        scales = values.abs().amax(dim=(1, 2), keepdim=True).float() / 448
        return ScaledTensor((values / scales).to(torch.float8_e4m3fn), scales.expand_as(like).contiguous())

    gate_up, down = layer.in_bf16.gate_up.data, layer.in_bf16.down.data
    return replace(layer, gate_up=again(gate_up, layer.gate_up.scales), down=again(down, layer.down.scales))


def eager_us(call: Callable[[], Tensor], calls: int = 7) -> float:
    """The median wall-clock time until the result is ready, from a cold L2."""
    flush, times = torch.zeros(graphs.FLUSH_BYTES // 4, device="cuda"), []
    for _ in range(calls):
        flush.sum().item()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times)


def measure(shape: Shape, device: str = "cuda") -> Iterator[dict]:
    layer = make_weights(shape, device=device)
    steps = {
        "torch loop, bf16": (partial(torch_loop, layer.in_bf16), eager_us),
        "torch grouped GEMM": (partial(torch_grouped, layer.in_bf16), eager_us),
        "numoe's stages, bf16": (partial(stages, layer.in_bf16), eager_us),
        "in FP8": (partial(stages, layer), eager_us),
        "in a CUDA graph": (partial(stages, layer), graphs.time_us),
        "fused, one tile": (partial(fused, layer, tactic=ONE_TILE), graphs.time_us),
        "tile by the model": (partial(fused, layer), graphs.time_us),
        "dead end: experts in 4 chunks": (partial(in_chunks, chunks_of(layer, 4)), graphs.time_us),
        "dead end: one scale per tensor": (partial(fused, per_tensor(layer)), graphs.time_us),
    }
    normal = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
    for tokens in TOKENS:
        ids = torch.from_numpy(draw_ids(BenchCase(shape, tokens))).to(device)
        x, weights = normal(tokens, shape.hidden).bfloat16(), normal(tokens, shape.top_k).softmax(dim=1)
        reference = torch_loop(layer.in_bf16, x, ids, weights).float()
        for name, (step, timer) in steps.items():
            call = partial(step, x, ids, weights)
            try:
                error = float((call() - reference).norm() / reference.norm())
                yield {"step": name, "tokens": tokens, "us": round(timer(call), 1), "error": round(error, 5)}
            except (ValueError, RuntimeError) as failure:
                print(f"{name}, T={tokens}: {failure}")

    # Last, because the profiler slows later launches.
    for name, call in {
        "fused": partial(fused, layer, x, ids, weights, ONE_TILE),
        "separate": partial(gathered_first, layer, x, ids.flatten().sort().values[:, None], ids, weights),
    }.items():
        kernels = [(stage.kernel, round(stage.time_us, 1)) for stage in graphs.stage_times(graphs.capture(call))]
        yield {"gather": name, "tokens": tokens, "kernels": kernels}


if __name__ == "__main__":
    with Path(sys.argv[1]).open("w", encoding="utf-8", buffering=1) as file:
        print(json.dumps({"version": 1, "gpu": torch.cuda.get_device_name(), "shape": SHAPE.name}), file=file)
        for record in measure(SHAPE):
            print(json.dumps(record), file=file)
