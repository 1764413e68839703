"""A GPU's context is made in a thread while the compiler is imported. The driver here is a stand-in."""

import threading
from contextlib import suppress

import pytest

pytest.importorskip("numba_cuda", reason="needs the extra cu12 or cu13")

from numoe.engine import devices
from ptx.runtime.cuda import driver


@pytest.mark.parametrize(
    ("arch", "driver_version", "has_compiler", "contexts"),
    [("sm_90", 99_000, True, 1), ("sm_75", 99_000, True, 0), ("sm_90", 11_080, True, 0), ("sm_90", 99_000, False, 0)],
)
def test_only_a_gpu_that_can_be_used_gets_a_context(monkeypatch, arch, driver_version, has_compiler, contexts):
    def refuse(arch):
        raise RuntimeError("no backend is made")

    retained = []
    monkeypatch.setattr(driver.driver, "cuDeviceGet", lambda ordinal: (0, ordinal))
    monkeypatch.setattr(driver.driver, "cuDriverGetVersion", lambda: (0, driver_version))
    monkeypatch.setattr(driver.driver, "cuDevicePrimaryCtxRetain", retained.append)
    monkeypatch.setattr(devices, "find_spec", lambda name: has_compiler)
    monkeypatch.setattr(devices, "_kernel_backend", refuse)
    driver.begin_context.cache_clear()
    for _ in range(3):  # As under backend="auto", which asks again at every call.
        with suppress(RuntimeError):
            devices.cuda_backend.__wrapped__(0, arch)
    for thread in threading.enumerate():
        if thread.name == "numoe context":
            thread.join()
    assert len(retained) == contexts
