"""Runs PTX text once on the GPU, with the arguments that the interpreter takes."""

import ctypes
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver

from ptx.interpreter.arguments import pack
from ptx.interpreter.launching import Shape, as_bytes, check_count, three_axes
from ptx.interpreter.parser import parse
from ptx.interpreter.program import DecodedKernel
from ptx.interpreter.tensor_maps import Tiled
from ptx.runtime.assembler import assemble
from ptx.runtime.cuda import memory
from ptx.runtime.cuda.discovery import gpus, why_no_gpu
from ptx.runtime.cuda.driver import (
    check,
    check_driver_version,
    context,
    encode_tensor_map,
    load_function,
    set_attribute,
)
from ptx.targets import target_named
from ptx.tensor_map import TENSOR_MAP_BYTES


def run_once(source: str, args: Sequence[Any], grid: Shape, block: Shape, shared_bytes: int) -> None:
    if not gpus():
        raise RuntimeError(f"there is no GPU to run on: {why_no_gpu()}")
    check_driver_version()
    gpu, program = gpus()[0], DecodedKernel(source, parse(source))
    copies: list[tuple[np.ndarray, memory.Allocation]] = []

    def upload(array: np.ndarray) -> int:
        copies.append((as_bytes(array), memory.allocate(gpu.ordinal, max(array.nbytes, 1), 0)))
        memory.upload(copies[-1][1].address, copies[-1][0], 0)
        return copies[-1][1].address

    with context(gpu.ordinal):
        values = []
        for number, (value, parameter) in enumerate(zip(args, check_count(program, len(args)), strict=True)):
            if isinstance(value, Tiled):
                uploaded = dataclasses.replace(value.map, address=upload(value.array))
                encoded = encode_tensor_map(uploaded, target_named(gpu.arch))
                value = encoded if parameter.nbytes == TENSOR_MAP_BYTES else np.frombuffer(encoded, np.uint8)
            value = upload(value) if isinstance(value, np.ndarray) else value
            values.append(pack(f"argument {number}", value, parameter, []))
        function = load_function(assemble(source, gpu.arch), program.kernel.name)
        set_attribute(function, "MAX_DYNAMIC_SHARED_SIZE_BYTES", shared_bytes)
        table = (ctypes.c_char_p * len(values))(*values)
        shape = (*three_axes("grid", grid), *three_axes("block", block))
        check(driver.cuLaunchKernel(function, *shape, shared_bytes, 0, ctypes.addressof(table), 0))
        check(driver.cuStreamSynchronize(0))
    for array, allocation in copies:
        if array.flags.writeable:
            memory.download(array, allocation.address, 0)
