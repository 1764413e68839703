"""Each check, on a pair of small kernels: a sound one that must pass in any order, and one with a piece changed."""

from typing import NamedTuple

import numpy as np
import pytest

import ptx
from tests.ptx.interpreter.probes.cooperation import wait_for
from tests.ptx.interpreter.probes.tensors import LOAD, descriptor
from tests.ptx.interpreter.probes.writer import Probe

SEEDS = range(4)
# In each kernel %p0 marks thread 0 and %p1 the first warp. %r8 is the thread's own 16 bytes of shared memory, %r9 those
# of a thread in another warp, and %r10 those of the next lane. %r11 is an mbarrier for one arrival.
START = """
    setp.eq.u32 %p0, %thread, 0; setp.lt.u32 %p1, %thread, 32;
    mad.lo.u32 %r8, %thread, 16, %shared; xor.b32 %r9, %r8, 512; xor.b32 %r10, %r8, 16; add.u32 %r11, %shared, 4096;
    mad.wide.u32 %d5, %thread, 16, %d4; @%p0 mbarrier.init.shared.b64 [%r11], 1; barrier.sync 0;
""" + descriptor("%d6", 0, 0, 16, 0)
WRITE, FILL = "st.shared.b32 [%r8], %thread;", "st.shared.v4.b32 [%r8], {0, 0, 0, 0};"
READ_OWN, READ_FAR, READ_NEAR = (f"ld.shared.b32 %r0, [%r{number}];" for number in (8, 9, 10))
COPY = "cp.async.ca.shared.global [%r8], [%d5], 16;"
EXPECT = "@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%r11], 2048;"
BULK = f"@%p0 cp.async.bulk.{LOAD} [%shared], [%d4], 2048, [%r11];"
TENSOR = f"@%p0 cp.async.bulk.tensor.2d.{LOAD} [%shared], [%d7, {{0, 0}}], [%r11];"
STORE = "@%p0 cp.async.bulk.global.shared::cta.bulk_group [%d4], [%shared], 2048; cp.async.bulk.commit_group;"
WAIT, SYNC, FENCE = wait_for("%r11", 0), "bar.sync 0;", "fence.proxy.async;"
PRODUCT = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r20, %r21, %r22, %r23}, %d6, %d6, 0, 1, 1, 0, 0;"
COMMIT, FINISH = "wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0;"
MULTIPLY = f"wgmma.fence.sync.aligned; {PRODUCT} {COMMIT}"
OPERANDS = f"{FILL} {FENCE} {SYNC}"
USE = "add.f32 %r0, %r21, %r21;"
FLAG = """@%p0 st.shared.b32 [%r11 + 8], 0; bar.sync 0; @%p0 st.shared.b32 [%r8], 5; @%p0 {signal} [%r11 + 8], 1;
    spin: {poll} %r0, [%r11 + 8]; setp.eq.u32 %p2, %r0, 0; @%p2 bra spin; {after} ld.shared.b32 %r0, [%shared];"""
FRAGMENT = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r1, %r2, %r3, %r4}, [%r8];"
WARP_PRODUCT = """mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
    {%r20, %r21, %r22, %r23}, {%r1, %r2, %r3, %r4}, {%r1, %r2}, {%r30, %r30, %r30, %r30};"""
MULTIPLY_FRAGMENT = MULTIPLY.replace("%d6, %d6", "{%r1, %r2, %r3, %r4}, %d6").replace("0, 0;", "0;")
KEEP = "st.local.b32 [kept], %r20;"


def refill(before, after=""):
    """A stage is filled, released at a second mbarrier between `before` and `after`, and filled again."""
    start = f".local .b32 kept; @%p0 mbarrier.init.shared.b64 [%r11 + 8], 128; {EXPECT} {BULK} {SYNC} {WAIT}"
    release = "mbarrier.arrive.shared.b64 _, [%r11 + 8];"
    return f"{start} {before} {release} {after} {wait_for('%r11 + 8', 0)} {EXPECT} {BULK}"


class Pair(NamedTuple):
    kind: str
    sound: str
    piece: str
    change: str = ""


