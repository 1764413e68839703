"""`numoe bench`: times the layer on a GPU, beside its peers and the floor."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec

from numoe.bench import cases, peers, report
from numoe.bench.results import JSON_VERSION, RESULTS, Row, Run, save_results
from numoe.bench.timing import require_torch_gpu
from numoe.cli.options import path_option, refuse_other_options
from numoe.cli.preconditions import check_output
from numoe.engine.backends import check_tactic, choose_backend
from numoe.outputs import PLOT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--shape", nargs="+", action="extend", choices=cases.SHAPES, help="default: deepseek qwen3")
    add("--tokens", nargs="+", action="extend", type=int, metavar="T", help="default: six, 1 to 16384")
    add("--format", choices=cases.FORMATS, help="default: fp8_block, or bf16 with --backward")
    add("--activations", choices=cases.ACTIVATIONS, help="for weights that are decoded; default: the format's own")
    add("--routing", choices=cases.ROUTINGS, default="uniform", help="how ids are drawn; default: %(default)s")
    add("--whole-layer", action="store_true", help="start from 16-bit tokens, and include the router")
    add("--backward", action="store_true", help="time a training step of the experts, in five cases by default")
    add("--tactic", help="force this tactic")
    add(
        "--peers", nargs="+", action="extend", choices=(*peers.NAMES, "sonicmoe", "none"), help="default: all that load"
    )
    add(
        "--vllm", type=path_option, metavar="PATH", help="vLLM's fused_moe.py, which is run; default: the installed one"
    )
    add("--flashinfer-bench", action="store_true", help="run FlashInfer-Bench's 19 workloads beside its reference")
    add("--json", type=path_option, metavar="PATH", help="write every figure here")
    add("--plot", type=path_option, metavar="PATH", help="draw a .png, .svg or .pdf here")


def run(arguments: argparse.Namespace) -> int:
    """Returns 1 if numoe failed in any case."""
    if arguments.backward:
        return _run_training(arguments)
    if arguments.flashinfer_bench:
        refuse_other_options(arguments, add_arguments, "flashinfer_bench", takes=("tokens", "json"))
    arguments.format = arguments.format or "fp8_block"
    chosen = cases.make_cases(
        arguments.shape or cases.STANDARD_SHAPES,
        arguments.tokens or cases.STANDARD_TOKENS,
        format=arguments.format,
        activations=arguments.activations,
        routing=arguments.routing,
        whole_layer=arguments.whole_layer,
    )
    _check_options(arguments)
    require_torch_gpu()
    choose_backend("cuda", None, None)  # Says what is missing before the peers compile.
    if arguments.flashinfer_bench:
        return _run_flashinfer_bench(arguments)

    return int(any(row.failure for row in _measure(chosen, arguments).rows))


def _check_options(arguments: argparse.Namespace) -> None:
    """What would otherwise fail only after minutes of measuring."""
    if "vllm" not in _chosen_peers(arguments) and arguments.vllm:
        raise ValueError("--vllm is given, but vllm is not among the peers of this run")
    if arguments.tactic is not None:
        check_tactic(arguments.tactic)
    if arguments.vllm and not arguments.vllm.is_file():
        raise ValueError(f"--vllm is {arguments.vllm}, which is not a file; it must be vLLM's fused_moe.py")
    if arguments.plot and arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot is {arguments.plot}; it must end in .png, .svg or .pdf")
    check_output("--json", arguments.json, RESULTS)
    check_output("--plot", arguments.plot, PLOT)
    if arguments.json and arguments.plot and arguments.json.resolve() == arguments.plot.resolve():
        raise ValueError(f"--json and --plot are both {arguments.plot}; each needs a file of its own")


def _chosen_peers(arguments: argparse.Namespace) -> list[str]:
    suited = peers.BY_FORMAT.get(arguments.format, ())
    if (arguments.format, arguments.activations) == ("fp8_block", "bf16"):  # These peers need FP8 tokens.
        suited = ()
    if arguments.peers is None:
        return list(suited)
    if "none" in arguments.peers and set(arguments.peers) != {"none"}:
        raise ValueError("--peers none cannot come with other peers")
    if unsuited := [name for name in arguments.peers if name not in (*suited, "none")]:
        choices = ", ".join([*suited, "none"])
        raise ValueError(f"--peers has {unsuited[0]}, which does not take {arguments.format}; choose from {choices}")
    return [name for name in suited if name in arguments.peers]


def _measure(chosen: list[cases.BenchCase], arguments: argparse.Namespace) -> Run:
    import torch

    from numoe.bench import rehearsal, runner

    loaded, absent = runner.load_peers(_chosen_peers(arguments), arguments.vllm)
    versions = {"torch": str(torch.__version__)} | {name: peer.version for name, peer in loaded.items()}
    result = Run(torch.cuda.get_device_name(), versions, arguments.tactic, list(loaded), absent)
    crashes = {}
    if loaded.keys() - peers.WITHOUT_COMPILING:
        print("Compiling the peers' kernels...", file=sys.stderr)
        crashes = rehearsal.rehearse(chosen, result.peers, arguments.vllm)
    print(report.heading(result, chosen[0]))

    def finished(row: Row) -> None:
        result.rows.append(row)
        print(report.table_row(row, result.peers), flush=True)

    try:
        runner.measure(chosen, loaded, tactic=arguments.tactic, crashes=crashes, finished=finished)
        print(report.summary(result))
    finally:  # After Ctrl-C too.
        if result.rows:
            _save(result, arguments)
    return result


def _save(result: Run, arguments: argparse.Namespace) -> None:
    if arguments.json:
        save_results(arguments.json, result.as_json())
    if arguments.plot:
        from numoe.bench.plot import draw

        draw(result, arguments.plot)


def _run_training(arguments: argparse.Namespace) -> int:
    takes = "shape", "tokens", "format", "activations", "routing", "tactic", "peers", "json"
    refuse_other_options(arguments, add_arguments, "backward", takes=takes)
    chosen, names = _training_cases(arguments), _training_peers(arguments.peers)
    if arguments.tactic is not None:
        check_tactic(arguments.tactic)
    check_output("--json", arguments.json, RESULTS)
    require_torch_gpu()
    import torch

    from numoe.bench import training

    gpu, rows = torch.cuda.get_device_name(), []
    print(f"{gpu}: a training step, numoe in {chosen[0].format} and its peers in bf16\n{training.HEADING}")
    try:
        for case in chosen:
            for timing in training.measure(case, names, arguments.tactic):
                rows.append(timing)
                print(training.table_row(timing), flush=True)
    finally:  # After Ctrl-C too.
        if rows and arguments.json:
            save_results(arguments.json, {"version": JSON_VERSION, "gpu": gpu, "rows": list(map(asdict, rows))})
    return int(any(row.failure for row in rows if row.name == "numoe"))


def _training_cases(arguments: argparse.Namespace) -> list[cases.BenchCase]:
    format, usual = arguments.format or "bf16", dict(reversed(cases.TRAINING_CASES))
    if format in cases.GGUF_MIXES:
        raise ValueError(f"--format is {format}, which is quantised on the host; --backward takes the other formats")
    sizes: Sequence[tuple[str, int]] = cases.TRAINING_CASES
    if arguments.shape or arguments.tokens:
        shapes = dict.fromkeys(arguments.shape or dict(cases.TRAINING_CASES))
        sizes = [(name, count) for name in shapes for count in arguments.tokens or [usual.get(name, usual["qwen3"])]]
    if other := [name for name, _ in sizes if cases.SHAPES[name].activation != "silu"]:
        raise ValueError(f"--shape has {other[0]}; --backward takes only shapes with SwiGLU, which its peers have")
    options = {"format": format, "routing": arguments.routing, "activations": arguments.activations}
    return [cases.BenchCase(cases.SHAPES[name], count, **options) for name, count in sizes]


def _training_peers(given: list[str] | None) -> list[str]:
    if given is None:
        return [name for name in peers.IN_TRAINING if find_spec(name)]
    if set(given) != {"none"} and not set(given) <= set(peers.IN_TRAINING):
        raise ValueError(f"--peers has {', '.join(given)}; --backward takes {' and '.join(peers.IN_TRAINING)}, or none")
    return [name for name in peers.IN_TRAINING if name in given]


def _run_flashinfer_bench(arguments: argparse.Namespace) -> int:
    from numoe.bench import flashinfer_bench as problem

    rows: list[problem.Workload] = []

    def finished(row: problem.Workload) -> None:
        rows.append(row)
        print(row, flush=True)

    print(problem.HEADING)
    try:
        problem.measure(arguments.tokens or problem.TOKENS, finished)
        print(problem.summary(rows))
    finally:  # After Ctrl-C too.
        if rows and arguments.json:
            save_results(arguments.json, problem.as_json(rows))
    return int(any(row.failure for row in rows))
