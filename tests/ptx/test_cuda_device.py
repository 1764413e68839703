"""What reaches the driver, with a stand-in for it."""

import contextlib
import ctypes
from types import SimpleNamespace

import pytest

pytest.importorskip("numba_cuda", reason="needs the extra cu12 or cu13")

from ptx.device import Buffer, Kernel, Launch
from ptx.runtime.assembler import assembler_version
from ptx.runtime.cuda import Gpu, device
from ptx.tensor_map import TENSOR_MAP_BYTES, TensorMap

INTERRUPTED = 0x9000
KERNEL = Kernel("k", "", b"", 32)


@pytest.fixture
def device_of(monkeypatch):
    """Makes a device for an architecture, under a driver of some version."""
    monkeypatch.setattr(device, "context", lambda ordinal: contextlib.nullcontext())
    monkeypatch.setattr(device.CudaDevice, "load", lambda self, kernel: 0)

    def make(arch="sm_90", driver_version=99_000):
        monkeypatch.setattr(device.driver, "cuDriverGetVersion", lambda: (0, driver_version))
        return device.CudaDevice(Gpu(0, "stand-in", arch, 1, 0))

    return make


def test_pointers_and_tensor_maps_follow_each_runs_addresses(monkeypatch, device_of):
    seen = []

    def encode(tensor_map, target):
        if tensor_map.address > INTERRUPTED:
            raise KeyboardInterrupt
        return tensor_map.address.to_bytes(TENSOR_MAP_BYTES, "little")

    def launch(config, function, table, extra):
        places = (ctypes.c_void_p * 2).from_address(table.value)
        seen.append([ctypes.c_int64.from_address(place).value for place in places])
        return 0

    monkeypatch.setattr(device, "encode_tensor_map", encode)
    monkeypatch.setattr(device, "direct", lambda name, pointers: launch)
    arguments = Buffer(0x10, range(8), base=0), TensorMap(0x20, 1, (128, 8), (128,), (128, 8), base=0)
    run = device_of().prepare([Launch(KERNEL, 1, arguments)])

    run([0x1000], 0)
    run([0x2000], 0)
    with pytest.raises(KeyboardInterrupt):
        run([INTERRUPTED], 0)
    run([0x2000], 0)
    assert seen == [[0x1010, 0x1020], [0x2010, 0x2020], [0x2010, 0x2020]]


@pytest.mark.parametrize(
    ("arch", "rows", "cleared"),
    [("sm_100", 512, True), ("sm_120", 512, True), ("sm_121", 8, True), ("sm_100", 513, False), ("sm_90", 8, False)],
)
def test_blackwells_tensor_maps_under_128_kib_lose_one_bit(monkeypatch, device_of, arch, rows, cleared):
    ones, seen = ctypes.create_string_buffer(b"\xff" * TENSOR_MAP_BYTES), []
    encoded = SimpleNamespace(getPtr=lambda: ctypes.addressof(ones))

    def launch(config, function, table, extra):
        places = (ctypes.c_void_p * 2).from_address(table.value)
        seen.extend(list((ctypes.c_uint64 * 16).from_address(at)) for at in places)
        return 0

    monkeypatch.setattr(device.driver, "cuTensorMapEncodeTiled", lambda *_: (0, encoded))
    monkeypatch.setattr(device, "direct", lambda name, pointers: launch)
    maps = tuple(TensorMap(0, 1, (128, rows), (256,), (128, 8), base=base) for base in (None, 0))
    device_of(arch).prepare([Launch(KERNEL, 1, maps)])([0x1000], 0)
    words = [2**64 - 1] * 16
    words[1] -= cleared << 21
    assert seen == [words, words]


def test_a_driver_older_than_the_compilers_is_named(device_of):
    major = assembler_version()[0]
    assert device_of(driver_version=1000 * major).arch == "sm_90"
    with pytest.raises(RuntimeError, match=rf"driver is too old: it supports CUDA {major - 1}\.8.*update the driver"):
        device_of(driver_version=1000 * (major - 1) + 80)


def test_an_architecture_without_a_record_is_refused(device_of):
    with pytest.raises(ValueError, match="arch is 'sm_75'"):
        device_of("sm_75")
