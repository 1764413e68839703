"""Times the emulator: `emulate.mma` on one thread beside mmaemu (if installed) and on all cores, then whole layers.

python experiments/benchmarks/cpu_benchmark.py
"""

import importlib.util
import os
import platform
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import ml_dtypes
import numpy as np

import emulate
import numoe

M, N, K = 512, 1024, 1024


def seconds(run: Callable[[], object], repeats: int = 5) -> float:
    """The best wall-clock time, after one call that compiles."""
    run()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def operands(m: int, n: int, k: int, dtype: type = ml_dtypes.float8_e4m3fn) -> tuple[np.ndarray, np.ndarray]:
    return normal(0, m, k).astype(dtype), normal(1, n, k).astype(dtype)


def mma_rates(label: str) -> None:
    for dtype in (ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16):
        a, b = operands(M, N, K, dtype)
        rate = M * N * K / seconds(partial(emulate.mma, a, b))
        print(f"emulate.mma {M}x{N}x{K} {a.dtype}, {label}: {rate / 1e9:.2f} G multiply-adds/s")


def one_thread() -> None:
    mma_rates("one thread")
    one_instruction = partial(emulate.mma, *operands(64, 128, 32), normal(2, 64, 128))
    print(f"emulate.mma 64x128x32 with c: {seconds(one_instruction, 1000) * 1e6:.0f} us a call")
    if importlib.util.find_spec("mmaemu") is None:
        print("mmaemu is not installed (pip install mmaemu==0.1.0): no comparison")
        return
    import mmaemu
    import torch

    torch.set_num_threads(1)
    for m, n, k in ((64, 128, 1024), (256, 256, 1024), (M, N, K)):  # mmaemu's speed varies much with the shape.
        a, b = operands(m, n, k)
        tensors = [torch.from_numpy(x.view(np.uint8)).view(torch.float8_e4m3fn) for x in (a, b)]
        ours, theirs = partial(emulate.mma, a, b), partial(mmaemu.accumulate, *tensors, use_fast_accum=True)
        same = np.array_equal(ours().view(np.uint32), theirs().numpy().view(np.uint32))
        our_rate, their_rate = m * n * k / seconds(ours, 3), m * n * k / seconds(theirs, 3)
        print(
            f"{m}x{n}x{k}, one thread: emulate.mma {our_rate / 1e9:.2f}, mmaemu {mmaemu.__version__} "
            f"{their_rate / 1e9:.2f} G multiply-adds/s: {our_rate / their_rate:.0f}x, "
            f"{'the same' if same else 'DIFFERENT'} bits"
        )


def make_layer(experts: int, top_k: int, hidden: int, width: int, format: str | numoe.Format) -> numoe.MoELayer:
    shapes = [(experts, width, hidden), (experts, width, hidden), (experts, hidden, width)]
    matrices = [numoe.quantize(normal(seed, *shape) / shape[2] ** 0.5, format) for seed, shape in enumerate(shapes)]
    router = (normal(3, experts, hidden) / hidden**0.5).astype(ml_dtypes.bfloat16)
    return numoe.MoELayer(router, numoe.Routing(top_k=top_k), numoe.Experts(*matrices))


def tiny_layer() -> None:
    start = time.perf_counter()
    run = partial(
        make_layer(4, 2, 128, 128, "fp8_block"), normal(4, 8, 128).astype(ml_dtypes.bfloat16), backend="emulate"
    )
    run()
    print(f"first layer, compiling into an empty cache: {time.perf_counter() - start:.1f} s")
    print(f"8 tokens, E=4 k=2 H=128 I=128, fp8_block: {seconds(run, 100) * 1e3:.2f} ms")


def all_cores() -> None:
    mma_rates("all cores")
    x = normal(4, 512, 1024).astype(ml_dtypes.bfloat16)
    for format in ("fp8_block", "bf16", numoe.Format("int4", block=(1, 32))):
        tracemalloc.start()
        run = partial(make_layer(32, 8, 1024, 512, format), x, backend="emulate")
        tracemalloc.reset_peak()
        run()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(
            f"512 tokens, E=32 k=8 H=1024 I=512, {format}: {seconds(run, 3):.2f} s; "
            f"peak {peak / 1e6:.0f} MB allocated, weights included"
        )


def in_new_process(run: Callable[[], None], **environment: str) -> None:
    """Numba reads its settings once, when it is imported."""
    before = dict(os.environ)
    os.environ.update(environment)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(run).result()
    os.environ.clear()
    os.environ.update(before)


if __name__ == "__main__":
    print(f"{platform.processor() or platform.machine()}, {os.cpu_count()} cores", flush=True)
    in_new_process(one_thread, NUMBA_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(tiny_layer, NUMBA_CACHE_DIR=folder)
    all_cores()
