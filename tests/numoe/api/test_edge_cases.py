"""The inputs at the edges of what the API takes. Wrong ones are in test_refusals.py, strided ones in test_arrays.py."""

import numpy as np
import pytest

import numoe
from numoe.testing import assert_same_bits
from numoe.testing.synthetic import normal
from tests.numoe.api.support import (
    BF16,
    ERROR_BOUNDS,
    E,
    H,
    I,
    K,
    by_stages,
    checked_experts,
    every_format,
    fused,
    relative_error,
    slots,
    small_layer,
    tokens,
)

NOT_FINITE = [np.nan, np.inf, -np.inf]


@every_format
def test_no_tokens(any_backend, format):
    layer, x, empty = small_layer(format), tokens(0), np.empty((0, H), BF16)
    assert_same_bits(layer(x, backend=any_backend), empty)
    assert_same_bits(numoe.fused_experts(x, layer.experts, *slots(0), backend=any_backend), empty)
    assert_same_bits(by_stages(layer, x, np.empty((0, E), np.float32), backend=any_backend), empty)
    assert numoe.quantize(x, format, role="activation", backend=any_backend).shape == (0, H)


@every_format
@pytest.mark.parametrize("expert", [0, E - 1])
def test_all_tokens_on_one_expert_and_none_on_the_others(any_backend, format, expert):
    ids, weights = np.full((131, 1), expert, np.int32), slots(131)[1][:, :1]  # One more tile than 128 rows need.
    checked_experts(tokens(131), small_layer(format).experts, ids, weights, any_backend)


@pytest.mark.parametrize("stranger", [-1, E, -(2**31), 2**31 - 1, 2**32, 2**32 + 1, -(2**63)])
def test_an_id_outside_the_experts_adds_nothing_whatever_its_weight(any_backend, stranger):
    experts, x, (ids, weights) = small_layer().experts, tokens(3), slots(3)
    expected = checked_experts(x, experts, ids[:, :1], weights[:, :1], any_backend)
    ids = ids.astype(np.int32 if -(2**31) <= stranger < 2**31 else np.int64)
    ids[:, 1], weights[:, 1] = stranger, NOT_FINITE
    assert_same_bits(numoe.fused_experts(x, experts, ids, weights, backend=any_backend), expected)


def test_a_token_with_no_expert_is_zero(any_backend):
    ids, weights = np.full((3, K), -1), slots(3)[1]
    y = numoe.fused_experts(tokens(3), small_layer().experts, ids, weights, backend=any_backend)
    assert_same_bits(y, np.zeros((3, H), BF16))


@every_format
def test_one_expert_twice_counts_twice(any_backend, format):
    experts, x = small_layer(format).experts, tokens(2, dtype=np.float32)
    twice = checked_experts(x, experts, np.full((2, 2), 3), np.float32([[1, 2], [0.5, 0.25]]), any_backend)
    assert_same_bits(twice, checked_experts(x, experts, np.full((2, 1), 3), np.float32([[3], [0.75]]), any_backend))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_the_lowest_id_wins_a_tie(any_backend, scoring):
    logits = np.float32([[1, 2, 1, 2, 1, 0], [-0.0, 0, -0.0, 0, -1, -1]])
    ids, _ = numoe.route(logits, numoe.Routing(top_k=3, scoring=scoring), backend=any_backend)
    assert_same_bits(ids, np.int32([[1, 3, 0], [0, 1, 2]]))


@pytest.mark.parametrize("poison", NOT_FINITE)
@pytest.mark.parametrize("routing", [numoe.Routing(3), numoe.Routing(3, scoring="sigmoid", groups=4, top_groups=2)])
def test_ids_stay_distinct_among_logits_and_biases_that_are_not_finite(any_backend, routing, poison):
    logits = normal((4, E), 0, "logits", dtype=np.float32)
    clean = numoe.route(logits, routing, backend=any_backend)
    logits[1, ::2] = logits[2] = poison
    for bias in (np.full(E, poison), np.where(np.arange(E) % 3, 0, poison), None):
        ids, weights = numoe.route(logits, routing, bias, backend=any_backend)
        assert all(len(set(row) & set(range(E))) == 3 for row in ids.tolist())
    assert_same_bits(ids[[0, 3]], clean[0][[0, 3]])
    assert_same_bits(weights[[0, 3]], clean[1][[0, 3]])


