"""The time and memory of a default fuzzing run on a NumPy kernel, and of each lesson. Each gets a new process.

It needs Unix, for the peak memory of a child.
"""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np

import numoe


def kernel(x: np.ndarray, experts: numoe.Experts, ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
    y = np.zeros(x.shape, np.float32)
    for expert, (gate, up, down) in enumerate(
        zip(experts.gate.dequantize(), experts.up.dequantize(), experts.down.dequantize(), strict=True)
    ):
        tokens, slots = np.nonzero(ids == expert)
        rows = x[tokens].astype(np.float32)
        gates = rows @ gate.T
        np.add.at(y, tokens, (gates / (1 + np.exp(-gates)) * (rows @ up.T)) @ down.T * weights[tokens, slots, None])
    return y


def measure(label: str, *words: str) -> None:
    began = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-m", "numoe", *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    times = f"{time.monotonic() - began:5.1f} s, {usage.ru_utime + usage.ru_stime:5.1f} s of CPU"
    print(f"{label:9} {times}, {megabytes:4.0f} MiB{', FAILED' * bool(status)}", flush=True)


if __name__ == "__main__":
    measure("fuzz", "fuzz", f"{__file__}:kernel", "--no-isolate")
    with tempfile.TemporaryDirectory() as folder:
        for lesson in range(10):
            measure(f"lesson {lesson}", "pitfalls", str(lesson), "--picture", f"{folder}/picture.png")
