"""One `wgmma` for each block, with nothing around it that could round."""

from collections.abc import Callable
from functools import cache

from numoe.selftest.instructions import ProbedInstruction, Products
from ptx.device import Kernel, Pointer
from ptx.gemm.layout import swizzled
from ptx.instructions import memory, threads, tma, wgmma
from ptx.instructions.operand_types import SWIZZLE_BYTES, OperandTypes
from ptx.language import f32, shared_memory
from ptx.runtime.compiler import compile_kernel

M, N = wgmma.ROWS, 8
_load_pair, _store_pair = memory.loader("global", f32, 2), memory.storer("global", f32, 2)


@cache
def _kernel(arch: str, a_type: str, b_type: str) -> Kernel:
    multiply = wgmma.step(OperandTypes(a_type, b_type), N, accumulate=True)
    wait = wgmma.wait(N)

    def one_wgmma(a: Pointer, b: Pointer, d: Pointer) -> None:
        thread, tile = threads.thread_index(), threads.block_index()
        a_tile, b_tile = shared_memory(), shared_memory() + M * SWIZZLE_BYTES
        place = swizzled(thread >> 1, (thread & 1) * 16)  # Two threads copy each row.
        memory.store_shared_4_ints(a_tile + place, memory.load_4_words(a + (tile * 2 * M + thread) * 16))
        if thread < 2 * N:
            memory.store_shared_4_ints(b_tile + place, memory.load_4_words(b + (tile * 2 * N + thread) * 16))
        tma.fence_async_proxy()
        threads.sync_block()

        row = tile * M + (thread >> 5) * 16 + ((thread & 31) >> 2)
        upper = d + (row * N + (thread & 3) * 2) * 4
        lower = upper + 8 * N * 4
        (first, second), (third, fourth) = _load_pair(upper), _load_pair(lower)
        wgmma.fence()
        sums = multiply((first, second, third, fourth), wgmma.descriptor(a_tile, 0), wgmma.descriptor(b_tile, 0))
        wgmma.commit()
        first, second, third, fourth = wait(sums)
        _store_pair(upper, (first, second))
        _store_pair(lower, (third, fourth))

    return compile_kernel(one_wgmma, threads=threads.WARPGROUP, arch=arch)


def multiply(run: Callable[..., None], tried: ProbedInstruction, products: Products) -> None:
    """Adds each tile's a @ b.T to its d. `run` is `ptx.interpret` or `ptx.runtime.cuda.run`."""
    kernel, (a, b, _, d) = _kernel(tried.arch, tried.a, tried.b), products[:4]
    run(kernel.ptx, [a, b, d], (len(d), 1, 1), (kernel.threads, 1, 1), (M + N) * SWIZZLE_BYTES)
