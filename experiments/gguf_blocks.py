"""Times the GGUF kernels in many shapes of block on Qwen3.5-MoE's sizes, and checks each against the emulator.

A line is one kernel (with the sort, for lists), in microseconds from a cold L2, at each prefetch distance.
The last lines show where request lists overtake the per-token path. It needs a GPU and torch.
"""

import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import product
from multiprocessing import get_context
from unittest.mock import patch

import numpy as np

import numoe
from numoe.arrays.tensor import narrow
from numoe.engine.gguf import launches, tactics
from numoe.engine.protocol import PER_TOKEN, REQUEST_LISTS, ExpertWeights
from numoe.ops.fma import catalog
from numoe.ops.fma.layout import repack
from numoe.ops.fma.operands import Team
from numoe.ops.program import Program
from numoe.testing.synthetic import normal, synthetic_layer

EXPERTS, DISTINCT, TOP_K, HIDDEN, WIDTH, ARCH = 256, 2, 8, 2048, 512, "sm_90"
DISTANCES, BATCHES = (1, 2), (4, 8, 16, 32, 48, 64, 96, 128)
MIXES = {"q4_k_m": ("q4_k", "q4_k", "q6_k"), "bf16": ("gguf_bf16",) * 3}
# For each kernel: its tactic, its place among the launches, and the teams to try.
STAGES = {
    "GATE_AND_UP": (PER_TOKEN, -2, [Team(8, 4), Team(8, 5)]),
    "DOWN": (PER_TOKEN, -1, [Team(16, 2, ahead=True), Team(16, 2), Team(8, 4, ahead=True)]),
    "GATE_AND_UP_LISTS": (REQUEST_LISTS, -3, [Team(4, 2, 2, 8), Team(2, 4, 2, 8), Team(4, 4, 1, 8)]),
    "PLAIN_LISTS": (REQUEST_LISTS, -2, [Team(4, 2, 4, 8), Team(2, 4, 4, 8), Team(4, 4, 2, 8)]),
}


def small_experts(mix):
    return synthetic_layer(MIXES[mix], experts=DISTINCT, hidden=HIDDEN, width=WIDTH).experts


def batch(tokens):
    ids = np.argsort(np.random.default_rng(tokens).random((tokens, EXPERTS)), axis=1)[:, :TOP_K].astype(np.int32)
    return normal((tokens, HIDDEN), 0, "x", dtype=np.float32), ids, normal(ids.shape, 0, "w", dtype=np.float32)


def expected(mix):
    x, ids, weights = batch(16)
    return numoe.fused_experts(x, small_experts(mix), ids % DISTINCT, weights, backend="emulate")


def packed(mix):
    experts = small_experts(mix)
    return [repack(m.data, str(m.format), m.shape[2]) for m in (experts.gate, experts.up, experts.down)]


def build(mix, stage, team):
    gate, up, down = MIXES[mix]
    tactics.DOWN = team
    builds = {
        "GATE_AND_UP": partial(catalog.gate_and_up, (gate, up), "silu", team),
        "DOWN": partial(catalog.down_and_sum, down, tactics.down_team(down)),
        "GATE_AND_UP_LISTS": partial(catalog.list_product, (gate, up), "silu", team),
        "PLAIN_LISTS": partial(catalog.list_product, (down,), None, team),
    }
    builds[stage](ARCH)


def time_us(run):
    import torch

    from numoe.bench import graphs

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):  # `graphs.capture` also collects garbage, which takes longer.
        graph.capture_begin()
        run()
        graph.capture_end()
    return statistics.median(graphs.replay_times_us(graphs.Captured(graph, None), 7))


def sweep(device, place, mix, matrices):
    repeated = [place.copy_of(np.tile(matrix, (EXPERTS // DISTINCT, 1, 1))) for matrix in matrices]

    @cache
    def inputs(tokens, count):
        x, ids, weights = batch(tokens)
        parts = [
            launches.Repacked(narrow(data, 0, 0, count), None, numoe.Format(name))
            for data, name in zip(repeated, MIXES[mix], strict=True)
        ]
        return place.copy_of(x), ExpertWeights(*parts, "silu"), *map(place.copy_of, (ids % count, weights))

    def prepare(tokens, tactic, count=EXPERTS, only=None):
        program, out = Program(device), place.empty((tokens, HIDDEN), np.dtype(np.float32))
        launches.run_experts(program, *inputs(tokens, count), tactic, out)
        if only is not None:  # Lists need the sort, which comes before the last three launches.
            program.launches = [*program.launches[:-3], program.launches[only]]
        return partial(program.finish().run, place), out

    def measure(*arguments):
        run, _out = prepare(*arguments)
        return f"{time_us(run):7.1f}"

    results = {}
    for stage, (tactic, only, teams) in STAGES.items():
        for team in teams:
            line = f"{mix} {stage} {tuple(map(int, team))}"
            with patch.object(tactics, stage, team):
                for tokens in (1, 16) if tactic == PER_TOKEN else (32, 128, 1024):
                    line += f" | T={tokens}"
                    for distance in DISTANCES:
                        with patch.object(tactics, "distance", return_value=distance):
                            line += measure(tokens, tactic, EXPERTS, only)
                run, out = prepare(16, tactic)
            run()
            results[stage, team] = place.read(out).copy()
            print(line, flush=True)
    for count, tactic in product((EXPERTS, 32, 8), (PER_TOKEN, REQUEST_LISTS)):
        print(mix, f"E={count}", tactic, *(f"T={n}{measure(n, tactic, count)}" for n in BATCHES))
    return results


def main():
    with ProcessPoolExecutor(mp_context=get_context("spawn"), max_workers=16) as pool:
        wanted, weights = ({mix: pool.submit(job, mix) for mix in MIXES} for job in (expected, packed))
        builds = [
            pool.submit(build, mix, stage, team) for mix in MIXES for stage in STAGES for team in STAGES[stage][2]
        ]
        from numoe.arrays.torch_tensors import TorchGpu
        from numoe.engine.devices import cuda_backend

        device, place = cuda_backend(0, ARCH).target, TorchGpu(0)
        catalog.sum_slots(ARCH)
        for job in builds:
            job.result()
        for mix in MIXES:
            results = sweep(device, place, mix, weights[mix].result())
            wrong = [key for key, y in results.items() if y.tobytes() != wanted[mix].result().tobytes()]
            print(mix, "differ from the emulator:", wrong or "none", flush=True)


if __name__ == "__main__":
    main()