@every_format
@pytest.mark.parametrize("poison", NOT_FINITE)
def test_a_token_that_is_not_finite_touches_no_other(any_backend, format, poison):
    layer, x = small_layer(format), tokens(12)
    clean = layer(x, backend=any_backend)
    x[5, 200] = poison
    y = layer(x, backend=any_backend)
    assert_same_bits(np.delete(y, 5, axis=0), np.delete(clean, 5, axis=0))
    assert np.isnan(y[5]).all()


@pytest.mark.parametrize("role", ["weight", "activation"])
def test_an_all_zero_block_has_zero_codes_and_a_finite_scale(any_backend, role):
    x = tokens(128)
    x[:, :128] = 0
    q = numoe.quantize(x, "fp8_block", role=role, backend=any_backend)
    assert not q.data[:, :128].view(np.uint8).any()
    assert np.isfinite(q.scales).all()
    assert not q.dequantize()[:, :128].any()


@every_format
@pytest.mark.parametrize("size", [np.finfo(np.float32).max, 1e5, 1e-38, 1e-45])
def test_finite_values_quantise_to_finite_codes(any_backend, format, size):
    x = np.float32(size) * np.linspace(-1, 1, H, dtype=np.float32)[None]
    q = numoe.quantize(x, format, role="activation", backend=any_backend)
    assert np.isfinite(q.data.astype(np.float32)).all()
    assert q.scales is None or np.isfinite(q.scales).all()
    assert_same_bits(q, numoe.quantize(x, format, role="activation", backend="emulate"))


@every_format
@pytest.mark.parametrize(("hidden", "width"), [(32, 32), (192, 1408), (2880, 96)])
def test_sizes_that_are_not_multiples_of_128(backend, format, hidden, width):
    layer, x = small_layer(format, hidden, width), tokens(6, hidden)
    y = layer(x, backend=backend)
    assert relative_error(y, layer.oracle(x)) < ERROR_BOUNDS[format]
    assert_same_bits(y, layer.trace(x, backend="emulate")["output"])


def test_negative_scales(any_backend):
    experts, x, (ids, weights) = small_layer().experts, tokens(5), slots(5)
    up = numoe.Quantized(experts.up.data, -experts.up.scales, "fp8_block")
    y = checked_experts(x, numoe.Experts(experts.gate, up, experts.down), ids, weights, any_backend)
    assert relative_error(y, -numoe.fused_experts(x, experts, ids, weights, backend="emulate").astype(float)) == 0


def test_tokens_more_than_2_to_the_31_bytes_apart(any_backend):
    spread = np.empty((2, 2**30 + H), BF16)[:, :H]  # Only the pages that are written take memory.
    spread[:] = tokens(2)
    assert_same_bits(small_layer()(spread, backend=any_backend), small_layer()(tokens(2), backend="emulate"))


@every_format
@pytest.mark.parametrize("gate_first", [True, False])
def test_fused_weights_are_used_as_they_are(any_backend, format, gate_first):
    experts, x, (ids, weights) = small_layer(format).experts, tokens(5), slots(5)
    data, scales = fused(experts if gate_first else numoe.Experts(experts.up, experts.gate, experts.down))
    halves = numoe.Experts.from_fused(numoe.Quantized(data, scales, format), experts.down, gate_first=gate_first)
    assert np.shares_memory(halves.gate.data, data) and np.shares_memory(halves.up.data, data)
    assert_same_bits(
        numoe.fused_experts(x, halves, ids, weights, backend=any_backend),
        numoe.fused_experts(x, experts, ids, weights, backend="emulate"),
    )


