"""How long a warm call keeps the host busy. It needs a GPU and torch.

python experiments/benchmarks/host_time.py
"""

from functools import partial

import torch

import numoe

EXPERTS, TOP_K, SIZE, TOKENS = 16, 8, 128, 4  # So small that the GPU keeps up with the host.

if __name__ == "__main__":
    zeros = partial(torch.zeros, dtype=torch.bfloat16, device="cuda")
    experts = numoe.Experts(*zeros(3, EXPERTS, SIZE, SIZE))
    layer = numoe.MoELayer(zeros(EXPERTS, SIZE), numoe.Routing(TOP_K), experts)
    x, out = zeros(TOKENS, SIZE), zeros(TOKENS, SIZE)
    ids, weights = numoe.route(zeros(TOKENS, EXPERTS), layer.routing)
    calls = {
        "layer(x)": partial(layer, x),
        "fused_experts": partial(numoe.fused_experts, x, experts, ids, weights),
        "fused_experts, out=": partial(numoe.fused_experts, x, experts, ids, weights, out=out),
    }
    for name, call in calls.items():
        call()
        print(f"{name:22}{numoe.bench.host_time_us(call):5.1f} us")
