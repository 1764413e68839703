"""Each kind of report, planted in the PTX of numoe's own GEMMs. Edits go by opcode, so they outlast recompiling."""

import linecache
import re
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest

import numoe
import ptx
from ptx.interpreter import launching

pytestmark = [
    pytest.mark.skipif(not find_spec("numba_cuda"), reason="needs the extra cu12 or cu13"),
    pytest.mark.parametrize("tactic", ["wide", pytest.param("narrow32", marks=pytest.mark.slow)]),
]
SEEDS = range(3)


def replacing(pattern, replacement):
    return partial(re.sub, pattern, replacement)


def removing(opcode):
    return replacing(rf"(@\S+\s+)?{re.escape(opcode)}[^;]*;", "")


def without_waits_of(method, source):
    kernel, lines = launching.load_program(source).kernel, source.split("\n")
    for statement in kernel.statements:
        calls = [linecache.getline(kernel.files[file], line) for file, line in statement.origins]
        if "try_wait" in statement.opcode and any(f".{method}()" in call for call in calls):
            lines[statement.line - 1] = f"mov.pred {statement.operands[0].text}, 1;"
    return "\n".join(lines)


# The edit, the kind of report that some order must give, and the kinds that other orders may meet first.
FAULTS = {
    "results stored far away": (replacing(r"(st\.global\S*\s+\[%\w+)", r"\1+0x1000000"), "out of bounds"),
    "results stored askew": (replacing(r"(st\.global\S*\s+\[%\w+)", r"\1+1"), "misaligned"),
    "scales never copied": (removing("cp.async.ca"), "never written"),
    "header not released": (
        replacing(r"\bmbarrier\.arrive(\.expect_tx|(?=\.shared::cta))", r"\g<0>.relaxed.cta"),
        "race",
    ),
    "no barrier after set-up": (removing("bar.sync"), "race", "never written"),
    "no wait for the product": (removing("wgmma.wait_group"), "used before its wait"),
    "arrival before the copies land": (
        replacing(r"cp\.async\.mbarrier\.arrive\.noinc(\S*)", r"mbarrier.arrive\1 _,"),
        "used before its wait",
    ),
    "no wait for an empty stage": (
        partial(without_waits_of, "wait_empty"),
        "overwritten while in use",
        "race",
        "undefined behaviour",
    ),
    "no wait for a full stage": (partial(without_waits_of, "wait_full"), "never written", "race"),
    "no proxy fence": (removing("fence.proxy.async"), "missing fence"),
    "no wgmma fence": (removing("wgmma.fence"), "missing fence"),
    "copies never signal": (removing("cp.async.mbarrier.arrive"), "deadlock"),
    "an endless loop": (replacing(r"wgmma\.commit_group\S*;", "{ forever: bra forever; }"), "step limit"),
    "a trap": (replacing(r"wgmma\.commit_group\S*;", "trap;"), "trap"),
    "lane outside its mask": (replacing(r"(bar\.warp\.sync\s+)-1", r"\g<1>-2"), "undefined behaviour"),
}


SM_100_FAULTS = {
    "tensor memory never freed": (removing("tcgen05.dealloc"), "leaked"),
    "sums read past the columns": (replacing(r"(tcgen05\.ld[^;]*\[%\w+)", r"\1+512"), "out of bounds"),
    "scales never copied": (removing("tcgen05.cp"), "never written"),
    "arrival before the products end": (
        replacing(r"tcgen05\.commit\S*", "mbarrier.arrive.shared.b64 _,"),
        "overwritten while in use",
        "used before its wait",
    ),
    "no wait for the sums": (removing("tcgen05.wait::ld"), "overwritten while in use"),
    "no fence after barriers": (removing("tcgen05.fence::after_thread_sync"), "missing fence"),
    "products never signal": (removing("tcgen05.commit"), "deadlock"),
}


def multiply(monkeypatch, tactic, edit=None, seed=0, backend="interpret", arch="sm_90", format="fp8_block"):
    """K is long enough to go round the ring of stages."""
    run_grid = launching.run_grid

    def run_edited(program, params, regions, grid, block, shared_bytes, *_):
        if edit and "mma" in program.source:
            assert edit(program.source) != program.source, "the kernel no longer has what this edit changes"
            program = launching.load_program(edit(program.source))
        run_grid(program, params, regions, grid, block, shared_bytes, seed, max_steps=50_000)

    rng = np.random.default_rng(0)
    a = numoe.quantize(rng.standard_normal((20, 1536), np.float32), format, role="activation")
    b = numoe.quantize(rng.standard_normal((1, 128, 1536), np.float32), format)
    with monkeypatch.context() as patch:
        patch.setattr(launching, "run_grid", run_edited)
        return numoe.grouped_gemm(a, b, np.array([0, 20], np.int32), backend=backend, arch=arch, tactic=tactic)


def test_the_kernel_as_it_is_gets_no_report(monkeypatch, tactic):
    expected = multiply(monkeypatch, tactic, backend="emulate")
    for seed in SEEDS:
        numoe.testing.assert_same_bits(multiply(monkeypatch, tactic, seed=seed), expected)


def check_reports(monkeypatch, tactic, edit, *kinds, **options):
    seen = set()
    for seed in SEEDS:
        with pytest.raises(ptx.KernelFault, match=r"warp \d+.*\n  PTX line \d+: .*\n  at .*\.py:\d+: ") as report:
            multiply(monkeypatch, tactic, edit, seed, **options)
        seen.add(report.value.kind)
    assert kinds[0] in seen <= set(kinds)


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_reported_in_every_order_with_its_python_line(monkeypatch, tactic, name):
    check_reports(monkeypatch, tactic, *FAULTS[name])


@pytest.mark.parametrize("name", SM_100_FAULTS)
def test_a_fault_with_tensor_memory_is_reported_likewise(monkeypatch, tactic, name):
    check_reports(monkeypatch, tactic, *SM_100_FAULTS[name], arch="sm_100", format="mxfp8")


def test_a_stage_released_under_ldmatrix_is_reported(monkeypatch, tactic):
    check_reports(monkeypatch, tactic, removing("fence.proxy.async"), "missing fence", arch="sm_120", format="bf16")


def test_a_changed_constant_changes_the_result(monkeypatch, tactic):
    negating_a = replacing(r"(wgmma\.mma_async[^;]*), 1, 1;", r"\1, -1, 1;")
    numoe.testing.assert_same_bits(multiply(monkeypatch, tactic, negating_a), -multiply(monkeypatch, tactic))


def test_a_wrong_swizzle_changes_the_result(monkeypatch, tactic):
    to_64_bytes = r"and.b64 \2, \2, 0x3FFFFFFFFFFFFFFF; or.b64 \2, \2, 0x8000000000000000; \g<0>"
    edit = replacing(r"(wgmma\.mma_async[^}]*\}),\s*(%\w+)", to_64_bytes)
    assert (
        multiply(monkeypatch, tactic, edit) != multiply(monkeypatch, tactic)
    ).mean() > 0.75  # One row in eight stays put.
