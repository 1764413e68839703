"""Writes a kernel with numoe's instruction layer, breaks it in two ways, and prints what the interpreter reports.

python docs/examples/break_a_kernel.py  (needs the extra cu12 or cu13, but no GPU)
"""

import numpy as np

import ptx
from ptx.device import Pointer
from ptx.instructions.memory import copy_4_bytes, finish_copies, load_shared_float, store_float_if
from ptx.instructions.threads import sync_block, thread_index
from ptx.language import shared_memory
from ptx.runtime.compiler import compile_kernel

THREADS = 128


def reverser(waits_for_copy: bool = True, waits_for_block: bool = True) -> str:
    def reverse(source: Pointer, target: Pointer) -> None:
        thread = thread_index()
        copy_4_bytes(shared_memory() + 4 * thread, source + 4 * thread, False)
        if waits_for_copy:
            finish_copies()
        if waits_for_block:
            sync_block()
        value = load_shared_float(shared_memory() + 4 * (THREADS - 1 - thread))
        store_float_if(target + 4 * thread, value, True)

    return compile_kernel(reverse, threads=THREADS).ptx


def run(source: str) -> np.ndarray:
    numbers, reversed_numbers = np.arange(THREADS, dtype=np.float32), np.zeros(THREADS, np.float32)
    ptx.interpret(source, [numbers, reversed_numbers], block=THREADS, shared_bytes=4 * THREADS)
    return reversed_numbers


print("The sound kernel gives", run(reverser())[:4], "...")

# On a GPU both of these would often give the right answer.
for omission in ("waits_for_copy", "waits_for_block"):
    try:
        run(reverser(**{omission: False}))
    except ptx.KernelFault as report:
        print(f"\nWith {omission}=False:\n{report}")
