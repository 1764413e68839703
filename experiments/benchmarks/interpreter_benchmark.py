"""Times one fp8_block layer in the PTX interpreter, with all checks on.

python experiments/benchmarks/interpreter_benchmark.py [--arch sm_90] [--tactic NAME]
"""

import argparse
import os
import platform
import time
import tracemalloc

import ml_dtypes
import numpy as np

import numoe

TOKENS, EXPERTS, TOP_K, HIDDEN, WIDTH = 37, 4, 2, 512, 256

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--arch", default="sm_90")
parser.add_argument("--tactic", help="by default the layer's own choice")
options = parser.parse_args()

rng = np.random.default_rng(0)
shapes = [(EXPERTS, WIDTH, HIDDEN), (EXPERTS, WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH), (EXPERTS, HIDDEN)]
*matrices, router = (rng.standard_normal(shape, np.float32) / shape[-1] ** 0.5 for shape in shapes)
experts = numoe.Experts.from_dense(*matrices, format="fp8_block")
layer = numoe.MoELayer(router.astype(ml_dtypes.bfloat16), numoe.Routing(top_k=TOP_K), experts)
x = rng.standard_normal((TOKENS, HIDDEN)).astype(ml_dtypes.bfloat16)


def interpreted() -> np.ndarray:
    return layer(x, backend="interpret", arch=options.arch, tactic=options.tactic)


print(f"{platform.processor() or platform.machine()}, {os.cpu_count()} cores")
print(f"T={TOKENS} E={EXPERTS} k={TOP_K} H={HIDDEN} I={WIDTH}; times leave out compiling and parsing the PTX")
numoe.testing.assert_same_bits(interpreted(), layer(x, backend="emulate", arch=options.arch))  # This run compiles.

wall, cpu = time.perf_counter(), time.process_time()
interpreted()
print(f"{time.perf_counter() - wall:.1f} s, {time.process_time() - cpu:.1f} s of CPU", flush=True)

tracemalloc.start()  # It slows the run, which is therefore not the one timed.
interpreted()
print(f"{tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB allocated at the peak")
