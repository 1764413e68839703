"""The `numoe` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from numoe import __version__

# Each command is the module numoe.cli.<name>, with `add_arguments(parser)` and `run(arguments) -> int`.
COMMANDS = {
    "run": "run one MoE layer and report its error, time and digest",
    "quantize": "write a checkpoint anew, with its routed experts quantised",
    "bench": "time the layer on a GPU, beside its peers and the floor",
    "tiles": "list what each tile needs and is predicted to take, without a GPU",
    "tune": "time the tactics on the GPU at hand, and save the winners",
    "pitfalls": "list, run or copy out the lessons on FP8 scaling",
    "fuzz": "find, shrink and name a fault in any MoE kernel",
    "selftest": "compare the GPU at hand with the emulator",
}
_FAILED = 2
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="numoe", description="Mixture-of-Experts layers with the same bits anywhere.")
    parser.add_argument("--version", action="version", version=f"numoe {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if words[:1] == [name]:  # Importing the others would only cost time.
            import_module(f"numoe.cli.{name}").add_arguments(command)
    arguments = parser.parse_args(words)
    try:
        return import_module(f"numoe.cli.{arguments.command}").run(arguments)
    except (ValueError, TypeError, OSError, RuntimeError, MemoryError) as error:
        message = " ".join(str(error).split()) or type(error).__name__
        print(f"numoe {arguments.command}: {message}", file=sys.stderr)
        return _FAILED
    except KeyboardInterrupt:
        print(f"numoe {arguments.command}: interrupted", file=sys.stderr)
        return _INTERRUPTED
