"""The options that give a layer's shape, for `numoe tiles` and `numoe tune`."""

import argparse
from dataclasses import replace

from emulate.checks import integer
from emulate.formats import PRESETS
from numoe.arrays import checks
from numoe.bench.cases import SHAPES, Shape
from numoe.tactics.model import Problem
from numoe.tactics.table import GemmKernels

_LONGEST_SIDE = 2**24
_SIZES = {
    "experts": "E, the experts on this GPU",
    "global_experts": "the experts on all GPUs; slots of the others are skipped",
    "top_k": "experts per token",
    "hidden": "H, the hidden size",
    "width": "I, an expert's width",
}


def add_shape_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the layer", "A named shape, any of whose sizes may be replaced.")
    group.add_argument("--shape", choices=SHAPES, default="qwen3", help="default: %(default)s")
    for name, meaning in _SIZES.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=int, metavar="N", help=meaning)
    group.add_argument("--format", choices=PRESETS, default="fp8_block", help="of the weights; default: %(default)s")


def shape_of(arguments: argparse.Namespace, tokens: list[int]) -> Shape:
    """Checks it, and the token counts with it. `--experts` alone means a layer that is all on one GPU."""
    sizes = {name: size for name in _SIZES if (size := getattr(arguments, name)) is not None}
    if "experts" in sizes:
        sizes.setdefault("global_experts", sizes["experts"])
    shape = replace(SHAPES[arguments.shape], **sizes)
    checks.check_expert_count("--experts", shape.experts)
    integer("--global-experts", shape.global_experts, shape.experts, 64 * checks.MAX_EXPERTS)
    integer("--top-k", shape.top_k, 1, min(shape.global_experts, checks.MAX_TOP_K))
    for option, axis, size in (("--hidden", "H", shape.hidden), ("--width", "I", shape.width)):
        checks.check_width(option, axis, size)
        integer(option, size, 1, _LONGEST_SIDE)
    for count in tokens:
        checks.check_slots("--tokens", (integer("--tokens", count, 1), shape.top_k))
    return shape


def problem_of(shape: Shape, kernels: GemmKernels, tokens: int) -> Problem:
    return Problem.of_experts(
        kernels, shape.experts, shape.hidden, shape.width, tokens * shape.top_k, top_k=shape.top_k
    )


def describe(shape: Shape) -> str:
    experts = f"{shape.experts}" + f" of {shape.global_experts}" * (shape.global_experts > shape.experts)
    return f"{experts} experts, {shape.top_k} per token, H {shape.hidden}, I {shape.width}"