@pytest.mark.parametrize("width", [I, 192])
@pytest.mark.parametrize("gate_first", [True, False])
def test_scale_blocks_start_anew_in_each_half_of_dense_fused_weights(backend, width, gate_first):
    gate_up, down = normal((2, 2 * width, H), 0, "gate_up"), normal((2, H, width), 0, "down")
    experts = numoe.Experts.from_fused(gate_up, down, gate_first=gate_first, format="fp8_block", backend=backend)
    first, second = (experts.gate, experts.up) if gate_first else (experts.up, experts.gate)
    assert_same_bits(first, numoe.quantize(gate_up[:, :width], "fp8_block", backend="emulate"))
    assert_same_bits(second, numoe.quantize(gate_up[:, width:], "fp8_block", backend="emulate"))


def test_a_format_holds_for_down_where_gate_and_up_are_quantised_already():
    gate_up, down = numoe.Quantized(*fused(small_layer().experts), "fp8_block"), normal((E, H, I), 0, "down")
    experts = numoe.Experts.from_fused(gate_up, down, format="fp8_block", backend="emulate")
    assert_same_bits(experts.down, numoe.quantize(down, "fp8_block", backend="emulate"))
    with pytest.raises(ValueError, match="format is fp8_block, but down is bf16 already"):
        numoe.Experts.from_fused(gate_up, numoe.Quantized(down, None, "bf16"), format="fp8_block")


def test_fused_scales_may_have_a_partial_block_in_each_half():
    experts = small_layer("fp8_block", H, 192).experts
    gate_up = numoe.Quantized(*fused(experts), "fp8_block")
    assert gate_up.scales.shape == (E, 4, 2)
    assert_same_bits(gate_up.dequantize()[:, 192:], experts.up.dequantize())
    assert_same_bits(numoe.Experts.from_fused(gate_up, experts.down).up, experts.up)
    with pytest.raises(ValueError, match="b has the scales of a fused gate and up"):
        numoe.grouped_gemm(tokens(1), gate_up, np.zeros(E + 1, np.int32))


@pytest.mark.parametrize("width", [96, 192])  # At 96, the scales' shape alone cannot tell.
def test_a_scale_block_that_straddles_gate_and_up_is_refused(width):
    gate_up = numoe.quantize(normal((E, 2 * width, H), 0, "gate_up"), "fp8_block", backend="emulate")
    with pytest.raises(ValueError, match="gate_up has a scale block that straddles gate and up"):
        numoe.Experts.from_fused(gate_up, small_layer("fp8_block", H, width).experts.down)


@every_format
def test_a_grouped_gemm_leaves_rows_outside_every_group_zero(any_backend, format):
    b, a = small_layer(format).experts.gate, tokens(9)
    offsets = np.array([1, 1, 4, 4, 4, 4, 4, 4, 7])
    exact = np.zeros((9, I))
    exact[1:4], exact[4:7] = a[1:4].astype(float) @ b.dequantize()[1].T, a[4:7].astype(float) @ b.dequantize()[7].T
    c = numoe.grouped_gemm(a, b, offsets, backend=any_backend)
    assert c.dtype == (np.float16 if format == "fp16" else BF16)
    assert relative_error(c, exact) < ERROR_BOUNDS[format]
    assert not c[[0, 7, 8]].view(np.uint16).any()


def test_gather_sorts_stably_and_zeroes_the_rows_left_over(any_backend):
    x = tokens(3)
    rows, offsets, positions = numoe.gather(
        x, np.array([[2, 0], [9, 2], [0, 2]]), 3, format="bf16", backend=any_backend
    )
    assert_same_bits(offsets, np.int32([0, 2, 2, 5]))
    assert_same_bits(positions, np.int32([[2, 0], [-1, 3], [1, 4]]))
    assert_same_bits(rows.data, np.concatenate([x[[0, 2, 0, 1, 2]], np.zeros((1, H), BF16)]))
