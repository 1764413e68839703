"""Launches on a GPU. Arguments are packed once; a run only writes its own addresses into them."""

import ctypes
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from cuda.bindings import driver

from ptx.device import Buffer, Kernel, Launch, Run, located, pack, parameters
from ptx.runtime.cuda.driver import (
    check,
    check_driver_version,
    context,
    direct,
    encode_tensor_map,
    load_function,
    set_attribute,
)
from ptx.runtime.cuda.gpu import Gpu
from ptx.targets import target_named
from ptx.tensor_map import TENSOR_MAP_BYTES, TensorMap


class CudaDevice:
    def __init__(self, gpu: Gpu) -> None:
        check_driver_version()
        target = target_named(gpu.arch)
        self.name, self.arch, self.multiprocessors = gpu.name, gpu.arch, gpu.multiprocessors
        self._context, self._shared_bytes = context(gpu.ordinal), gpu.shared_bytes
        self._overlaps = target.dependent_launch
        self._encode = lru_cache(maxsize=4096)(partial(encode_tensor_map, target=target))
        self._functions: dict[Kernel, Any] = {}

    def load(self, kernel: Kernel) -> Any:
        if kernel not in self._functions:
            with self._context:
                function = load_function(kernel.cubin, kernel.name)
                set_attribute(function, "MAX_DYNAMIC_SHARED_SIZE_BYTES", self._shared_bytes)
                # Kernels can share a multiprocessor only if they agree on how much of its L1 is shared memory.
                set_attribute(function, "PREFERRED_SHARED_MEMORY_CARVEOUT", 100)
            self._functions[kernel] = function
        return self._functions[kernel]

    def prepare(self, launches: Sequence[Launch]) -> Run:
        with self._context:
            packed = [
                _Packed(launch, self.load(launch.kernel), self._encode, early=self._overlaps and index > 0)
                for index, launch in enumerate(launches)
            ]
        lock, gpu, launch_kernel = threading.Lock(), self._context, direct("cuLaunchKernelEx", 4)
        calls = [launch.driver_arguments for launch in packed]
        pointers: defaultdict[int, list[tuple[memoryview, int, int]]] = defaultdict(list)
        maps: defaultdict[int | None, list[tuple[memoryview, TensorMap]]] = defaultdict(list)
        for launch in packed:
            for index, base, offset in launch.pointers:
                pointers[base].append((launch.words, index, offset))
            for start, tensor_map in launch.maps:
                maps[tensor_map.base].append((launch.words.cast("B")[start : start + TENSOR_MAP_BYTES], tensor_map))
        written: dict[int, int] = {}  # Allocators mostly hand out the same addresses again.
        last_stream = 0

        def run(bases: Sequence[int], stream: int) -> None:
            nonlocal last_stream
            with lock, gpu:
                for base, address in enumerate(bases):
                    if written.get(base) != address:
                        written.pop(base, None)  # In case this is interrupted.
                        for words, index, offset in pointers[base]:
                            words[index] = address + offset
                        for place, tensor_map in maps[base]:
                            place[:] = self._encode(located(tensor_map, bases))
                        written[base] = address
                if stream != last_stream:
                    for launch in packed:
                        launch.config.hStream = stream
                    last_stream = stream
                for call in calls:
                    if status := launch_kernel(*call):
                        check((driver.CUresult(status),))

        return run


class _Packed:
    def __init__(self, launch: Launch, function: Any, encode: Callable[[TensorMap], bytes], early: bool) -> None:
        self.pointers: list[tuple[int, int, int]] = []
        self.maps: list[tuple[int, TensorMap]] = []
        contents, starts = bytearray(), []
        for value in parameters(launch.arguments):
            starts.append(len(contents))
            if isinstance(value, TensorMap) and value.base is not None:
                self.maps.append((len(contents), value))
                contents += bytes(TENSOR_MAP_BYTES)
                continue
            if isinstance(value, Buffer) and value.base is not None:
                self.pointers.append((len(contents) // 8, value.base, value.address))
            contents += pack(value, encode)
        self.words = memoryview(contents).cast("q")
        address = ctypes.addressof(ctypes.c_char.from_buffer(contents))
        self._table = (ctypes.c_void_p * len(starts))(*[address + start for start in starts])

        self.config = config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.kernel.threads, 1, 1
        config.sharedMemBytes = launch.shared_bytes
        if early:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        addresses = config.getPtr(), int(function), ctypes.addressof(self._table), 0
        self.driver_arguments = tuple(map(ctypes.c_void_p, addresses))
