import numpy as np
import pytest

import emulate
from emulate.activations import elementary
from emulate.reference import oracle
from emulate.routing import Routing, route, router_logits
from tests.emulate.support import BF16, F32, FP16, assert_bits, exact_fma, normal

both = pytest.mark.parametrize("choose", [route, oracle.route], ids=["emulator", "oracle"])
GROUPED = Routing(top_k=2, groups=2, top_groups=1, scoring="sigmoid")


def butterfly(lanes):
    for distance in (16, 8, 4, 2, 1):
        lanes = [lanes[lane] + lanes[lane ^ distance] for lane in range(32)]
    return lanes[0]


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_16_bit_logits_add_segments_of_1024(dtype):
    x, weight = normal(0, 3, 2880, dtype=dtype), normal(1, 5, 2880, dtype=dtype)
    first, second, third = (emulate.mma(x[:, k : k + 1024], weight[:, k : k + 1024]) for k in (0, 1024, 2048))
    assert_bits(router_logits(x, weight, "sm_90"), first + second + third)


@pytest.mark.parametrize(("x_dtype", "dtype", "hidden"), [(F32, F32, 416), (BF16, FP16, 160), (BF16, F32, 32)])
def test_other_logits_are_fmas_in_32_lanes(x_dtype, dtype, hidden):
    x, weight = normal(0, 514, hidden, dtype=x_dtype), normal(1, 3, hidden, dtype=dtype)
    logits = router_logits(x, weight, "sm_90")
    for token, expert in [(0, 0), (1, 2), (511, 1), (513, 2)]:
        lanes = [F32(0)] * 32
        for column in range(hidden):
            lanes[column // 4 % 32] = exact_fma(x[token, column], weight[expert, column], lanes[column // 4 % 32])
        assert logits[token, expert] == butterfly(lanes)


def test_softmax_weights_are_summed_in_the_documented_order():
    logits = normal(0, 20, 100)
    ids, weights = route(logits, Routing(top_k=12, scale=2.3))
    for token, row in enumerate(logits):
        powers = elementary.exp(row - row.max())
        scores = (powers / butterfly([sum(powers[lane::32], F32(0)) for lane in range(32)]))[ids[token]]
        assert_bits(weights[token], scores / (sum(scores, F32(0)) + F32(1e-20)) * F32(2.3))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("groups", "top_groups", "renormalize"), [(1, 1, True), (8, 3, False), (32, 6, True)])
def test_routing_agrees_with_the_oracle(scoring, biased, groups, top_groups, renormalize):
    routing = Routing(4, scoring=scoring, groups=groups, top_groups=top_groups, renormalize=renormalize, scale=2.5)
    logits, bias = normal(0, 200, 32), normal(1, 32) / 10 if biased else None
    (ids, weights), (true_ids, true_weights) = route(logits, routing, bias), oracle.route(logits, routing, bias)
    assert_bits(ids, true_ids)
    assert weights.dtype == F32
    np.testing.assert_allclose(weights, true_weights, rtol=1e-6)


@both
@pytest.mark.parametrize(
    ("logits", "routing", "bias", "expected"),
    [
        pytest.param([0, 0, 0, 0], Routing(2), None, [0, 1], id="ties"),
        pytest.param([-1, -0.0, 0, -1], Routing(2), None, [1, 2], id="zeros are equal"),
        pytest.param([1, 3, 2, 0], Routing(3), None, [1, 2, 0], id="falling order"),
        pytest.param([np.nan, -np.inf, np.nan, -5], Routing(3), None, [3, 0, 1], id="NaN is last"),
        pytest.param([0, 0, 0, 0], GROUPED, [-1, -1, -2, -2], [0, 1], id="dropped groups are not masked with zero"),
        pytest.param([0, 0, -np.inf, 1], GROUPED, None, [3, 2], id="nor with minus infinity"),
        pytest.param([0, 0, 0, 0], GROUPED, [3, 0, 2, 2], [2, 3], id="a biased group counts its two best"),
        pytest.param([3, 0, 2, 2], GROUPED, None, [0, 1], id="an unbiased group counts its best"),
        pytest.param([0, 0, 0, 0], GROUPED, [np.inf, np.nan, 0, 0], [2, 3], id="a NaN group is last"),
        pytest.param([0, 1, 0, 2, 1, 0], Routing(2, groups=3, top_groups=2), None, [3, 1], id="tied groups"),
        pytest.param([1, 0, 2, 1], Routing(2, groups=2, top_groups=2), None, [2, 0], id="ties across groups"),
    ],
)
def test_selection(choose, logits, routing, bias, expected):
    assert choose(F32([logits]), routing, None if bias is None else F32(bias))[0].tolist() == [expected]


@both
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("routing", [Routing(2), GROUPED])
def test_a_special_row_keeps_distinct_ids_and_spares_the_others(choose, special, routing):
    logits, bias = F32([[1, 2, 3, 0], [special] * 4]), np.zeros(4, F32)
    ids, weights = choose(logits, routing, bias)
    assert ids[1].tolist() == [0, 1]
    assert_bits(weights[:1], choose(logits[:1], routing, bias)[1])


@both
def test_negative_logits_and_underflowing_sigmoids(choose):
    logits = F32([[1, 2, 3, 0]])
    assert_bits(choose(logits - 300, Routing(2))[1], choose(logits, Routing(2))[1])
    assert np.isfinite(choose(logits - 200, Routing(2, scoring="sigmoid"))[1]).all()


@both
@pytest.mark.parametrize("routing", [Routing(2), GROUPED])
def test_no_tokens(choose, routing):
    logits = router_logits(np.zeros((0, 32), F32), normal(0, 4, 32))
    assert [part.shape for part in choose(logits, routing)] == [(0, 2), (0, 2)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"top_k": 0}, "top_k is 0"),
        ({"top_k": 33}, "top_k is 33"),
        ({"top_k": 2.0}, "integer"),
        ({"scoring": "tanh"}, "scoring is 'tanh'"),
        ({"renormalize": "no"}, "True or False"),
        ({"groups": 2, "top_groups": 3}, "top_groups is 3"),
        ({"scale": np.nan}, "finite"),
        ({"groups": 3}, "divide the 8 experts"),
        ({"top_k": 5, "groups": 2}, "the 4 experts that can be chosen"),
    ],
)
def test_impossible_routing_is_named(fields, message):
    with pytest.raises((ValueError, TypeError), match=message):
        route(np.zeros((1, 8), F32), Routing(**fields))
