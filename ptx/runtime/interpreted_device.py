"""The interpreter behind the device interface. Its addresses are the host's own."""

import ctypes
from collections.abc import Sequence

import numpy as np

from ptx.device import Buffer, Kernel, Launch, Run, interpreter_seed, located, pack, parameters
from ptx.interpreter import encode_tensor_map, launch
from ptx.interpreter.launching import load_program
from ptx.interpreter.program import DecodedKernel
from ptx.tensor_map import TensorMap


class InterpretedDevice:
    name = "interpreter"
    multiprocessors = 3  # So few that even a small job gives each persistent block several tiles.

    def __init__(self, arch: str) -> None:
        self.arch = arch

    def load(self, kernel: Kernel) -> DecodedKernel:
        return load_program(kernel.ptx)

    def prepare(self, launches: Sequence[Launch]) -> Run:
        def run(bases: Sequence[int], stream: int) -> None:
            for kernel, blocks, arguments, shared_bytes in launches:
                values = [located(v, bases) if isinstance(v, Buffer | TensorMap) else v for v in parameters(arguments)]
                declared = self.load(kernel).kernel.parameters
                packed = [pack(v, encode_tensor_map)[: p.nbytes] for v, p in zip(values, declared, strict=True)]
                memory = [_memory_of(value) for value in values if isinstance(value, Buffer | TensorMap)]
                launch(kernel.ptx, packed, memory, blocks, kernel.threads, shared_bytes, interpreter_seed.get())

        return run


def _memory_of(value: Buffer | TensorMap) -> np.ndarray:
    extent = value.extent
    return np.frombuffer(memoryview((ctypes.c_char * len(extent)).from_address(value.address + extent.start)), np.uint8)