PAIRS = {
    "global overrun": Pair("out of bounds", "ld.global.b32 %r0, [%d5 + 12];", "12", "16"),
    "global underrun": Pair("out of bounds", "st.global.b32 [%d5 + 0], 1;", "+ 0", "- 4"),
    "shared overrun": Pair("out of bounds", "st.shared.b32 [%r11 + 12], 1;", "12", "16"),
    "shared underrun": Pair("out of bounds", "st.shared.b32 [%r8 + 0], 1;", "+ 0", "- 4"),
    "local overrun": Pair("out of bounds", ".local .align 4 .b8 own[8]; st.local.b32 [own + 4], 1;", "+ 4", "+ 8"),
    "parameter overrun": Pair("out of bounds", "ld.param.b32 %r0, [results + 4];", "4", "8"),
    "bulk overrun": Pair("out of bounds", EXPECT + BULK + WAIT, "[%d4]", "[%d4 + 16]"),
    "global vector": Pair("misaligned", "@%p0 ld.global.v2.b32 {%r0, %r1}, [%d5 + 8];", "8", "4"),
    "shared word": Pair("misaligned", "st.shared.b32 [%r8 + 4], 1;", "+ 4", "+ 2"),
    "tensor's place": Pair("misaligned", EXPECT + TENSOR + WAIT, "[%shared]", "[%shared + 64]"),
    "tensor's corner": Pair("misaligned", EXPECT + TENSOR + WAIT, "{0, 0}", "{8, 0}"),
    "unwritten word": Pair("never written", WRITE + READ_OWN, WRITE),
    "unwritten byte": Pair("never written", WRITE + READ_OWN, "st.shared.b32", "st.shared.b16"),
    "unwritten counter": Pair("never written", WRITE + "red.shared.add.u32 [%r8], 1;", WRITE),
    "mbarrier without init": Pair("never written", "@%p0 mbarrier.arrive.shared.b64 _, [%r11];", "%r11", "%r11 + 8"),
    "read after write": Pair("race", FILL + "bar.sync 1;" + WRITE + SYNC + READ_FAR, SYNC),
    "write after read": Pair("race", FILL + "bar.sync 1;" + READ_FAR + SYNC + WRITE, SYNC),
    "write after write": Pair("race", WRITE + SYNC + "st.shared.b8 [%r9 + 1], 7;", SYNC),
    "writes of one instruction": Pair("race", "@%p1 st.shared.b32 [%shared], 7;", "7", "%lane"),
    "lanes of a warp": Pair("race", FILL + SYNC + WRITE + "bar.warp.sync -1;" + READ_NEAR, "bar.warp.sync -1;"),
    "a shuffle is no barrier": Pair(
        "race",
        FILL + SYNC + WRITE + "bar.warp.sync -1;" + READ_NEAR,
        "bar.warp.sync",
        "shfl.sync.idx.b32 %r0, 0, 0, 31,",
    ),
    "barrier of too few": Pair("race", FILL + "bar.sync 1;" + WRITE + SYNC + READ_FAR, SYNC, "bar.warp.sync -1;"),
    "one reader left out": Pair(
        "race",
        f"{FILL} {SYNC} @!%p1 exit; ld.shared.b32 %r0, [%shared]; setp.eq.u32 %p2, %thread, 31; bar.warp.sync -1;"
        "@%p0 st.shared.b32 [%shared], 1;",
        "bar.warp.sync -1;",
        "@!%p2 bar.warp.sync 0x7FFFFFFF;",
    ),
    "atomic and read": Pair("race", FILL + "bar.sync 1; red.shared.add.u32 [%shared], 1;" + SYNC + READ_OWN, SYNC),
    "read and atomic": Pair("race", FILL + "bar.sync 1;" + READ_OWN + SYNC + "red.shared.add.u32 [%shared], 1;", SYNC),
    "flag without acquire": Pair(
        "race",
        FLAG.format(signal="st.release.cta.shared.b32", poll="ld.acquire.cta.shared.b32", after=""),
        "acquire",
        "relaxed",
    ),
    "flag without fence": Pair(
        "race",
        FLAG.format(
            signal="membar.cta; @%p0 st.volatile.shared.b32", poll="ld.volatile.shared.b32", after="fence.sc.cta;"
        ),
        "@%p0 membar.cta;",
    ),
    "relaxed arrival": Pair(
        "race",
        f"{FILL} {SYNC} @%p0 st.shared.b32 [%r8], 1; @%p0 mbarrier.arrive.release.cta.shared.b64 _, [%r11];"
        f"{WAIT} {READ_FAR}",
        "release",
        "relaxed",
    ),
    "own cp.async": Pair("used before its wait", COPY + "cp.async.wait_all;" + READ_OWN, "cp.async.wait_all;"),
    "another's cp.async": Pair(
        "used before its wait",
        f"{COPY} cp.async.wait_all; {SYNC} {READ_FAR}",
        f"cp.async.wait_all; {SYNC}",
        f"{SYNC} cp.async.wait_all;",
    ),
    "newest group": Pair(
        "used before its wait", COPY + "cp.async.commit_group; cp.async.wait_group 0;" + READ_OWN, "group 0", "group 1"
    ),
    "uncommitted group": Pair(
        "used before its wait",
        COPY + "cp.async.commit_group; cp.async.wait_group 0;" + READ_OWN,
        "cp.async.commit_group;",
    ),
    "tensor load": Pair("used before its wait", EXPECT + TENSOR + SYNC + WAIT + READ_OWN, WAIT),
    "wrong parity": Pair("used before its wait", EXPECT + BULK + SYNC + WAIT + READ_OWN, "[%r11], 0;", "[%r11], 1;"),
    "accumulator": Pair("used before its wait", OPERANDS + MULTIPLY + FINISH + USE, FINISH),
    "accumulator's copy": Pair(
        "used before its wait", f"{OPERANDS} {MULTIPLY} mov.b32 %r1, %r21; {FINISH} neg.f32 %r0, %r1;", FINISH
    ),
    "uncommitted product": Pair("used before its wait", OPERANDS + MULTIPLY + FINISH + USE, COMMIT),
    "pending product": Pair("used before its wait", OPERANDS + MULTIPLY + FINISH + USE, "aligned 0", "aligned 1"),
    "registers of A": Pair(
        "used before its wait",
        OPERANDS + MULTIPLY_FRAGMENT + FINISH + "mov.b32 %r2, 0;",
        FINISH,
    ),
    "operand of wgmma": Pair("overwritten while in use", OPERANDS + MULTIPLY + FINISH + SYNC + WRITE, FINISH),
    "source of a store": Pair(
        "overwritten while in use",
        OPERANDS + STORE + "cp.async.bulk.wait_group.read 0;" + SYNC + WRITE,
        "read 0",
        "read 1",
    ),
    "refill while read": Pair(
        "overwritten while in use", f"{OPERANDS} {READ_OWN} bar.sync 1; {EXPECT} {BULK} {WAIT}", "bar.sync 1;"
    ),
    "mbarrier": Pair(
        "overwritten while in use", f"@%p0 st.shared.b32 [%r11 + 8], 9; {SYNC} {EXPECT} {BULK}", "+ 8", "+ 4"
    ),
    "store to wgmma": Pair("missing fence", OPERANDS + MULTIPLY + FINISH, FENCE),
    "fence before the store": Pair("missing fence", OPERANDS + STORE, f"{FILL} {FENCE}", f"{FENCE} {FILL}"),
    "fence off the path": Pair(
        "missing fence", f"{FILL} {SYNC} @%p0 {FENCE} {SYNC} {MULTIPLY}", f"{FILL} {SYNC}", FILL
    ),
    "fence for global memory": Pair("missing fence", OPERANDS + STORE, FENCE, "fence.proxy.async.global;"),
    "cp.async to wgmma": Pair("missing fence", f"{COPY} cp.async.wait_all; {SYNC} {FENCE} {MULTIPLY} {FINISH}", FENCE),
    "release during ldmatrix": Pair("missing fence", refill(FRAGMENT + WARP_PRODUCT + FENCE, KEEP), FENCE),
    "release during a load": Pair(
        "missing fence", refill("ld.shared.b32 %r20, [%r8]; st.local.b32 [kept + 0], %r20;", KEEP), "0], %r20", "0], 1"
    ),
    "release before wgmma takes the load": Pair(
        "missing fence", refill(FRAGMENT + MULTIPLY_FRAGMENT + FINISH, "st.local.b32 [kept], %r1;"), MULTIPLY_FRAGMENT
    ),
    "wgmma.fence": Pair("missing fence", OPERANDS + MULTIPLY + FINISH, "wgmma.fence.sync.aligned;"),
    "bytes that never come": Pair("deadlock", EXPECT + BULK + WAIT, "[%r11], 2048", "[%r11], 2064"),
    "two barriers": Pair("deadlock", "@%p1 bar.sync 1; @!%p1 bar.sync 1;", "@!%p1 bar.sync 1", "@!%p1 bar.sync 2"),
    "lanes elsewhere": Pair("deadlock", "@%p1 vote.sync.any.pred %p2, %p1, -1;" + SYNC, "@%p1", "@%p0"),
    "endless loop": Pair(
        "step limit", "mov.u32 %r0, 0; top: add.u32 %r0, %r0, 2; setp.ne.u32 %p2, %r0, 8; @%p2 bra top;", "8", "7"
    ),
    "outside its mask": Pair("undefined behaviour", "bar.warp.sync -1;", "-1", "-2"),
    "half a warpgroup": Pair("undefined behaviour", "@%p1 bra on; on: wgmma.fence.sync.aligned;", "bra on", "exit"),
    "too many arrivals": Pair("undefined behaviour", EXPECT + "bar.sync 1;", "bar.sync 1;", EXPECT),
    "no tensor map": Pair("undefined behaviour", EXPECT + TENSOR + WAIT, "%d7", "%d4"),
    "branch index": Pair(
        "undefined behaviour",
        "and.b32 %r0, %thread, 1; table: .branchtargets even, odd; brx.idx %r0, table;"
        "even: @%p0 bra end; odd: @%p0 trap; end:",
        "%thread, 1",
        "%thread, 2",
    ),
    "setmaxnreg of one warp": Pair("deadlock", "setmaxnreg.dec.sync.aligned.u32 24;", "setmaxnreg", "@%p1 setmaxnreg"),
    "trap": Pair("trap", "setp.eq.u32 %p2, %thread, 128; @%p2 trap;", "128", "127"),
}


