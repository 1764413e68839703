"""Each kernel against its twin, bit for bit. In the interpreter a race or a stray access fails the test too."""

import pytest
from hypothesis import strategies as st

from emulate.routing import MAX_EXPERTS, MAX_TOP_K
from numoe.selftest import plan
from numoe.selftest.trials import Activate, Gather, Gemm, Logits, Quantize, Route, Scatter, Sort
from tests.numoe.kernels.rigs import each_arch, each_format, each_tactic, each_tactic_outside_ci
from tests.numoe.kernels.strategies import (
    counts,
    flags,
    floats,
    forms,
    halves,
    integers,
    routers,
    spreads,
    trials,
    widths,
)


@each_arch
@pytest.mark.parametrize("name", plan.common_trials(large=False))
def test_the_fixed_trials_that_every_format_shares(rig, name):
    rig.check(plan.common_trials(rig.large)[name])


@each_format
def test_the_fixed_trials_of_a_format(rig):
    for trial in plan.format_trials(rig.arch, rig.format).values():
        rig.check(trial)


@each_tactic
def test_the_fixed_grouped_gemm(rig):
    rig.check(plan.gemm_trial(rig.format, rig.tactic, rig.large))


@each_arch
def test_a_group_of_uneven_sweeps(rig):
    """Its 35 row tiles make sweeps of 12, 12 and 11, over two columns."""
    tactic, rows = ("narrow8", 8) if rig.arch == "sm_90" else ("narrow16", 16)
    rig.check(Gemm(format="fp8_block", tactic=tactic, groups=(3, 35 * rows - 2, 1), columns=96, depth=32))


@each_tactic_outside_ci
def test_grouped_gemm(rig):
    groups, rows, columns, depth = (40, 270, 288, 1120) if rig.large else (8, 40, 160, 1120)
    sizes = st.lists(st.just(0) | counts(9) | counts(rows), min_size=1, max_size=groups).map(tuple)
    shapes = {"groups": sizes, "columns": widths(columns), "depth": widths(depth)}
    margins = st.tuples(counts(9, 0), counts(9, 0))
    rig.search(trials(Gemm, format=forms(rig.format), tactic=rig.tactic, margins=margins, **shapes), gpu=12, long=4)


@each_arch
@pytest.mark.parametrize("path", ["tensor_cores", "fmas"])
def test_router_logits(rig, path):
    pairs = st.tuples(floats, floats).filter(lambda pair: pair[0] != pair[1] or pair[0] == "float32")
    pairs = pairs if path == "fmas" else halves.map(lambda dtype: (dtype, dtype))
    dtypes = pairs.map(lambda pair: dict(zip(("dtype", "router_dtype"), pair, strict=True)))
    tokens, experts, hidden = (260, 130, 3104) if rig.large else (17, 65, 2080)
    sizes = {"tokens": counts(tokens, 0), "experts": counts(experts), "hidden": widths(hidden)}
    rig.search(trials(Logits, dtypes, **sizes), gpu=40, brief=4, long=30)


@each_arch
def test_route(rig):
    tokens = counts(300 if rig.large else 9, 0)
    strategy = trials(Route, routers(MAX_EXPERTS), tokens=tokens, biased=flags, tied=flags, dtype=floats)
    rig.search(strategy, gpu=200, brief=15, long=200)


@each_arch
def test_sort(rig):
    sizes = {"tokens": counts(20_000 if rig.large else 300, 0), "top_k": counts(MAX_TOP_K)}
    strategy = trials(Sort, experts=counts(MAX_EXPERTS), spread=spreads, dtype=integers, **sizes)
    rig.search(strategy, gpu=150, brief=8, long=80)


@each_format
def test_gather(rig):
    sizes = {"tokens": counts(130 if rig.large else 9, 0), "top_k": counts(4), "hidden": widths(1056)}
    rig.search(trials(Gather, format=rig.format, dtype=floats, quantized=flags, **sizes), gpu=60, brief=8, long=50)


@each_format
def test_quantize(rig):
    matrices = st.tuples(counts(300 if rig.large else 130, 0), widths(1056 if rig.large else 288))
    shapes = matrices | st.tuples(counts(3), matrices).map(lambda shape: (shape[0], *shape[1]))
    roles = st.sampled_from(plan.roles_of(rig.arch, rig.format))
    rig.search(trials(Quantize, format=rig.format, role=roles, shape=shapes, dtype=floats), gpu=80, brief=8, long=50)


@each_format
def test_activate(rig):
    sizes = {"rows": counts(600 if rig.large else 17, 0), "width": widths(1056)}
    rig.search(trials(Activate, format=rig.format, **sizes), gpu=60, brief=8, long=50)


@each_arch
def test_scatter(rig):
    sizes = {"tokens": counts(1100 if rig.large else 33, 0), "top_k": counts(17), "hidden": widths(2080)}
    strategy = trials(Scatter, dtype=halves, weights_dtype=floats, out_dtype=floats, **sizes)
    rig.search(strategy, gpu=40, brief=6, long=80)
