"""`fused_experts_backward` and `layer.backward`, on NumPy arrays: what the bits depend on, and the edge cases."""

import numpy as np
import pytest

import numoe
from numoe.testing import assert_same_bits
from tests.numoe.api.support import E, H, K, every_format, exact_experts, slots, small_layer, tokens

MATRICES = ("gate", "up", "down")


def backward(backend, ids, weights, format="bf16", x=None, dy=None, **options):
    x, dy = (tokens(len(ids), seed=seed) if given is None else given for seed, given in enumerate((x, dy)))
    return numoe.fused_experts_backward(dy, x, small_layer(format).experts, ids, weights, backend=backend, **options)


def test_a_gradient_predicts_the_change_of_the_exact_loss(backend):
    (ids, weights), x, dy, experts = slots(5), tokens(5).astype(float), tokens(5, seed=1), small_layer("bf16").experts
    found = backward(backend, ids, weights)

    def loss(step_x, step_weights):
        return (exact_experts(x + step_x, experts, ids, weights + step_weights) * dy.astype(float)).sum()

    by_x, by_weights = (1e-6 * gradient.astype(float) for gradient in (found.x, found.weights))
    assert loss(by_x, 0) - loss(0, 0) == pytest.approx(1e6 * (by_x**2).sum(), rel=0.01)
    assert loss(0, by_weights) - loss(0, 0) == pytest.approx(1e6 * (by_weights**2).sum(), rel=0.01)


@every_format
def test_a_tokens_gradients_do_not_depend_on_its_batch(backend, format):
    layer, x, dy = small_layer(format), tokens(40), tokens(40, seed=1)
    whole, part = (layer.backward(dy[rows], x[rows], backend=backend) for rows in (slice(None), slice(7, 10)))
    assert_same_bits(part.x, whole.x[7:10])
    assert_same_bits(part.weights, whole.weights[7:10])


def test_skipped_slots_add_nothing_even_with_nan_and_idle_experts_get_zeros(backend):
    (ids, weights), x, dy = slots(6), tokens(6).copy(), tokens(6, seed=1).copy()
    ids %= 3
    clean = backward(backend, ids[:4], weights[:4], x=x[:4], dy=dy[:4])
    ids[4:], weights[4:], x[4:], dy[4:] = [[-1, E], [E + 5, -7]], np.nan, np.nan, np.inf
    found = backward(backend, ids, weights, x=x, dy=dy)
    for name in MATRICES:
        assert_same_bits(getattr(found, name), getattr(clean, name))
        assert getattr(found, name)[:3].any() and not getattr(found, name)[3:].view(np.int32).any()
    assert found.x[:4].any() and not found.x[4:].astype(float).any() and not found.weights[4:].any()


def test_no_tokens_give_zeros(backend):
    found = small_layer().backward(tokens(0), tokens(0), backend=backend)
    assert found.x.shape == (0, H) and found.weights.shape == (0, K)
    assert found.gate.shape == small_layer().experts.gate.shape and not found.gate.any()
    assert found.router_weight.shape == (E, H) and not found.router_weight.any()


@pytest.mark.parametrize("name", ["x", "weights", *MATRICES, "router_weight"])
def test_one_gradient_alone_has_the_same_bits(backend, name):
    layer, arrays = small_layer(), (tokens(9, seed=1), tokens(9))
    alone = layer.backward(*arrays, only=name, backend=backend)
    assert [key for key, value in vars(alone).items() if value is not None] == [name]
    assert_same_bits(getattr(alone, name), getattr(layer.backward(*arrays, backend="emulate"), name))


def test_replayed_ids_are_weighed_by_this_router(backend):
    layer, x, others = small_layer(), tokens(9), slots(9)[0]
    own = layer.trace(x, backend=backend)
    assert_same_bits(layer(x, ids=own["ids"], backend=backend), own["output"])
    replayed = layer.trace(x, ids=others, backend=backend)
    assert_same_bits(replayed["ids"], others)
    scores = np.exp(np.take_along_axis(own["logits"].astype(float), others, 1))
    np.testing.assert_allclose(replayed["weights"], scores / scores.sum(1, keepdims=True), rtol=1e-5)
    assert_same_bits(layer(x, ids=others, backend=backend), replayed["output"])
    expected = backward(backend, others, replayed["weights"], "fp8_block")
    assert_same_bits(layer.backward(tokens(9, seed=1), x, ids=others, backend=backend).down, expected.down)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dy": tokens(2)}, ValueError, r"dy has shape \[2, 256\]"),
        ({"dy": np.zeros((3, H), np.int32)}, TypeError, "dy has dtype int32"),
        ({"only": "gates"}, ValueError, "a name in only is 'gates'"),
        ({"only": 3}, TypeError, "only is 3"),
        ({"ids": np.zeros((3, K + 1), np.int32)}, ValueError, r"ids has shape \[3, 3\]"),
    ],
)
def test_wrong_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        small_layer().backward(**{"dy": tokens(3), "x": tokens(3)} | change)
