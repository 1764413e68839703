"""What all tests share: a repeatable Hypothesis profile, the `gpu` mark and the backend fixtures."""

import os
from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, settings

from ptx.runtime.cuda import gpus, why_no_gpu
from tests.passed_tests import PassedTests

# A first example may compile kernels, so time says nothing. The fixtures that these tests use hold no state.
settings.register_profile(
    "numoe",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("numoe")


def pytest_configure(config):
    os.environ.setdefault("NUMOE_COMPILE_PROCESSES", "0")  # The tests' own processes keep the cores busy.
    if path := os.environ.get("NUMOE_PASSED_TESTS"):
        config.pluginmanager.register(PassedTests(path))


def pytest_runtest_setup(item):
    """`gpu` alone asks for an H100, and `gpu(arch=...)` for another architecture."""
    if mark := item.get_closest_marker("gpu"):
        arch = mark.kwargs.get("arch", "sm_90")
        if not gpus() or gpus()[0].arch != arch:
            pytest.skip(f"needs a GPU of {arch}: {why_no_gpu() or f'this one is {gpus()[0].name}'}")


@pytest.fixture(scope="session", autouse=True)
def own_compile_caches(tmp_path_factory):
    """What Triton and Inductor keep from earlier runs holds the paths, and the op definitions, of other checkouts."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp(name.lower())))
        yield


_BACKENDS = ["emulate", pytest.param("cuda", marks=pytest.mark.gpu)]
NEEDS_CUDA_EXTRA = pytest.mark.skipif(not find_spec("numba_cuda"), reason="needs the extra cu12 or cu13")


@pytest.fixture(scope="session", params=_BACKENDS)
def backend(request):
    """The name of each backend that is fast."""
    return request.param


@pytest.fixture(
    scope="session", params=[*_BACKENDS, pytest.param("interpret", marks=[pytest.mark.slow, NEEDS_CUDA_EXTRA])]
)
def any_backend(request):
    """The name of each backend, the interpreter included."""
    return request.param