def run(body, seed=0, **options):
    probe = Probe(shared_bytes=4112)
    data = np.zeros((16, 128), np.uint8)
    probe.pointer("%d4", data, label="data")
    probe.pointer("%d7", ptx.tiled(data, (16, 128), swizzle=128))
    probe += START + body
    return probe.run(ptx.interpret, seed=seed, max_steps=20_000, **options)


@pytest.mark.parametrize("name", PAIRS)
def test_only_the_changed_kernel_is_reported_whatever_the_order(name):
    pair = PAIRS[name]
    assert pair.piece in pair.sound
    for seed in SEEDS:
        run(pair.sound, seed)
        with pytest.raises(ptx.KernelFault) as report:
            run(pair.sound.replace(pair.piece, pair.change), seed)
        assert report.value.kind == pair.kind, report.value


def test_proxy_fences_can_go_unchecked_but_races_still_count():
    run(FILL + SYNC + MULTIPLY + FINISH, check_proxy_fences=False)
    with pytest.raises(ptx.KernelFault, match=r"^race"):
        run(FILL + SYNC + WRITE + MULTIPLY + FINISH, check_proxy_fences=False)


def test_a_thread_that_exits_counts_as_arrived_and_its_writes_are_seen():
    for seed in SEEDS:
        run(f"{WRITE} @%p1 exit; {SYNC} {READ_FAR}", seed)


