"""Each check of tensor memory, on a sound kernel that must pass in any order and on one with a piece changed."""

from typing import NamedTuple

import pytest

import ptx
from tests.ptx.interpreter import blackwell
from tests.ptx.interpreter.blackwell import (
    AFTER,
    ALLOCATE,
    BEFORE,
    COMMIT,
    FREE,
    SYNC,
    WAIT,
    WAIT_FOR_LOADS,
    WAIT_FOR_STORES,
    move,
)

SEEDS = range(3)
EIGHT = [f"%r{20 + i}" for i in range(8)]
FILL = "mad.lo.u32 %r8, %thread, 32, %shared; st.shared.v4.b32 [%r8], {0, 0, 0, 0};"
OPERANDS = f"{FILL} st.shared.v4.b32 [%r8 + 16], {{0, 0, 0, 0}}; fence.proxy.async; barrier.sync 1;"
OPERANDS += blackwell.matrix_descriptor("%d6", 0) + "setp.ne.u32 %p2, 0, 0;"
SHAPE = blackwell.instruction_descriptor(128, 8)
MULTIPLY = f"@%p0 tcgen05.mma.cta_group::1.kind::f16 [%r12], %d6, %d6, {SHAPE}, %p2;"
COPY = "@%p0 tcgen05.cp.cta_group::1.32x128b.warpx4 [%r12 + 32], %d6;"
SCALED_SHAPE = blackwell.scaled_descriptor(8, 0, e8m0=True)
SCALED = (
    "@%p0 tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale"
    f" [%r12], %d6, %d6, {SCALED_SHAPE}, [%r12 + 32], [%r12 + 32], %p2;"
)
LOAD, STORE = move("ld", EIGHT), move("st", EIGHT)
FINISH = f"{COMMIT} {WAIT} {AFTER}"
END = f"barrier.sync 2; {FREE}"
READ = f"{LOAD} {WAIT_FOR_LOADS} {END}"
PRODUCT = f"{MULTIPLY} {FINISH} {READ}"
HAND_OVER = f"{WAIT_FOR_STORES} {BEFORE} {SYNC} {AFTER}"
AGAIN = f"{STORE} {WAIT_FOR_STORES} {LOAD} {WAIT_FOR_LOADS} {BEFORE} {SYNC} {AFTER} {MULTIPLY} {COMMIT} {WAIT} {END}"
RELINQUISH = "@%p1 tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;"
OWN_SCALES = "mov.b32 %r1, %lane;" + move("st", ["%r1"] * 4, 32) + HAND_OVER + SCALED + FINISH + READ


class Pair(NamedTuple):
    report: str
    sound: str
    piece: str
    change: str = ""


