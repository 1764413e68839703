"""Calls into the CUDA driver, in the primary context that torch, CuPy and Numba also use."""

import ctypes
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from cuda.bindings import driver

from ptx.runtime.assembler import assembler_version
from ptx.runtime.cuda.gpu import Gpu
from ptx.targets import Target
from ptx.tensor_map import TENSOR_MAP_BYTES, TensorMap

_ELEMENTS = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}
_LARGE_TENSOR_BIT = 85  # Of a tensor map. Drivers set it wrongly for some small tensors.
_OLDEST_CUDA = 12


def check(returned: tuple[Any, ...]) -> Any:
    """A driver call's result, or an error that names its status."""
    if returned[0]:
        raise RuntimeError(f"the CUDA driver reports {returned[0].name}")
    return returned[1] if len(returned) > 1 else None


@cache
def direct(name: str, pointers: int) -> Callable[..., int]:
    """A driver function for the path of every call, without the bindings' conversions. It takes only pointers."""
    address = check(driver.cuGetProcAddress(name.encode(), 1000 * _OLDEST_CUDA, 0))
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * pointers)(int(address))


def check_driver_version() -> None:
    """A driver runs the cubins of any CUDA up to its own major version."""
    major, rest = divmod(check(driver.cuDriverGetVersion()), 1000)
    needed = assembler_version()[0]
    if major < needed:
        other_way = f", or install numoe[cu{major}] in a new environment" if major >= _OLDEST_CUDA else ""
        raise RuntimeError(
            f"the NVIDIA driver is too old: it supports CUDA {major}.{rest // 10}, and the installed compilers are "
            f"those of CUDA {needed}; update the driver{other_way}"
        )


def find_gpus() -> list[Gpu]:
    check(driver.cuInit(0))
    return [_describe(ordinal) for ordinal in range(check(driver.cuDeviceGetCount()))]


def _describe(ordinal: int) -> Gpu:
    device = check(driver.cuDeviceGet(ordinal))
    attributes = "COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT"
    major, minor, *sizes = (
        check(driver.cuDeviceGetAttribute(getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device))
        for name in (*attributes, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    )
    name = check(driver.cuDeviceGetName(256, device)).split(b"\0")[0].decode()
    return Gpu(ordinal, name, f"sm_{major}{minor}", *sizes)


class Context:
    """Makes a GPU current for a `with` block, and leaves the caller's current again."""

    def __init__(self, ordinal: int) -> None:
        check(driver.cuInit(0))
        self._handle = ctypes.c_void_p(int(check(driver.cuDevicePrimaryCtxRetain(check(driver.cuDeviceGet(ordinal))))))
        self._push = direct("cuCtxPushCurrent", 1)
        self._pop = direct("cuCtxPopCurrent", 1)

    def __enter__(self) -> None:
        if status := self._push(self._handle):
            check((driver.CUresult(status),))

    def __exit__(self, *error: object) -> None:
        self._pop(None)


context = cache(Context)


@cache
def begin_context(ordinal: int) -> None:
    """Has a thread make a GPU's context. `context` waits for it inside the driver, and meets any error itself."""
    with suppress(RuntimeError):  # The driver is too old to use, or no thread may start.
        check_driver_version()
        device = check(driver.cuDeviceGet(ordinal))
        threading.Thread(target=driver.cuDevicePrimaryCtxRetain, args=(device,), name="numoe context").start()


def load_function(cubin: bytes, name: str) -> Any:
    return check(driver.cuModuleGetFunction(check(driver.cuModuleLoadData(cubin)), name.encode()))


def set_attribute(function: Any, name: str, value: int) -> None:
    check(driver.cuFuncSetAttribute(function, getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}"), value))


def encode_tensor_map(tensor_map: TensorMap, target: Target) -> bytes:
    swizzle = f"{tensor_map.swizzle}B" if tensor_map.swizzle else "NONE"
    element, per_item = ("16U4_ALIGN16B", 2) if tensor_map.padded_fp4 else (_ELEMENTS[tensor_map.itemsize], 1)
    shape, box = ((sizes[0] * per_item, *sizes[1:]) for sizes in (tensor_map.shape, tensor_map.box))
    encoded = check(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
            len(tensor_map.shape),
            tensor_map.address,
            [driver.cuuint64_t(size) for size in shape],
            [driver.cuuint64_t(stride) for stride in tensor_map.strides or (0,)],
            [driver.cuuint32_t(size) for size in box],
            [driver.cuuint32_t(1) for _ in tensor_map.box],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    bits = int.from_bytes(ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES), "little")
    if len(tensor_map.extent) < target.small_tensor_map_bytes:
        bits &= ~(1 << _LARGE_TENSOR_BIT)  # NVIDIA's workaround: with it set, TMA may touch memory past the tensor.
    return bits.to_bytes(TENSOR_MAP_BYTES, "little")
