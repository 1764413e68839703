"""What numoe's checks and array handling cost per call, apart from the backend, which here does nothing.

Torch's CPU tensors go through both paths: that for host memory, and that for CUDA tensors, pointed at the CPU.
Run it with `python experiments/host_time.py`.
"""

import time
import timeit
from unittest import mock

import torch

import numoe
from numoe.arrays import torch_tensors
from numoe.engine.emulated import EmulatedBackend

CALLS = 200


class IdleBackend(EmulatedBackend):
    def layer(self, *arguments):
        pass

    fused_experts = layer


def microseconds(call):
    return min(timeit.repeat(call, number=CALLS, repeat=300, timer=time.process_time)) / CALLS * 1e6


def measure(path, place):
    backend = IdleBackend("sm_90")
    backend.device = place.device
    with (
        mock.patch.object(torch_tensors, "_HOST", place),
        mock.patch("numoe.engine.planner.choose_backend", return_value=backend),
    ):
        experts = numoe.Experts(*torch.zeros(3, 16, 128, 128, dtype=torch.bfloat16))
        layer = numoe.MoELayer(torch.zeros(16, 128, dtype=torch.bfloat16), numoe.Routing(), experts)
        x, ids, weights = torch.zeros(4, 128, dtype=torch.bfloat16), torch.zeros(4, 8, dtype=int), torch.ones(4, 8)
        out = torch.empty_like(x)
        calls = {
            "layer(x)": lambda: layer(x),
            "fused_experts": lambda: numoe.fused_experts(x, experts, ids, weights),
            "fused_experts, out=": lambda: numoe.fused_experts(x, experts, ids, weights, out=out),
        }
        for name, call in calls.items():
            print(f"{path:10}{name:22}{microseconds(call):5.1f} us")


if __name__ == "__main__":
    measure("host", torch_tensors.TorchHost())
    like_cuda = torch_tensors.TorchGpu(0)
    like_cuda.torch_device = torch.device("cpu")
    measure("as CUDA", like_cuda)
