import numpy as np
import pytest

from numoe.bench.cases import SHAPES, BenchCase, draw_ids, floor_us, make_cases, rows_per_expert


def test_the_standard_cases_keep_their_floors():
    # The floors depend on the routing drawn, so this pins the draw too: old results stay comparable.
    floors = [floor_us(case, draw_ids(case)) for case in make_cases()]
    assert floors == pytest.approx([14, 142, 455, 461, 480, 1105, 12, 119, 195, 197, 236, 942], abs=0.51)


@pytest.mark.parametrize("routing", ["uniform", "skewed"])
def test_ids_are_distinct_and_one_is_local(routing):
    for case in make_cases(SHAPES, [1, 2, 3, 50], routing=routing):
        ids = draw_ids(case)
        assert ids.shape == (case.tokens, case.shape.top_k) and ids.dtype == np.int32
        assert all(len(set(row)) == case.shape.top_k for row in ids)
        assert 0 <= ids.min() < case.shape.experts and ids.max() < case.shape.global_experts


def test_skewed_routing_crowds_a_few_experts():
    uniform, skewed = (
        rows_per_expert(draw_ids(BenchCase(SHAPES["qwen3"], 1024, routing=routing)), 128)
        for routing in ("uniform", "skewed")
    )
    assert uniform.max() < 2 * uniform.mean() and skewed.max() > 10 * skewed.mean()


@pytest.mark.parametrize(
    ("format", "bits", "rate"),
    [("fp8_block", 8.002, 1313e12), ("fp16", 16, 798e12), ("mxfp8", 8.25, 798e12), ("nvfp4", 4.5, 798e12)],
)
def test_the_floor_follows_from_the_format(format, bits, rate):
    small, large = (BenchCase(SHAPES["mixtral"], tokens, format) for tokens in (1, 16384))
    weights = 2 * 3 * 4096 * 14336
    assert floor_us(small, draw_ids(small)) == pytest.approx(1e6 * weights * bits / 8 / 3.1e12, rel=2e-4)
    assert floor_us(large, draw_ids(large)) == pytest.approx(1e6 * 2 * 16384 * weights / rate)
