"""The model's counts against their definitions, and its choices against recorded timings."""

import math

import numpy as np
import pytest

from emulate.architectures import ARCHITECTURES
from numoe import Format, Recipe, tactics
from numoe.bench.cases import BenchCase, Shape, draw_ids, rows_per_expert
from numoe.tactics import model
from numoe.tactics.hardware import typical_hardware
from numoe.tactics.table import gemm_kernels
from tests.numoe.tactics import fit_model

FP8, BF16 = gemm_kernels("sm_90", "fp8_block"), gemm_kernels("sm_90", "bf16")
H100, TACTICS = typical_hardware("sm_90"), FP8.tactics


@pytest.fixture(scope="module", params=["h100.jsonl", "h100_unseen.jsonl"])
def losses(request):
    groups = fit_model.groups(fit_model.read(fit_model.RECORDED.with_name(request.param))[1])
    rule = fit_model.rules(H100)["Poisson count"]
    return {title: [case.loss(rule(case)) for case in cases] for title, cases in groups.items()}


@pytest.mark.parametrize("format", ["fp8_block", "bf16"])
def test_choices_are_near_the_best_on_shapes_that_were_not_fitted(losses, format):
    held_out = losses[f"held out, {format}"]
    assert len(held_out) >= 24 and np.mean(held_out) < 0.05 and max(held_out) < 0.10


@pytest.mark.parametrize("losses", ["h100.jsonl"], indirect=True)
def test_choices_are_near_the_best_on_the_standard_cases(losses):
    assert len(losses["standard cases"]) == 12 and max(losses["standard cases"]) < 0.035


def test_choices_are_near_the_best_for_four_bit_weights():
    cases = fit_model.read(fit_model.RECORDED.with_name("h100_four_bit.jsonl"))[1]
    losses = [case.loss(fit_model.rules(H100)["Poisson count"](case)) for case in cases]
    assert len(losses) == 117 and np.mean(losses) < 0.02 and max(losses) < 0.14


# Means on both sides of each change of method, and of a tile's edge.
@pytest.mark.parametrize("mean", [0.01, 1, 15.5, 63.9, 64, 127, 129, 250, 4000, 20000])
@pytest.mark.parametrize("tile_rows", [8, 16, 128])
def test_further_tiles_are_those_of_a_poisson_count(mean, tile_rows):
    counts = range(1, int(2 * mean) + 100)
    chances = (math.exp(count * math.log(mean) - mean - math.lgamma(count + 1)) for count in counts)
    exact = sum(chance * (math.ceil(count / tile_rows) - 1) for count, chance in zip(counts, chances, strict=True))
    assert model.further_tiles(mean, tile_rows) == pytest.approx(exact, abs=0.01)


@pytest.mark.parametrize(("tokens", "global_experts"), [(1, 512), (40, 512), (1000, 512), (1000, 2048)])
def test_the_expected_load_is_that_of_drawn_routing(tokens, global_experts):
    rows = rows_per_expert(draw_ids(BenchCase(Shape("", 512, global_experts, 8, 32, 32), tokens)), 512)
    problem = model.Problem.of_experts(BF16, 512, 32, 32, 8 * tokens, top_k=8)
    load = model.expected_load(problem, 512 / global_experts)
    drawn = rows.sum(), np.count_nonzero(rows), np.ceil(rows / 16).sum()
    assert (load.rows, load.active_experts, load.row_tiles(16)) == pytest.approx(drawn, rel=0.04)


def test_a_lone_expert_has_exactly_its_rows():
    load = model.expected_load(model.Problem.of_experts(BF16, 1, 32, 32, 128))
    assert (load.active_experts, load.row_tiles(128), load.row_tiles(48)) == (1, 1, 3)


def test_waves_count_the_logical_columns_in_each_tactics_own_tiles():
    problem = model.Problem.of_experts(FP8, 1, 1024, 384, 100)
    wide, narrow = (
        model.estimate(H100, problem, TACTICS[n], model.expected_load(problem)) for n in ("wide", "narrow32")
    )
    assert wide.waves == pytest.approx((3 / 132, 4 / 132)) and wide.wasted_rows == pytest.approx(28 / 128)
    assert narrow.waves == pytest.approx((4 * 12 / 264, 4 * 16 / 264))


def test_one_tile_more_than_a_wave_costs_most_of_another():
    def us(row_tiles):
        problem = model.Problem(FP8, 1, ((256, 8192, False),), 128 * row_tiles)
        return model.estimate(H100, problem, TACTICS["wide"], model.expected_load(problem)).us

    assert us(132) < 1.01 * us(131) and us(133) > 1.3 * us(132)


def test_in_a_lone_gemm_an_unsorted_tactic_is_only_its_tile():
    problem, unsorted = model.Problem(BF16, 8, ((512, 512, False),), 64), TACTICS["unsorted"]
    load = model.expected_load(problem)
    assert len({model.estimate(H100, problem, unsorted._replace(sorts=s), load) for s in (False, True)}) == 1


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize(("experts", "slots"), [(1, 0), (8, 0), (1024, 1), (1024, 2**31 - 1), (1, 2**31 - 1)])
def test_every_tactic_has_a_time_at_the_limits(arch, experts, slots):
    for format in ("fp8_block", "fp16", "mxfp4", "nvfp4"):
        problem = model.Problem.of_experts(gemm_kernels(arch, format), experts, 32, 32, slots)
        for tactic in problem.kernels.tactics.values():
            estimate = model.estimate(typical_hardware(arch), problem, tactic, model.expected_load(problem))
            assert 0 < estimate.us < math.inf and 0 <= estimate.wasted_rows < 1


def test_names_are_listed_by_architecture_and_format():
    common = "unsorted", "unsorted_deep", "narrow8", "narrow16", "narrow32", "wide"
    by_warp = "mma_sync_unsorted", "mma_sync_narrow16", "mma_sync_wide"
    fused = "unsorted_fused", "unsorted_deep_fused"
    assert tactics.names("sm_90", "fp8_block") == (*common, *fused)
    decoded = tactics.names("sm_90", "fp8_block", recipe=Recipe(activations="bf16"))
    assert decoded == (*common[:3], "narrow8_deep", *common[3:5], "narrow48", "wide", "mixed", "scratch", *by_warp)
    assert tactics.names("sm_90", "bf16") == (*common, *by_warp)
    assert set(tactics.names()) == {name for arch in ARCHITECTURES for name in tactics.names(arch)}
    assert tactics.names(format=Format("e5m6")) == ()
    for wrong, message in (({"arch": "sm90"}, "arch is 'sm90'"), ({"format": "fp8"}, "format is 'fp8'")):
        with pytest.raises(ValueError, match=message):
            tactics.names(**wrong)
