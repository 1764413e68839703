"""Runs each case's peers once in a process of its own, before anything is timed.

The processes fill the peers' disk caches side by side; DeepGEMM would otherwise run nvcc dozens of times in a row.
They also find any peer that faults on the GPU, which would spoil every later case in the process that times them.
"""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import torch

from numoe.bench import runner
from numoe.bench.cases import Case
from numoe.bench.inputs import make_inputs, make_weights
from numoe.processes import Worker, WorkerDied, WorkerHung

_GPU_BYTES_PER_PROCESS = 6 << 30
_MOST_SECONDS = 1800  # For all the settings of a case, most of it in compilers.


def rehearse(cases: Sequence[Case], peer_names: Sequence[str], vllm_path: Path | None) -> dict[tuple[Case, str], str]:
    """The fault of each peer that crashed on a case. Other failures show again when the case is timed."""
    processes = max(min(len(cases), os.cpu_count() or 1, torch.cuda.mem_get_info()[0] // _GPU_BYTES_PER_PROCESS), 1)

    workers = ExitStack()

    def in_own_process(case: Case) -> dict[tuple[Case, str], str]:
        with workers.enter_context(Worker()) as worker:
            try:
                return worker.call(_rehearse_case, case, peer_names, vllm_path, timeout=_MOST_SECONDS)
            except (WorkerDied, WorkerHung):
                return {}

    threads = ThreadPoolExecutor(processes)
    try:
        return {key: fault for crashes in threads.map(in_own_process, cases) for key, fault in crashes.items()}
    finally:  # After Ctrl-C, which the workers do not get, the threads would wait for them.
        threads.shutdown(wait=False, cancel_futures=True)
        workers.close()


def _rehearse_case(case: Case, peer_names: Sequence[str], vllm_path: Path | None) -> dict[tuple[Case, str], str]:
    inputs = make_inputs(case, make_weights(case.shape, case.format))
    for name, peer in runner.load_peers(peer_names, vllm_path)[0].items():
        for setting, build in peer.settings(inputs).items():
            with suppress(Exception):
                build()(inputs.batch)
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                return {(case, name): f"it faulted on the GPU ({setting}): {runner.one_line(error)}"}
            torch.cuda.empty_cache()  # The other processes need the memory.
    return {}