PAIRS = {
    "read before the commit lands": Pair("used before its wait", f"{MULTIPLY} {SYNC} {FINISH} {READ}", WAIT),
    "commit before the product": Pair(
        "used before its wait", f"{MULTIPLY} {COMMIT} {SYNC} {WAIT} {AFTER} {READ}", f"{MULTIPLY} {COMMIT}",
        f"{COMMIT} {MULTIPLY}",
    ),
    "commit of another thread": Pair(
        "used before its wait", f"setp.eq.u32 %p3, %thread, 1; {MULTIPLY} {SYNC} {FINISH} {READ}",
        "@%p0 tcgen05.commit", "@%p3 tcgen05.commit",
    ),
    "load after store": Pair("used before its wait", f"{STORE} {WAIT_FOR_STORES} {READ}", WAIT_FOR_STORES),
    "scales still being stored": Pair("used before its wait", OWN_SCALES, WAIT_FOR_STORES),
    "product while loading": Pair("overwritten while in use", AGAIN, WAIT_FOR_LOADS),
    "freed while loading": Pair("overwritten while in use: freeing", PRODUCT, WAIT_FOR_LOADS),
    "freed while multiplying": Pair("overwritten while in use: freeing", f"{MULTIPLY} {FINISH} {END}", WAIT),
    "operand while multiplying": Pair("overwritten while in use", f"{MULTIPLY} {SYNC} {FINISH} {FILL} {END}", WAIT),
    "fence after the wait": Pair("missing fence.*after_thread_sync", PRODUCT, AFTER),
    "fence before the wait": Pair("missing fence.*after_thread_sync", PRODUCT, f"{WAIT} {AFTER}", f"{AFTER} {WAIT}"),
    "fence before the barrier": Pair("missing fence.*before_thread_sync", AGAIN, BEFORE),
    "fence after the barrier": Pair("missing fence.*after_thread_sync", AGAIN, AFTER),
    "proxy fence": Pair("missing fence.*fence.proxy.async", PRODUCT, "fence.proxy.async;"),
    "unwritten columns": Pair("never written.*column", PRODUCT, "[%r13 + 0]", "[%r13 + 1]"),
    "unwritten sum": Pair("never written.*column", PRODUCT, "setp.ne.u32 %p2", "setp.eq.u32 %p2"),
    "unwritten scales": Pair("never written.*column", COPY + SCALED + FINISH + READ, COPY),
    "lanes that 64 rows leave out": Pair(
        "never written.*lanes", PRODUCT, str(SHAPE), str(blackwell.instruction_descriptor(64, 8))
    ),
    "store past the columns": Pair("out of bounds", move("st", EIGHT, 56) + WAIT_FOR_STORES + END, "+ 56", "+ 57"),
    "product past the columns": Pair("out of bounds", PRODUCT, "f16 [%r12]", "f16 [%r12 + 60]"),
    "use after freeing": Pair("out of bounds.*no columns", f"{END} {SYNC} nanosleep.u32 0;", "nanosleep.u32 0;", STORE),
    "another warp's lanes": Pair("out of bounds.*this warp reaches only", PRODUCT, "[%r13 + 0]", "[%r12]"),
    "product from lane 16": Pair("misaligned", PRODUCT, "f16 [%r12]", "f16 [%r12 + 0x100000]"),
    "leak": Pair(r"leaked.*tcgen05\.alloc", PRODUCT, FREE),
    "freeing half": Pair("undefined behaviour.*not an allocation", END, "%r12, 64", "%r12, 32"),
    "odd size": Pair("undefined behaviour.*power of two", END, "], 64", "], 96"),
    "larger allocation": Pair("undefined behaviour.*more than an earlier", END, END, ALLOCATE.replace("64", "128")),
    "permit given up": Pair("undefined behaviour.*relinquished", RELINQUISH + END, END, ALLOCATE),
    "no room": Pair("deadlock.*free tensor memory", END, END, SYNC + ALLOCATE * 8),
    "address differs": Pair("undefined behaviour.*differs", f"mov.b32 %r1, 0; add.u32 %r13, %r13, %r1; {PRODUCT}",
                            "%r1, 0;", "%r1, %lane;"),
    "scales in one quarter": Pair("undefined behaviour.*four quarters", OWN_SCALES, "%r1, %lane", "%r1, %thread"),
    "wgmma's descriptor": Pair("undefined behaviour.*bits 46-48", PRODUCT, "setp.ne.u32 %p2",
                               f"xor.b64 %d6, %d6, {1 << 46}; setp.ne.u32 %p2"),
    "reserved bit": Pair("undefined behaviour.*0 in bits", PRODUCT, str(SHAPE), str(SHAPE | 1 << 6)),
    "f16 by bf16": Pair("undefined behaviour.*same 16-bit", PRODUCT, str(SHAPE), str(SHAPE | 1 << 7)),
    "scaled M of 64": Pair("undefined behaviour.*M of 128", OWN_SCALES, str(SCALED_SHAPE), str(SCALED_SHAPE ^ 3 << 26)),
    "E4M3 scales for FP8": Pair(
        "undefined behaviour.*ue4m3", OWN_SCALES, str(SCALED_SHAPE), str(SCALED_SHAPE ^ 1 << 23)
    ),
}  # fmt: skip


def kernel(body):
    probe = blackwell.probe_with_tensor_memory()
    probe += body
    return probe


@pytest.mark.parametrize("name", PAIRS)
def test_only_the_changed_kernel_is_reported_whatever_the_order(name):
    pair = PAIRS[name]
    sound = blackwell.START + OPERANDS + pair.sound
    assert pair.piece in sound
    for seed in SEEDS:
        kernel(sound).run(ptx.interpret, seed=seed)
        with pytest.raises(ptx.KernelFault, match=f"(?s)^{pair.report}"):
            kernel(sound.replace(pair.piece, pair.change)).run(ptx.interpret, seed=seed)


def test_the_pieces_are_legal_ptx():
    assembler = pytest.importorskip("ptx.runtime.assembler")
    body = blackwell.START + OPERANDS + RELINQUISH + COPY + OWN_SCALES + AGAIN
    assert assembler.assemble(kernel(body).source, "sm_100")


def test_an_allocation_does_not_always_start_at_column_zero():
    def first_column(seed):
        probe = kernel(blackwell.START + END)
        probe.record("address", "%r12")
        return int(probe.run(ptx.interpret, seed=seed)["address"][0])

    assert {0} < {0, *map(first_column, range(6))} <= set(range(0, 512, 64))


def test_an_allocation_waits_until_another_is_freed():
    everything = (blackwell.START + SYNC).replace("], 64", "], 512")
    second = ALLOCATE.replace("@%p1", "@%p2").replace("64", "512")
    frees = FREE.replace("64", "512") + FREE.replace("@%p1", "@%p2").replace("64", "512")
    for seed in range(8):
        kernel(f"{everything} setp.ge.u32 %p2, %thread, 96; {second} {frees}").run(ptx.interpret, seed=seed)
