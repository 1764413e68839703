"""From a loop in torch to the fused layer, a step at a time, and the dead ends beside it. Needs a GPU and torch.

python experiments/studies/ladder/measure.py ladder.jsonl
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn.functional import silu

import numoe
from numoe.bench import capture, stage_times, time_us

TOKENS = 1, 128, 4096
ONE_TILE = "wide"
FLUSH_BYTES = 512 << 20  # Ten times an H100's L2.

# Every step takes the layer, bf16 tokens, int32 ids and float32 routing weights.
Tensor = torch.Tensor


class Shape(NamedTuple):
    name: str
    experts: int
    top_k: int
    hidden: int
    width: int


SHAPE = Shape("qwen3", experts=128, top_k=8, hidden=2048, width=768)


class Layer:
    def __init__(self, gate_up: numoe.Quantized, down: numoe.Quantized) -> None:
        self.gate_up, self.down, self.format = gate_up, down, str(down.format)
        self.experts = numoe.Experts.from_fused(gate_up, down)


def torch_loop(layer: Layer, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    y = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        tokens, slots = torch.where(ids == expert)
        gate, up = (x[tokens] @ layer.gate_up.data[expert].T).chunk(2, dim=1)
        y.index_add_(0, tokens, (silu(gate) * up) @ layer.down.data[expert].T * weights[tokens, slots, None])
    return y.to(x.dtype)


def torch_grouped(layer: Layer, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    in_order, order = ids.flatten().sort()
    experts = torch.arange(len(layer.down.data), dtype=ids.dtype, device=ids.device)
    multiply = partial(torch._grouped_mm, offs=torch.searchsorted(in_order, experts, right=True, out_int32=True))
    gate, up = multiply(x[order // ids.shape[1]], layer.gate_up.data.mT).chunk(2, dim=1)
    slots = multiply(silu(gate) * up, layer.down.data.mT)[order.argsort()].unflatten(0, ids.shape)
    return torch.bmm(weights[:, None].to(x.dtype), slots)[:, 0]


def stages(layer: Layer, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    gate_up, down = layer.gate_up, layer.down
    rows, offsets, positions = numoe.gather(x, ids, down.shape[0], format=layer.format)
    gate, up = numoe.grouped_gemm(rows, gate_up, offsets, tactic=ONE_TILE).chunk(2, dim=1)
    hidden = numoe.activate(gate, up, format=layer.format)
    return numoe.scatter(numoe.grouped_gemm(hidden, down, offsets, tactic=ONE_TILE), positions, weights)


def fused(layer: Layer, x: Tensor, ids: Tensor, weights: Tensor, tactic: str | None = None) -> Tensor:
    return numoe.fused_experts(x, layer.experts, ids, weights, tactic=tactic)


def in_chunks(chunks: list[Layer], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Each chunk's intermediate rows stay in L2. Slots of the other chunks' experts are skipped."""
    x, size = numoe.quantize(x, "fp8_block", role="activation"), len(chunks[0].down.data)
    first, *others = (fused(chunk, x, ids - index * size, weights) for index, chunk in enumerate(chunks))
    return sum(others, first)


def gathered_first(layer: Layer, x: Tensor, sorted_ids: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """GEMM 1 reads rows that a kernel has just put in order. Only the kernels up to it can be compared."""
    rows = numoe.gather(x, ids, len(layer.down.data))[0]
    return fused(layer, rows, sorted_ids, weights.view(-1, 1), ONE_TILE)


def chunks_of(layer: Layer, count: int) -> list[Layer]:
    def chunks(matrix: numoe.Quantized) -> list[numoe.Quantized]:
        pairs = zip(matrix.data.chunk(count), matrix.scales.chunk(count), strict=True)
        return [numoe.Quantized(data, scales, matrix.format) for data, scales in pairs]

    return list(map(Layer, chunks(layer.gate_up), chunks(layer.down)))


def per_tensor(values: Tensor) -> numoe.Quantized:
    """In `fp8_block`, with the same scale for all blocks of an expert's matrix."""
    scales = values.abs().amax(dim=(1, 2), keepdim=True).float() / 448
    each_block = scales.expand_as(values[:, ::128, ::128]).contiguous()
    return numoe.Quantized((values / scales).to(torch.float8_e4m3fn), each_block, "fp8_block")


def eager_us(call: Callable[[], Tensor], calls: int = 7) -> float:
    """The median wall-clock time until the result is ready, from a cold L2."""
    flush, times = torch.zeros(FLUSH_BYTES // 4, device="cuda"), []
    for _ in range(calls):
        flush.sum().item()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times)


def measure(shape: Shape, device: str = "cuda") -> Iterator[dict]:
    generator = torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, generator=generator, device=device)
    sizes = (2 * shape.width, shape.hidden), (shape.hidden, shape.width)
    dense = [normal(shape.experts, rows, depth, dtype=torch.bfloat16) * depth**-0.5 for rows, depth in sizes]
    layer = Layer(*(numoe.quantize(matrix, "fp8_block") for matrix in dense))
    dense = [matrix.dequantize().bfloat16() for matrix in (layer.gate_up, layer.down)]  # Every step has these values.
    in_bf16 = Layer(*(numoe.quantize(matrix, "bf16") for matrix in dense))
    steps = {
        "torch loop, bf16": (partial(torch_loop, in_bf16), eager_us),
        "torch grouped GEMM": (partial(torch_grouped, in_bf16), eager_us),
        "numoe's stages, bf16": (partial(stages, in_bf16), eager_us),
        "in FP8": (partial(stages, layer), eager_us),
        "in a CUDA graph": (partial(stages, layer), time_us),
        "fused, one tile": (partial(fused, layer, tactic=ONE_TILE), time_us),
        "tile by the model": (partial(fused, layer), time_us),
        "dead end: experts in 4 chunks": (partial(in_chunks, chunks_of(layer, 4)), time_us),
        "dead end: one scale per tensor": (partial(fused, Layer(*map(per_tensor, dense))), time_us),
    }
    for tokens in TOKENS:
        ids = normal(tokens, shape.experts).topk(shape.top_k).indices.int()
        x, weights = normal(tokens, shape.hidden).bfloat16(), normal(tokens, shape.top_k).softmax(dim=1)
        reference = torch_loop(in_bf16, x, ids, weights).float()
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
        kernels = [(stage.kernel, round(stage.time_us, 1)) for stage in stage_times(capture(call))]
        yield {"gather": name, "tokens": tokens, "kernels": kernels}


if __name__ == "__main__":
    with Path(sys.argv[1]).open("w", encoding="utf-8", buffering=1) as file:
        print(json.dumps({"version": 1, "gpu": torch.cuda.get_device_name(), "shape": SHAPE.name}), file=file)
        for record in measure(SHAPE):
            print(json.dumps(record), file=file)
