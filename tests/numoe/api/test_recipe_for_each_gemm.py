"""Another format for GEMM 2's input, and rows of `compare` with their own codes or recipe."""

import numpy as np
import pytest

import numoe
from numoe.testing import assert_same_bits
from tests.numoe.api.support import E, small_layer, tokens

MIXED = numoe.Recipe(hidden_activations="bf16")


def with_recipe(layer, recipe):
    return numoe.MoELayer(layer.router_weight, layer.routing, numoe.Experts(*layer.experts.matrices, recipe=recipe))


def test_each_gemm_takes_its_own_format(any_backend):
    layer, x, where = small_layer(), tokens(5), {"backend": "emulate"}
    plain = layer.trace(x, **where)
    hidden = numoe.activate(plain["gate"], plain["up"], format="bf16", **where)
    outputs = numoe.grouped_gemm(hidden, layer.experts.down, plain["offsets"], recipe=MIXED.for_down(), **where)
    expected = numoe.scatter(outputs, plain["positions"], plain["weights"], **where)
    assert_same_bits(layer(x, recipe=MIXED, backend=any_backend), expected)
    assert (expected != plain["output"]).any()


def test_it_is_saved_and_a_calls_activations_replace_both(tmp_path):
    layer, x = with_recipe(small_layer(), MIXED), tokens(5)
    numoe.save(layer, tmp_path / "layer.safetensors")
    assert numoe.load(tmp_path / "layer.safetensors").experts.recipe == MIXED
    assert_same_bits(layer(x, recipe=numoe.Recipe(activations="fp8_block")), small_layer()(x))


def test_a_lone_gemm_refuses_it():
    with pytest.raises(ValueError, match="recipe has hidden_activations"):
        numoe.grouped_gemm(tokens(1), small_layer().experts.up, np.zeros(E + 1, np.int32), recipe=MIXED)


def test_a_row_of_compare_may_have_its_own_codes_and_its_own_recipe():
    layer, x, fp8 = small_layer("bf16"), tokens(8), numoe.Recipe(activations="fp8_block")
    own = layer.experts.in_format("mxfp4")
    by_name, by_codes, with_fp8, codes_with_fp8 = numoe.compare(layer, x, ["mxfp4", own, ("mxfp4", fp8), (own, fp8)])
    assert by_codes == by_name and codes_with_fp8 == with_fp8 == numoe.compare(layer, x, "mxfp4", recipe=fp8)[0]
    assert with_fp8["activations_only"] > 5 * by_name["activations_only"]
    with pytest.raises(ValueError, match="up of the experts in formats has shape"):
        numoe.compare(layer, x, [small_layer(width=64).experts])
