"""Runs each case's peers once in a process of its own, before anything is timed.

The processes fill the peers' disk caches side by side; DeepGEMM would otherwise run nvcc dozens of times in a row.
They also find any peer that crashes, hangs or faults on the GPU, which would cost the process that times the cases.
"""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

import torch

from numoe.bench import peers, runner
from numoe.bench.cases import BenchCase
from numoe.bench.inputs import Inputs, make_inputs, make_weights
from numoe.processes import Worker, WorkerDied, WorkerHung

Faults = dict[tuple[BenchCase, str], str]

_GPU_BYTES_PER_PROCESS = 6 << 30
_MOST_SECONDS = 1800  # For all of a peer's settings in one case, most of it in compilers.


def rehearse(cases: Sequence[BenchCase], peer_names: Sequence[str], vllm_path: Path | None) -> Faults:
    """The fault of each peer that must be kept from a case. Other failures show again when the case is timed."""
    processes = max(min(len(cases), os.cpu_count() or 1, torch.cuda.mem_get_info()[0] // _GPU_BYTES_PER_PROCESS), 1)
    workers, stopped = ExitStack(), threading.Event()

    def rehearse_case(case: BenchCase) -> Faults:
        faults, waiting = {}, list(peer_names)
        while waiting and not stopped.is_set():
            with workers.enter_context(Worker()) as worker:
                while waiting and not stopped.is_set():
                    name = waiting.pop(0)
                    if fault := _fault_in(worker, case, name, vllm_path):
                        faults[case, name] = fault
                        break
        return faults

    threads = ThreadPoolExecutor(processes)
    try:
        return {key: fault for faults in threads.map(rehearse_case, cases) for key, fault in faults.items()}
    finally:  # After Ctrl-C, which the workers do not get, the threads would wait for them.
        stopped.set()
        threads.shutdown(wait=False, cancel_futures=True)
        workers.close()


def _fault_in(worker: Worker, case: BenchCase, name: str, vllm_path: Path | None) -> str | None:
    try:
        return worker.call(_rehearse_peer, case, name, vllm_path, timeout=_MOST_SECONDS)
    except (WorkerDied, WorkerHung) as error:
        return f"in a trial run, {error}"


def _rehearse_peer(case: BenchCase, name: str, vllm_path: Path | None) -> str | None:
    with suppress(Exception):
        inputs = _inputs_of(case)
        for setting, build in peers.load(name, vllm_path).settings(inputs).items():
            with suppress(Exception):
                build()(inputs.batch)
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                return f"it faulted on the GPU ({setting}): {runner.one_line(error)}"
            torch.cuda.empty_cache()  # The other processes need the memory.
    return None


@cache
def _inputs_of(case: BenchCase) -> Inputs:
    return make_inputs(case, make_weights(case.shape, case.format))