def test_warp_barriers_meet_across_branches():
    halves = "setp.lt.u32 %p2, %lane, 5; @%p2 bra low; bar.warp.sync -1; bra met; low: bar.warp.sync -1; met:"
    for seed in SEEDS:
        run(WRITE + halves + READ_NEAR, seed)


def test_a_bulk_store_reaches_memory_only_at_a_full_wait():
    steps = f"st.shared.v4.b32 [%r8], {{7, 7, 7, 7}}; {FENCE} {SYNC} {STORE}"
    trap_if_seen = "ld.global.b32 %r0, [%d4]; setp.eq.and.u32 %p2, %r0, 7, %p0; @%p2 trap;"
    assert (run(steps + "cp.async.bulk.wait_group.read 0;" + trap_if_seen)["data"].view(np.uint32) == 7).all()
    with pytest.raises(ptx.KernelFault, match=r"^trap"):
        run(steps + "cp.async.bulk.wait_group 0;" + trap_if_seen)


def test_a_long_run_of_reads_does_not_hide_the_first():
    reads = "mov.u32 %r1, 0; top: ld.shared.v4.b32 {%r2, %r3, %r4, %r5}, [%r8]; add.u32 %r1, %r1, 1;"
    loop = reads + "setp.lt.u32 %p2, %r1, 700; @%p2 bra top;"  # Enough for the log of reads to be thinned.
    with pytest.raises(ptx.KernelFault, match=r"^race.*read by thread"):
        run(f"{FILL} {SYNC} {READ_NEAR} {loop} {WRITE}")


