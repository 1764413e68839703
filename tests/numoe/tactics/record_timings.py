"""Times every tactic, forced, across token counts, shapes and routings. Needs an H100 and torch; takes about 20 s.

python -m tests.numoe.tactics.record_timings timings.jsonl
"""

import argparse
import json
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path

import torch

from numoe.bench import graphs
from numoe.bench.cases import SHAPES, BenchCase, Shape, rows_per_expert
from numoe.bench.inputs import Inputs, StackedWeights, make_inputs, make_weights, numoe_call
from numoe.tactics.tiles import Tactic
from tests.numoe.tactics.fit_model import kernels_named

FITTED = SHAPES["deepseek"], SHAPES["qwen3"]
HELD_OUT = (
    SHAPES["granite"],
    SHAPES["mixtral"],
    Shape("olmoe", experts=64, global_experts=64, top_k=8, hidden=2048, width=1024),
    Shape("qwen3.5", experts=256, global_experts=256, top_k=8, hidden=2048, width=512),
    Shape("qwen3-235b", experts=32, global_experts=128, top_k=8, hidden=4096, width=1536),  # One shard of four.
)
# The held-out shapes had a say in the model's form, though not in its constants. These had none in either.
UNSEEN = (
    Shape("deepseek-v2-lite", experts=64, global_experts=64, top_k=6, hidden=2048, width=1408),
    Shape("llama4-scout", experts=16, global_experts=16, top_k=1, hidden=5120, width=8192),
)
TOKENS = {
    "fp8_block": (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096, 16384),
    "bf16": (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 4096),
}
FOUR_BIT = (  # As the entries of the table of kernels are named.
    *((format, SHAPES[name]) for format in ("mxfp4", "mxfp4+fp8_block") for name in ("qwen3", "gpt-oss-3072")),
    *(("int4_g128", SHAPES[name]) for name in ("qwen3", "deepseek")),
    *zip(("mxfp4+fp8_block", "nvfp4", "int4_g128"), HELD_OUT[2:], strict=True),
)
OTHER_TOKENS = *TOKENS["bf16"][:-1], 2048, 4096
STUDIED = "qwen3", "granite"  # These also run at each of these means, under each routing.
ROWS_PER_EXPERT = 4, 8, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128, 144, 160, 192, 256
ROUTINGS = "even", "multinomial", "skewed"


def points(shape: Shape, format: str) -> Iterator[tuple[str, int, str]]:
    """The series, token count and routing of each measurement."""
    yield from (("tokens", tokens, "multinomial") for tokens in TOKENS.get(format, OTHER_TOKENS))
    if shape.name in STUDIED and format == "fp8_block":
        for rows in ROWS_PER_EXPERT:
            yield from (("routing", rows * shape.experts // shape.top_k, routing) for routing in ROUTINGS)


def inputs_for(shape: Shape, weights: StackedWeights, tokens: int, routing: str, activations: str) -> Inputs:
    drawn = "skewed" if routing == "skewed" else "uniform"
    inputs = make_inputs(BenchCase(shape, tokens, weights.format, drawn, activations=activations or None), weights)
    if routing != "even":
        return inputs
    ids = inputs.batch.ids
    in_turn = torch.arange(ids.numel(), dtype=ids.dtype, device=ids.device).view_as(ids) % shape.experts
    return replace(inputs, batch=inputs.batch._replace(ids=in_turn))


def hopeless(tactic: Tactic, rows: int, experts: int) -> bool:
    """Whether it would read each weight many times over."""
    if not tactic.sorts:
        return rows > 2 * experts + 16
    return tactic.name.startswith("narrow") and rows > 8 * tactic.config.shape.rows * experts


def offered(format: str) -> dict[str, Tactic]:
    return {name: tactic for name, tactic in kernels_named(format).tactics.items() if tactic.by_default}


def measure(shape: Shape, format: str, device: str = "cuda") -> Iterator[dict]:
    stored, _, activations = format.partition("+")
    weights = make_weights(shape, stored, device=device)
    for series, tokens, routing in points(shape, format):
        inputs = inputs_for(shape, weights, tokens, routing, activations)
        rows, times = rows_per_expert(inputs.host_ids, shape.experts), {}
        for name, tactic in offered(format).items():
            if not hopeless(tactic, int(rows.sum()), shape.experts):
                replays = 15 if tokens <= 64 else 7
                try:
                    times[name] = round(graphs.time_us(numoe_call(inputs, tactic=name), replays), 1)
                except (ValueError, RuntimeError) as error:
                    print(f"{shape.name} {format} T={tokens} {name}: {str(error)[:100]}")
        case = {"series": series, "shape": asdict(shape), "fitted": shape not in HELD_OUT + UNSEEN, "format": format}
        yield case | {"tokens": tokens, "routing": routing, "us": times, "rows": rows.tolist()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="gets a line of JSON for each case, as it is measured")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    parser.add_argument("--unseen", action="store_true", help="two more shapes in place of the others, and mxfp4 too")
    parser.add_argument("--four-bit", action="store_true", help="formats that are decoded, in place of the others")
    arguments, start = parser.parse_args(), time.monotonic()
    formats, shapes = ([*TOKENS, "mxfp4"], UNSEEN) if arguments.unseen else ([*TOKENS], FITTED + HELD_OUT)
    sweeps = FOUR_BIT if arguments.four_bit else [*product(formats, shapes)]
    gpu = torch.cuda.get_device_properties(0)
    with arguments.output.open("w", encoding="utf-8", buffering=1) as file:
        tilings = {name: asdict(each.config.shape) for format, _ in sweeps for name, each in offered(format).items()}
        header = {"version": 1, "gpu": gpu.name, "multiprocessors": gpu.multi_processor_count, "tilings": tilings}
        print(json.dumps(header), file=file)
        for format, shape in sweeps:
            for record in measure(shape, format):
                print(json.dumps(record, separators=(",", ":")), file=file)
                if time.monotonic() - start > arguments.seconds:
                    return
            print(f"{shape.name} {format}: done after {time.monotonic() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main()
