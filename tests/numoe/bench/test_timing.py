import itertools
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import numoe
from numoe.bench import timing


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(ml_dtypes.bfloat16)


@pytest.fixture(scope="module")
def layer():
    experts = numoe.Experts(normal(2, 128, 128), normal(2, 128, 128), normal(2, 128, 128))
    return numoe.MoELayer(normal(2, 128), numoe.Routing(top_k=1), experts)


def test_a_slow_backend_is_timed_for_about_a_second(layer, monkeypatch):
    clock = itertools.accumulate([0, 0.5, 0, 0.125, 0, 0.75])  # Each call's start and end.
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    result = numoe.benchmark(layer, normal(3, 128), backend="emulate")
    assert str(result) == (
        "500,000.0 us for T=3 on emulate, sm_90 (calls by the wall clock: median of 3, fastest 125,000.0 us)"
    )


def test_bad_arguments_are_named(layer):
    with pytest.raises(TypeError, match="layer"):
        numoe.benchmark(layer.experts, normal(3, 128))
    with pytest.raises(ValueError, match="no tokens"):
        numoe.benchmark(layer, normal(0, 128))


@pytest.mark.gpu
def test_host_tokens_are_timed_on_the_gpu(layer):
    pytest.importorskip("torch")
    result = numoe.benchmark(layer, normal(3, 128))
    assert (result.backend, result.runs) == ("cuda", 25)
    assert 2 < result.fastest_us <= result.median_us < 500
