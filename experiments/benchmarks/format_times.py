"""The emulator's time for a layer of Granite's widths in each format, against `fp8_block` on sm_90.

It counts CPU time and takes the formats in turns, so that a busy machine harms them alike.
Run it with `python experiments/benchmarks/format_times.py`.
"""

import time

import numoe
from numoe.testing import synthetic_layer, synthetic_tokens

EXPERTS, TOP_K, HIDDEN, WIDTH = 4, 1, 1024, 512
TOKENS, ROUNDS = (16, 512), 5  # 512 tokens give each expert the rows that they give one of Granite's.
NOISY = numoe.Format("e3m2", block=(1, 32), scale="e8m0", rounding="stochastic")
CASES = [  # Weights, architecture, activations.
    ("fp8_block", "sm_90", None),
    ("fp8_block", "sm_100", None),
    ("bf16", "sm_90", None),
    *((format, arch, None) for format in ("mxfp8", "mxfp4", "nvfp4") for arch in ("sm_90", "sm_100")),
    ("mxfp4", "sm_100", "mxfp4"),
    (numoe.Format("int4", block=(1, 32)), "sm_90", None),
    (numoe.Format("nf4", block=(1, 64)), "sm_90", numoe.Format("nf4", block=(1, 64))),
    (NOISY, "sm_90", None),
    (NOISY, "sm_100", NOISY),
]


def cpu_seconds(layer, x, arch, activations):
    start = time.process_time()
    layer(x, backend="emulate", arch=arch, recipe=numoe.Recipe(activations=activations))
    return time.process_time() - start


if __name__ == "__main__":
    shape = {"experts": EXPERTS, "hidden": HIDDEN, "width": WIDTH, "routing": numoe.Routing(TOP_K)}
    layers = {format: synthetic_layer(format, **shape) for format in {case[0] for case in CASES}}
    columns = []
    for x in (synthetic_tokens(tokens, HIDDEN) for tokens in TOKENS):
        rounds = [[cpu_seconds(layers[format], x, *rest) for format, *rest in CASES] for _ in range(ROUNDS)]
        best = [min(times) for times in zip(*rounds, strict=True)]
        columns.append([f"{seconds * 1e3:7.1f} ms {seconds / best[0]:5.2f}x" for seconds in best])
    print(*(f"{tokens:10} tokens" for tokens in TOKENS))
    for (format, arch, activations), *cells in zip(CASES, *columns, strict=True):
        print(*cells, f" {arch:7} {format}" + (", and the activations too" if activations else ""))
