"""What reaches the driver, with a stand-in for it."""

import contextlib
import ctypes

import pytest

pytest.importorskip("numba_cuda", reason="needs the extra cu12 or cu13")

from ptx.device import Buffer, Kernel, Launch
from ptx.runtime.cuda import Gpu, device
from ptx.tensor_map import TENSOR_MAP_BYTES, TensorMap

INTERRUPTED = 0x9000


def test_pointers_and_tensor_maps_follow_each_runs_addresses(monkeypatch):
    seen = []

    def encode(tensor_map):
        if tensor_map.address > INTERRUPTED:
            raise KeyboardInterrupt
        return tensor_map.address.to_bytes(TENSOR_MAP_BYTES, "little")

    def launch(config, function, table, extra):
        seen.append([ctypes.c_int64.from_address(place).value for place in (ctypes.c_void_p * 2).from_address(table)])
        return (0,)

    monkeypatch.setattr(device, "_encode", encode)
    monkeypatch.setattr(device, "context", lambda ordinal: contextlib.nullcontext())
    monkeypatch.setattr(device.CudaDevice, "load", lambda self, kernel: 0)
    monkeypatch.setattr(device.driver, "cuLaunchKernelEx", launch)
    arguments = Buffer(0x10, range(8), base=0), TensorMap(0x20, 1, (128, 8), (128,), (128, 8), base=0)
    run = device.CudaDevice(Gpu(0, "stand-in", "sm_90", 1, 0)).prepare([Launch(Kernel("k", "", b"", 32), 1, arguments)])

    run([0x1000], 0)
    run([0x2000], 0)
    with pytest.raises(KeyboardInterrupt):
        run([INTERRUPTED], 0)
    run([0x2000], 0)
    assert seen == [[0x1010, 0x1020], [0x2010, 0x2020], [0x2010, 0x2020]]
