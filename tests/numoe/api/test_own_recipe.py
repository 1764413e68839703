"""Experts carry a recipe of their own, which calls start from."""

import pickle

import numpy as np
import pytest

import numoe
from numoe.testing import assert_same_bits

WEIGHT_ONLY = numoe.Recipe(activations="bf16")
ON_BLACKWELL = {"backend": "emulate", "arch": "sm_100"}
rng = np.random.default_rng(0)
DENSE = [rng.normal(0, 0.1, (2, 64, 64)).astype(np.float32) for _ in range(3)]
X, ROUTER = rng.normal(size=(3, 64)).astype(np.float32), rng.normal(size=(2, 64)).astype(np.float32)


def experts(recipe=None, count=2, format="nvfp4"):
    return numoe.Experts.from_dense(*(w[:count] for w in DENSE), format=format, recipe=recipe, backend="emulate")


def layer(routed, **options):
    return numoe.MoELayer(ROUTER, numoe.Routing(top_k=1), routed, **options)


def test_it_is_the_default_and_survives_pickling():
    expected = layer(experts())(X, recipe=WEIGHT_ONLY, **ON_BLACKWELL)
    assert not np.array_equal(expected, layer(experts())(X, **ON_BLACKWELL))
    fused = np.concatenate(DENSE[:2], axis=1)
    halves = numoe.Experts.from_fused(fused, DENSE[2], format="nvfp4", recipe=WEIGHT_ONLY, backend="emulate")
    for own in (experts(WEIGHT_ONLY), halves, pickle.loads(pickle.dumps(halves))):
        assert own.recipe == WEIGHT_ONLY
        assert_same_bits(layer(own)(X, **ON_BLACKWELL), expected)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (numoe.Recipe(promote_every=32), numoe.Recipe(activations="bf16", promote_every=32)),
        (numoe.Recipe(activations="nvfp4"), None),
    ],
)
def test_the_fields_that_a_call_gives_win(given, meant):
    actual = layer(experts(WEIGHT_ONLY))(X, recipe=given, **ON_BLACKWELL)
    assert_same_bits(actual, layer(experts())(X, recipe=meant, **ON_BLACKWELL))


def test_a_shared_expert_has_its_own():
    trace = layer(experts(), shared=experts(WEIGHT_ONLY, 1)).trace(X, **ON_BLACKWELL)
    plain = layer(experts(), shared=experts(None, 1))
    assert_same_bits(trace["down"], plain.trace(X, **ON_BLACKWELL)["down"])
    assert_same_bits(trace["shared"], plain.trace(X, recipe=WEIGHT_ONLY, **ON_BLACKWELL)["shared"])


def test_weight_only_carries_over_to_formats_that_are_decoded():
    rows = numoe.compare(layer(experts(WEIGHT_ONLY)), X, ["nvfp4", "mxfp4", "fp8_block"], **ON_BLACKWELL)
    assert [row["recipe"].startswith("activations bf16") for row in rows] == [True, True, False]


def test_anything_else_is_refused():
    with pytest.raises(TypeError, match="recipe is 'bf16'"):
        experts("bf16")
