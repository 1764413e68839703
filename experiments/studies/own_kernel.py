"""Rebuilds a layer from the public stages, swaps its scatter for a `@cuda.jit` kernel, then fuzzes and times that.

Without a GPU the kernel's PTX runs in the interpreter. Run it with `python experiments/studies/own_kernel.py`.
"""

import timeit
from functools import cache, partial

import ml_dtypes
import numba
import numpy as np
from numba import cuda

import numoe
import ptx

THREADS = 128


@cuda.jit
def weighted_sum(rows, positions, weights, y):
    """A block takes a token. FMAs in slot order are what give numoe's bits."""
    token = cuda.blockIdx.x
    for column in range(cuda.threadIdx.x, y.shape[1], THREADS):
        total = numba.float32(0)
        for slot in range(positions.shape[1]):
            if positions[token, slot] >= 0:
                total = cuda.fma(weights[token, slot], rows[positions[token, slot], column], total)
        y[token, column] = total


def launch(kernel, blocks, *arrays):
    """Runs a kernel on NumPy arrays, of which it writes the last."""
    if cuda.is_available():
        on_gpu = [cuda.to_device(array) for array in arrays]
        kernel[blocks, THREADS](*on_gpu)
        on_gpu[-1].copy_to_host(arrays[-1])
        return
    # Numba hands a kernel each array as two unused pointers, its size, item size, address, shape and strides.
    arguments = [field for a in arrays for field in (0, 0, a.size, a.itemsize, a, *a.shape, *a.strides)]
    ptx.interpret(source_of(kernel, tuple(map(numba.typeof, arrays))), arguments, grid=blocks, block=THREADS)


@cache
def source_of(kernel, types):
    return cuda.compile(kernel.py_func, types, device=False, abi="numba", cc=(9, 0))[0]


def my_scatter(rows, positions, weights, *, dtype):
    y = np.zeros((len(positions), rows.shape[1]), np.float32)
    if len(y):
        launch(weighted_sum, len(y), rows.astype(np.float32), positions, weights.astype(np.float32, order="C"), y)
    return y.astype(dtype)


def by_stages(x, experts, ids, weights, scatter=my_scatter):
    rows, offsets, positions = numoe.gather(x, ids, experts.gate.shape[0], format="fp8_block")
    gate, up = (numoe.grouped_gemm(rows, matrices, offsets) for matrices in (experts.gate, experts.up))
    outputs = numoe.grouped_gemm(numoe.activate(gate, up, format="fp8_block"), experts.down, offsets)
    return scatter(outputs, positions, weights, dtype=x.dtype)


def fuzz(kernel):
    """The sizes are small for the interpreter's sake."""
    return numoe.fuzz(kernel, examples=20, tokens=range(9), hidden=[128, 160], width=[128], num_experts=range(1, 9))


def main():
    rng = np.random.default_rng(0)
    gate, up, down = rng.normal(0, 0.06, (3, 8, 256, 256))
    layer = numoe.MoELayer(rng.normal(0, 0.06, (8, 256)), numoe.Routing(2), numoe.Experts.from_dense(gate, up, down))
    x = rng.normal(size=(8, 256)).astype(ml_dtypes.bfloat16)
    ids, weights = numoe.route(layer.trace(x)["logits"], layer.routing)

    for name, scatter in (("numoe's scatter", numoe.scatter), ("my scatter", my_scatter)):
        call = partial(by_stages, x, layer.experts, ids, weights, scatter)
        numoe.testing.assert_same_bits(call(), layer(x))
        seconds = min(timeit.repeat(call, number=1, repeat=3))
        print(f"the stages with {name}: the layer's bits, in {seconds * 1e6:,.0f} us by the wall clock")
    print("the layer:", numoe.benchmark(layer, x))
    report = fuzz(by_stages)
    print(report)
    return 0 if report.ok else 1


if __name__ == "__main__":
    raise SystemExit(main())
