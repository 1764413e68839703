"""A stage writes its launches once for each kind of call, and then runs them on any arrays of that kind."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import numoe
from numoe.arrays.host import HOST, host_tensor
from numoe.engine.backends import choose_backend
from numoe.testing import assert_same_bits

pytest.importorskip("numba_cuda", reason="needs the extra cu12 or cu13")

from numoe.ops.program import Program

TOKENS, EXPERTS, HIDDEN = 3, 4, 128
BACKENDS = ["interpret", pytest.param("cuda", marks=pytest.mark.gpu)]


def through_the_stages(seed, backend, activation="silu"):
    rng, on = np.random.default_rng(seed), {"backend": backend, "arch": "sm_90"}
    x = rng.normal(size=(TOKENS, HIDDEN)).astype(ml_dtypes.bfloat16)
    matrices = numoe.quantize(rng.normal(size=(EXPERTS, HIDDEN, HIDDEN)).astype(np.float32), "fp8_block", **on)
    ids, weights = numoe.route(rng.normal(size=(TOKENS, EXPERTS)).astype(np.float32), numoe.Routing(top_k=2), **on)
    rows, offsets, positions = numoe.gather(x, ids, EXPERTS, format="fp8_block", **on)
    products = numoe.grouped_gemm(rows, matrices, offsets, tactic="wide", **on)
    hidden = numoe.activate(products, products, format="bf16", activation=activation, **on)
    return numoe.scatter(hidden.data, positions, weights, **on)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_repeat_writes_no_launch_and_follows_its_arrays(backend, monkeypatch):
    monkeypatch.setattr(choose_backend(backend, "sm_90", None), "_planless", {})  # A full one would start again.
    assert_same_bits(through_the_stages(0, backend), through_the_stages(0, "emulate"))
    with mock.patch.object(Program, "launch", side_effect=AssertionError("a launch was written again")):
        assert_same_bits(through_the_stages(1, backend), through_the_stages(1, "emulate"))
    assert_same_bits(through_the_stages(1, backend, "relu"), through_the_stages(1, "emulate", "relu"))


def test_routings_that_are_equal_give_equal_bits():
    logits = np.arange(EXPERTS, dtype=np.float32)[None]
    for scale in 0.0, -0.0:
        routing = numoe.Routing(top_k=2, scale=scale)
        for backend in "interpret", "emulate":
            assert_same_bits(numoe.route(logits, routing, backend=backend)[1], np.zeros((1, 2), np.float32))


def test_a_misaligned_array_is_refused_after_an_aligned_one_of_its_kind():
    backend = choose_backend("interpret", "sm_90", None)
    x, weight = HOST.empty((2, HIDDEN), np.dtype(np.float32)), host_tensor(np.ones((EXPERTS, HIDDEN), np.float32))
    HOST.read(x)[:] = 1
    row = x._replace(shape=(1, HIDDEN))
    assert (HOST.read(backend.router_logits(HOST, row, weight)) == HIDDEN).all()
    for _ in range(2):
        with pytest.raises(ValueError, match="x starts at an address that is no multiple of 16"):
            backend.router_logits(HOST, row._replace(address=x.address + 4), weight)