def test_seeds_vary_the_order_of_threads_and_blocks_and_repeat_it():
    def tickets(seed):
        probe = Probe((64,), (4,))
        probe.pointer("%d4", np.zeros(1, np.uint32))
        probe += "atom.global.add.u32 %r0, [%d4], 1;"
        probe.record("ticket", "%r0")
        return probe.run(ptx.interpret, seed=seed)["ticket"]

    orders = [tickets(seed) for seed in range(8)]
    assert all(sorted(order) == list(range(256)) for order in orders)
    assert len({order.argmin() // 64 for order in orders}) > 1
    assert len({order.argmin() % 32 for order in orders}) > 1
    assert np.array_equal(tickets(3), orders[3])


def test_a_deadlock_says_who_waits_for_what():
    with pytest.raises(ptx.KernelFault) as report:
        run(f"{EXPECT} @%p1 bra mine; bar.sync 3; exit; mine: {WAIT}")
    assert "warps 1-3: waiting at barrier 3, where 96 of 128 threads have arrived" in str(report.value)
    assert "warp 0: waiting for phase 0 of the mbarrier at shared address 0x1400" in str(report.value)
    assert "1 of 1 arrivals and 2048 bytes to come" in str(report.value)


def test_a_report_names_the_block_the_warp_the_line_and_its_callers():
    probe = Probe((128,), (2, 2), declarations='.file 1 "outer.cu"\n.file 2 "inner.cu"')
    probe += (
        ".loc 1 10 0\n.loc 1 20 0, function_name f, inlined_at 1 10 0\n.loc 2 30 0, function_name g, inlined_at 1 20 0"
    )
    probe += "setp.eq.u32 %p0, %index, 326;\n@%p0 trap;"
    with pytest.raises(ptx.KernelFault) as report:
        probe.run(ptx.interpret)
    line = probe.source.split("\n").index("@%p0 trap;") + 1
    assert (report.value.block, report.value.warp, report.value.line) == ((0, 1, 0), 2, line)
    assert str(report.value).splitlines()[1:] == [
        "in block (0, 1, 0), warp 2 (thread 70) of probe",
        f"  PTX line {line}: @%p0 trap;",
        "  at inner.cu:30",
        "  called from outer.cu:20",
        "  called from outer.cu:10",
    ]


def test_inline_assembly_has_the_source_line_of_its_statement():
    probe = Probe(declarations='.file 1 "kernel.cu"')
    probe += ".loc 1 10 0\n// begin inline asm\n{\n.loc 1 11 0\ntrap;\n}\n// end inline asm"
    with pytest.raises(ptx.KernelFault, match=r"at kernel\.cu:10$"):
        probe.run(ptx.interpret)


def test_the_arrivals_of_one_instruction_may_span_phases():
    arrivals = "@%p0 mbarrier.init.shared.b64 [%r11 + 8], 24; bar.sync 0;" + COPY
    arrivals += "setp.lt.u32 %p2, %thread, 72; @%p2 cp.async.mbarrier.arrive.noinc.shared.b64 [%r11 + 8]; bar.sync 0;"
    for seed in SEEDS:
        run(arrivals + wait_for("%r11 + 8", 0), seed)  # Three phases complete.
