"""Launches every kernel, without torch: `compute-sanitizer --tool memcheck python -m tests.numoe.kernels.launch_each`.

Run it once without the sanitizer first, so that the kernels are compiled.
"""

import argparse
from dataclasses import replace

from numoe.engine.backends import choose_backend
from numoe.selftest import plan


def short_trials(arch, formats, large):
    """Small GEMMs, as the sanitizer is slow. The other stages choose kernels by the device's size, so they fit it."""
    small = plan.kernel_trials(arch, formats, large=False) | plan.layer_trials(arch, formats, large=False)
    if arch == "sm_90" and "fp8_block" in formats:  # No other trial is tall enough.
        small["fp8_block GEMM that multicasts"] = replace(small["fp8_block GEMM, wide"], groups=(259, 70), columns=288)
    return small | plan.common_trials(large)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["cuda", "interpret"], default="cuda")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the trials with this in their name")
    arguments = parser.parse_args()
    arch = choose_backend(arguments.backend, None, None).arch
    trials = short_trials(arch, plan.FORMATS[arch], large=arguments.backend == "cuda")
    trials |= plan.fma_trials(large=False) | plan.decoded_gguf_trials(arch, large=False)
    chosen = {name: trial for name, trial in trials.items() if arguments.only in name}
    failures = 0
    for name, trial in chosen.items():
        try:
            trial.check(arguments.backend, arch)
        except (AssertionError, RuntimeError) as error:
            failures += 1
            print(f"{name}: {error}", flush=True)
    print(f"{len(chosen) - failures} of {len(chosen)} trials gave the emulator's bits")
    raise SystemExit(bool(failures))
