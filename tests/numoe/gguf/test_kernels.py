"""The GGUF kernels against the emulator, bit for bit."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import numoe
from emulate.architectures import ARCHITECTURES
from emulate.formats.ggml import TYPE_NAMES
from numoe.selftest.inputs import random_weights
from numoe.selftest.plan import MIXES, fma_experts_trial, fma_layer_trial, fma_trials
from numoe.selftest.trials import EXPERT_BIASES, FEATURES, SHARED_EXPERT, FusedExperts, Layer
from numoe.tactics.table import FMA_TACTICS, PER_TOKEN, REQUEST_LISTS
from numoe.testing import assert_same_bits
from numoe.testing.synthetic import synthetic_layer, synthetic_tokens

pytest.importorskip("numba_cuda", reason="needs the extra cu12 or cu13")

from ptx.runtime.assembler import assemble_with_log
from tests.numoe.kernels.test_compiled import complaints, kernels_of, violations

ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)
in_ci = pytest.mark.parametrize("where", ["interpret", ON_GPU])
outside_ci = pytest.mark.parametrize("where", [pytest.param("interpret", marks=pytest.mark.slow), ON_GPU])
each_tactic = pytest.mark.parametrize("tactic", FMA_TACTICS)
SMALL_TRIALS = fma_trials(large=False)
MIXED = {"format": MIXES[0][0], "mixed_with": MIXES[0][1:]}


def check(trial, where, arch="sm_90"):
    y = trial.check(where, arch).popitem()[1].astype(np.float32)
    assert not y.size or (np.isfinite(y) & (y != 0)).any()


@in_ci
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.thorough] * (index > 2)) for index, name in enumerate(SMALL_TRIALS)]
)
def test_the_fixed_trials(name, where):
    check(fma_trials(large=where == "cuda")[name], where)


@outside_ci
@each_tactic
@pytest.mark.parametrize("name", TYPE_NAMES)
def test_each_type_on_each_path(name, tactic, where):
    check(fma_experts_trial((name,) * 3, tactic, large=where == "cuda"), where)


@in_ci
@each_tactic
def test_more_segments_than_warps_and_more_requests_than_a_list(tactic, where):
    sizes = (
        {"tokens": 1, "top_k": 1, "hidden": 2336} if tactic == PER_TOKEN else {"tokens": 5, "top_k": 4, "hidden": 32}
    )
    check(FusedExperts(**MIXED, tactic=tactic, experts=2, width=32, spread="one", wild=False, **sizes), where)
    sizes = {"tokens": 1, "top_k": 32, "hidden": 32, "ids_dtype": "int64", "dtype": "float16"}
    check(FusedExperts(**MIXED, tactic=tactic, experts=2, width=32, wild=False, **sizes), where)


@outside_ci
@each_tactic
def test_random_layers(tactic, where):
    most = 4 if where == "cuda" else 1
    sizes = st.integers(1, 10 * most).map(lambda strips: 32 * strips)
    layers = st.builds(
        Layer,
        **{name: st.just(value) for name, value in MIXED.items()},
        tactic=st.just(tactic),
        seed=st.integers(0, 99),
        tokens=st.integers(0, 5 * most**2),
        routing=st.builds(numoe.Routing, top_k=st.integers(1, 3 * most)),
        experts=st.integers(3 * most, 9 * most),
        hidden=sizes,
        width=sizes,
        dtype=st.sampled_from(["bfloat16", "float16", "float32"]),
        biased=st.booleans(),
        features=st.lists(st.sampled_from(FEATURES), unique=True).map(tuple),
    )

    @seed(0)
    @settings(max_examples=6 * most)
    @given(layers)
    def agree(trial):
        trial.check(where, "sm_90")

    agree()


@outside_ci
def test_a_token_has_the_same_bits_alone_and_in_any_batch(where):
    layer = replace(fma_layer_trial(None, large=False), features=(SHARED_EXPERT,)).layer()
    x = synthetic_tokens(700 if where == "cuda" else 6, 256)
    together = layer(x, backend=where, tactic=None if where == "cuda" else REQUEST_LISTS)
    assert_same_bits(np.concatenate([layer(x[i : i + 1], backend=where) for i in range(3)]), together[:3])


@outside_ci
def test_sums_too_many_for_shared_memory_go_by_lists(where):
    check(FusedExperts(**MIXED, tokens=1, top_k=32, experts=1, hidden=32, width=8192, wild=False), where)


@in_ci
def test_a_lone_product_with_a_bias_and_rows_outside_the_groups(where):
    x, weights, bias = synthetic_tokens(6, 256), random_weights(0, "q6_k", (2, 96, 256)), synthetic_tokens(2, 96)
    seen, expected = (
        numoe.grouped_gemm(x, weights, np.int32([1, 1, 4]), bias=bias, backend=name) for name in (where, "emulate")
    )
    assert_same_bits(seen, expected)
    assert expected.any(axis=1).tolist() == [False, True, True, True, False, False]


@in_ci
def test_no_tokens(where):
    layer = synthetic_layer(MIXES[0], experts=4, hidden=32, width=32)
    assert layer(synthetic_tokens(0, 32), backend=where).shape == (0, 32)


@pytest.mark.gpu
def test_weights_past_two_gibibytes():
    one = random_weights(0, "gguf_f32", (1, 1024, 1024))
    data = np.zeros((520, 1024, 1024), np.float32)
    data[-1] = one.data[0]
    many = numoe.Experts(*[numoe.Quantized(data, None, "gguf_f32")] * 3)
    x, weights = synthetic_tokens(2, 1024), np.ones((2, 1), np.float32)
    expected = numoe.fused_experts(x, numoe.Experts(one, one, one), np.int32([[0], [0]]), weights, backend="emulate")
    for tactic in FMA_TACTICS:
        y = numoe.fused_experts(x, many, np.int32([[519], [519]]), weights, backend="cuda", tactic=tactic)
        assert_same_bits(y, expected)


@pytest.mark.gpu
@each_tactic
def test_a_graph_replays_with_new_routing_on_weights_from_the_gpu(tactic):
    torch = pytest.importorskip("torch")
    from numoe.bench.graphs import capture

    layer = synthetic_layer(MIXES[2], experts=8, hidden=256, width=256)
    matrices = layer.experts.gate, layer.experts.up, layer.experts.down
    experts = numoe.Experts(*(numoe.Quantized(torch.tensor(m.data).cuda(), None, m.format) for m in matrices))
    on_gpu = numoe.MoELayer(layer.router_weight, layer.routing, experts)
    first, second = (synthetic_tokens(9, 256, seed=seed, dtype=np.float32) for seed in (1, 2))
    x = torch.tensor(first).cuda()
    captured = capture(lambda: on_gpu(x, backend="cuda", tactic=tactic))
    x.copy_(torch.tensor(second))
    captured.graph.replay()
    assert_same_bits(captured.result, layer(second, backend="emulate"))


def test_decoding_takes_two_launches_and_warmup_loads_all_that_calls_need():
    def call(tokens):
        experts, ids = synthetic_layer(MIXES[2], experts=4).experts, np.zeros((tokens, 2), np.int32)
        numoe.fused_experts(synthetic_tokens(tokens, 512), experts, ids, np.float32(ids), backend="interpret")

    lone, batch = kernels_of(lambda: call(1)), kernels_of(lambda: call(2048))
    assert sorted(kernel.name for kernel in lone) == ["gguf_down_sum", "gguf_gate_up"]
    assert "gguf_lists" in {kernel.name for kernel in batch}
    warm = kernels_of(lambda: synthetic_layer(MIXES[2], experts=4).experts.warmup(2048, backend="interpret"))
    assert lone | batch | kernels_of(lambda: call(16)) <= warm


def assert_sound(trials, arch):
    kernels = kernels_of(lambda: [trial.run("interpret", arch) for trial in trials])
    found = [(k.name, violations(k.ptx) + complaints(assemble_with_log(k.ptx, arch)[1])) for k in kernels]
    assert found and [(name, faults) for name, faults in found if faults] == []


@pytest.mark.thorough
def test_the_kernels_are_exact_and_do_not_spill():
    # A trace reads its stages' results, and here no kernel runs.
    forward = [trial for trial in SMALL_TRIALS.values() if not (trial.backward or getattr(trial, "traced", False))]
    assert_sound(forward, "sm_90")


def test_ampere_assembles_a_kernel_that_prefetches_and_starts_early_on_hopper():
    assert_sound([fma_experts_trial(("q4_0",) * 3, PER_TOKEN, large=False)], "sm_80")


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", TYPE_NAMES)
def test_no_type_spills(name, arch):
    assert_sound([fma_experts_trial((name,) * 3, tactic, large=False) for tactic in FMA_TACTICS], arch)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_architecture_assembles_and_has_the_same_bits(arch):
    trials = [replace(fma_layer_trial(tactic, large=False), features=(EXPERT_BIASES,)) for tactic in FMA_TACTICS]
    assert_sound(trials, arch)
    for trial in trials:
        assert_same_bits(trial.run("interpret", arch)["y"], trial.run("emulate", "sm_90")["y"])


def test_what_no_kernel_takes_is_refused_by_name():
    x, plain = synthetic_tokens(1, 32), synthetic_layer("q8_0", experts=4, hidden=32, width=32)
    with pytest.raises(ValueError, match="GGUF types and other formats in one layer"):
        synthetic_layer(("q8_0", "q8_0", "bf16"), experts=4, hidden=32, width=32)(x, backend="interpret")
    with pytest.raises(ValueError, match="no kernel has the recipe"):
        plain(x, backend="interpret", recipe=numoe.Recipe(promote_every=32))
    with pytest.raises(ValueError, match="tactic, for GGUF types, is 'wide'"):
        numoe.fused_experts(x, plain.experts, np.int32([[0]]), np.float32([[1]]), backend="interpret", tactic="wide")
    damaged = synthetic_layer("q8_0", experts=4, hidden=32, width=32)
    damaged.experts.up.data[1, 2, :2] = np.float16([np.inf]).view(np.uint8)
    with pytest.raises(ValueError, match="q8_0 weights has an infinite scale"):
        damaged(x, backend="interpret")
