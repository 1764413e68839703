"""`numoe bench`: times the layer on a GPU, beside its peers and the floor."""

import argparse
import json
import sys
from pathlib import Path

from numoe.bench import cases, peers, report
from numoe.bench.results import ERROR_LIMITS, Run
from numoe.bench.timing import require_torch_gpu
from numoe.cli.preconditions import check_writable
from numoe.engine.backends import check_tactic, choose_backend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--shape", nargs="+", choices=cases.SHAPES, default=cases.STANDARD_SHAPES, help="default: deepseek qwen3")
    add("--tokens", nargs="+", type=int, metavar="T", help="default: six, 1 to 16384")
    add("--format", choices=cases.FORMATS, default="fp8_block", help="default: %(default)s")
    add("--routing", choices=cases.ROUTINGS, default="uniform", help="how ids are drawn; default: %(default)s")
    add("--whole-layer", action="store_true", help="start from 16-bit tokens, and include the router")
    add("--tactic", help="force this tactic")
    every_peer = peers.NAMES + peers.GGUF_NAMES
    add("--peers", nargs="+", choices=(*every_peer, "none"), default=every_peer, help="default: all that load")
    add("--vllm", type=Path, metavar="PATH", help="vLLM's fused_moe.py, which is run; default: the installed one")
    add("--flashinfer-bench", action="store_true", help="run FlashInfer-Bench's 19 workloads beside its reference")
    add("--json", type=Path, metavar="PATH", help="write every figure here")
    add("--plot", type=Path, metavar="PATH", help="draw a .png, .svg or .pdf here")


def run(arguments: argparse.Namespace) -> int:
    """Returns 1 if numoe failed in any case."""
    chosen = cases.make_cases(
        arguments.shape,
        arguments.tokens or cases.STANDARD_TOKENS,
        format=arguments.format,
        routing=arguments.routing,
        whole_layer=arguments.whole_layer,
    )
    _check_options(arguments)
    require_torch_gpu()
    choose_backend("cuda", None, None)  # Says what is missing before the peers compile.
    if arguments.flashinfer_bench:
        return _run_flashinfer_bench(arguments)

    result = _measure(chosen, arguments)
    print(report.summary(result))
    if arguments.json:
        arguments.json.write_text(json.dumps(result.as_json(), indent=1) + "\n", encoding="utf-8")
    if arguments.plot:
        from numoe.bench.plot import draw

        draw(result, arguments.plot)
    return int(any(row.failure for row in result.rows))


def _check_options(arguments: argparse.Namespace) -> None:
    """What would otherwise fail only after minutes of measuring."""
    if arguments.flashinfer_bench:
        parser = argparse.ArgumentParser()
        add_arguments(parser)
        for name, default in vars(parser.parse_args([])).items():
            if name not in ("flashinfer_bench", "tokens", "json") and getattr(arguments, name) != default:
                raise ValueError(f"--flashinfer-bench takes only --tokens and --json, not --{name.replace('_', '-')}")
    if arguments.tactic is not None:
        check_tactic(arguments.tactic)
    if arguments.vllm and not arguments.vllm.is_file():
        raise ValueError(f"--vllm is {arguments.vllm}, which is not a file; it must be vLLM's fused_moe.py")
    check_writable("--json", arguments.json)
    check_writable("--plot", arguments.plot)
    if arguments.plot and arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot is {arguments.plot}; it must end in .png, .svg or .pdf")


def _measure(chosen: list[cases.Case], arguments: argparse.Namespace) -> Run:
    import torch

    from numoe.bench import rehearsal, runner

    wanted = arguments.peers if arguments.format in ERROR_LIMITS else ()  # No peer takes MX or NV weights.
    suited = peers.GGUF_NAMES if arguments.format in cases.GGUF_MIXES else peers.NAMES
    loaded, absent = runner.load_peers([name for name in suited if name in wanted], arguments.vllm)
    versions = {"torch": str(torch.__version__)} | {name: peer.version for name, peer in loaded.items()}
    result = Run(torch.cuda.get_device_name(), versions, arguments.tactic, list(loaded), absent)
    crashes = {}
    if loaded.keys() - {"torch", *peers.GGUF_NAMES}:  # These have nothing of their own to compile.
        print("Compiling the peers' kernels...", file=sys.stderr)
        crashes = rehearsal.rehearse(chosen, result.peers, arguments.vllm)
    print(report.heading(result, chosen[0]))
    result.rows = runner.measure(
        chosen,
        loaded,
        tactic=arguments.tactic,
        crashes=crashes,
        finished=lambda row: print(report.table_row(row, result.peers), flush=True),
    )
    return result


def _run_flashinfer_bench(arguments: argparse.Namespace) -> int:
    from numoe.bench import flashinfer_bench as problem

    print(problem.HEADING)
    rows = problem.measure(arguments.tokens or problem.TOKENS, lambda row: print(row, flush=True))
    print(problem.summary(rows))
    if arguments.json:
        arguments.json.write_text(json.dumps(problem.as_json(rows), indent=1) + "\n", encoding="utf-8")
    return int(any(row.failure for row in rows))
