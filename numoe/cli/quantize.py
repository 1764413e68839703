"""`numoe quantize`: writes a checkpoint anew, with its routed experts in another format."""

import argparse

from numoe.checkpoints.encodings import ENCODINGS
from numoe.checkpoints.quantizing import write_quantized
from numoe.cli.options import path_option


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a hub id or a folder, with unquantised safetensors")
    parser.add_argument("folder", type=path_option, help="where the checkpoint goes; new or empty")
    parser.add_argument("--format", required=True, choices=ENCODINGS, help="the routed experts' format")


def run(arguments: argparse.Namespace) -> int:
    is_common = write_quantized(arguments.source, arguments.folder, arguments.format)
    print(f"Wrote {arguments.folder}, with its routed experts in {arguments.format}.")
    if not is_common:
        print("Only numoe reads it. transformers would misread this model's experts, so the config makes it refuse.")
    return 0
