"""Times GGUF's two recipes on a GPU as one would time ggml: by the wall clock, over one graph of 16 layers.

The layers have Qwen3.5-35B-A3B's shape in `q4_k_m`, float32 tokens, and each a routing of its own.
Run it with `python experiments/benchmarks/gguf_recipes.py`.
"""

import statistics
import time
from functools import partial

import torch

import numoe
from numoe.bench import capture

EXPERTS, TOP_K, HIDDEN, WIDTH = 256, 8, 2048, 512
TOKENS, LAYERS, REPLAYS = (1, 4, 16, 128, 1024, 4096), 16, 9
RECIPES = {"default": None, "bf16": numoe.Recipe(activations="bf16")}


def matrices(rows, columns, format):
    """Every expert has its own copy of one matrix, which saves quantising them all."""
    one = numoe.quantize(torch.randn(1, rows, columns) * columns**-0.5, format, backend="emulate")
    return numoe.Quantized(one.data.cuda().repeat(EXPERTS, 1, 1), None, format)


def all_layers(x, experts, routings, recipe):
    return [numoe.fused_experts(x, experts, *routing, recipe=recipe) for routing in routings]


def layer_us(graph):
    times = []
    for _ in range(REPLAYS):
        start = time.perf_counter()
        graph.replay()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times) / LAYERS


def main():
    torch.manual_seed(0)
    gate, up, down = matrices(WIDTH, HIDDEN, "q4_k"), matrices(WIDTH, HIDDEN, "q4_k"), matrices(HIDDEN, WIDTH, "q6_k")
    experts = numoe.Experts(gate, up, down)
    for tokens in TOKENS:
        x = torch.randn(tokens, HIDDEN, device="cuda")
        routings = [numoe.route(each, numoe.Routing(TOP_K)) for each in torch.randn(LAYERS, tokens, EXPERTS).cuda()]
        graphs = {name: capture(partial(all_layers, x, experts, routings, recipe)) for name, recipe in RECIPES.items()}
        print(f"T={tokens}:", *(f"{name} {layer_us(each.graph):.1f} us" for name, each in graphs.items()), flush=True)


if __name__ == "__main__":
    main()
