"""`numoe tune`: times the tactics on the GPU at hand, and saves the winners, which then override the model."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

from numoe.bench.cases import ROUTINGS, BenchCase, Shape
from numoe.bench.timing import require_torch_gpu
from numoe.cli.preconditions import require_gpu
from numoe.cli.shapes import add_shape_arguments, describe, problem_of, shape_of
from numoe.engine.backends import choose_backend
from numoe.tactics import model
from numoe.tactics.hardware import hardware_of
from numoe.tactics.table import gemm_kernels
from ptx.device import Device

_TOKENS = [2**power for power in range(15)]
_HOPELESS = 3  # A tactic predicted to take this many times as long as another is not timed.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_arguments(parser)
    add = parser.add_argument
    add("--tokens", nargs="+", action="extend", type=int, metavar="T", help="default: powers of two up to 16384")
    add("--routing", choices=ROUTINGS, default="uniform", help="how ids are drawn; default: %(default)s")
    add("--list", action="store_true", help="time nothing; show the file's entries, and why any is not used")


def run(arguments: argparse.Namespace) -> int:
    token_counts = sorted(set(arguments.tokens or _TOKENS))
    shape, format = shape_of(arguments, token_counts), arguments.format
    require_gpu("tune", "numoe tiles")
    backend: Any = choose_backend("cuda", None, None)
    device = backend.target
    # These need the CUDA extra, whose absence the backend has just reported.
    from numoe.ops.compiled import kernel_source
    from numoe.tactics import tuning

    if arguments.list:
        print(f"{tuning.tuning_file()}:", *(list(_listing(device, kernel_source())) or ["no entries"]), sep="\n")
        return 0
    require_torch_gpu()
    kernels = gemm_kernels(device.arch, format)
    tuning.save([])  # A file that cannot be written should not cost the timings.
    print(f"{device.name}; {describe(shape)}; {format}. Microseconds per CUDA-graph replay from a cold L2.")
    times_us = _timer(shape, format, arguments.routing)
    for tokens in token_counts:
        problem = problem_of(shape, kernels, tokens)
        times = times_us(tokens, _worth_timing(device, problem, shape))
        ranked = sorted(times, key=times.__getitem__)
        tuning.save([tuning.entry_for(device, problem, ranked[0], kernel_source())])
        print(f"T={tokens:<6}", ", ".join(f"{name} {times[name]:.1f}" for name in ranked), flush=True)
    print(f"Saved the first of each line in {tuning.tuning_file()}")
    return 0


def _listing(device: Device, source: str) -> Iterator[str]:
    from numoe.tactics import tuning

    for number, line in enumerate(tuning.read_lines(tuning.tuning_file()), 1):
        entry = tuning.parse(line)
        if reason := tuning.why_missed(entry, device, source):
            yield f"{number:4}  not used: {reason}"
        elif entry:
            case = "{format}, {experts} experts, H {hidden}, I {width}".format(**entry.key._asdict())
            yield f"{number:4}  {case}, {entry.slots} slots: {entry.tactic}"


def _worth_timing(device: Device, problem: model.Problem, shape: Shape) -> list[str]:
    hardware, load = hardware_of(device), model.expected_load(problem, shape.experts / shape.global_experts)
    candidates = problem.kernels.tactics
    predicted = {name: model.estimate(hardware, problem, tactic, load).us for name, tactic in candidates.items()}
    return [name for name, us in predicted.items() if us <= _HOPELESS * min(predicted.values())]


def _timer(shape: Shape, format: str, routing: str) -> Callable[[int, list[str]], dict[str, float]]:
    """`times(tokens, tactics)`, all on one set of random weights."""
    from numoe.bench import graphs, inputs

    weights = inputs.make_weights(shape, format)

    def times(tokens: int, names: list[str]) -> dict[str, float]:
        arguments = inputs.make_inputs(BenchCase(shape, tokens, format, routing), weights)
        calls = {name: inputs.numoe_call(arguments, tactic=name) for name in names}
        return {name: graphs.rested_time_us(graphs.capture(call)) for name, call in calls.items()}

    return times
