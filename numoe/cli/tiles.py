"""`numoe tiles`: what each tactic, or any other tile, needs and is predicted to take. It needs no GPU."""

import argparse
import json
import re
import sys
from dataclasses import replace
from typing import Any

from emulate.architectures import ARCHITECTURES, DEFAULT_ARCH
from emulate.checks import integer
from numoe.bench.cases import Shape
from numoe.cli.shapes import add_shape_arguments, describe, problem_of, shape_of
from numoe.tables import table_lines
from numoe.tactics import model
from numoe.tactics.hardware import Hardware, typical_hardware
from numoe.tactics.table import GemmKernels, gemm_kernels
from numoe.tactics.tiles import Tactic
from ptx.gemm.config import GemmConfig, TileShape
from ptx.gemm.mainloops import configure, with_most_stages
from ptx.targets import target_named

REPORT_VERSION = 1
_TILES = ["128x128x128", "128x128x256", "128x256x128", "256x128x128"]
_LONGEST_SIDE = 2**16
_FEWEST_STAGES = 2  # One is filled while the other is multiplied.
_LEAST_M = 64  # A tile with fewer tokens has the weights on its M side.

Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_arguments(parser)
    add = parser.add_argument
    add("--tokens", type=int, default=1024, metavar="T", help="default: %(default)s")
    add("--arch", choices=ARCHITECTURES, default=DEFAULT_ARCH, help="default: %(default)s")
    add("--multiprocessors", type=int, metavar="N", help="default: those of the architecture's card in the heading")
    meaning = "other tiles, as tokens x weight rows x elements of K in a stage"
    add("--tile", nargs="+", action="extend", metavar="MxNxK", help=f"{meaning}; default: {' '.join(_TILES)}")
    add("--no-registers", action="store_true", help="do not compile the kernels to count their registers")
    add("--json", action="store_true", help="print the report as JSON")


def run(arguments: argparse.Namespace) -> int:
    shape = shape_of(arguments, [arguments.tokens])
    kernels = gemm_kernels(arguments.arch, arguments.format)
    hardware = typical_hardware(arguments.arch)
    if arguments.multiprocessors is not None:
        hardware = replace(hardware, multiprocessors=integer("--multiprocessors", arguments.multiprocessors, 1, 4096))
    others = [_other_tile(kernels, *_sides(text)) for text in arguments.tile or _TILES]
    problem = problem_of(shape, kernels, arguments.tokens)
    registers, no_registers = ({}, None) if arguments.no_registers else _registers(kernels)
    report = {
        "version": REPORT_VERSION,
        "arch": kernels.arch,
        "card": hardware.card,
        "multiprocessors": hardware.multiprocessors,
        "shared_bytes": target_named(kernels.arch).shared_bytes,
        "constants": "fitted" if kernels.name in hardware.fitted_formats else "estimated",
        "layer": describe(shape),
        "tokens": arguments.tokens,
        "format": kernels.name,
        "activations": str(kernels.recipe.activations),
        "choice": model.fastest(hardware, problem, *(t for t in kernels.tactics.values() if t.by_default)).name,
        "tactics": [
            {"threads": tactic.config.warps.threads, "resident": tactic.config.shape.blocks_per_sm}
            | {"registers": registers.get(name)}
            | _row(hardware, shape, problem, tactic)
            for name, tactic in kernels.tactics.items()
        ],
        "tiles": [_row(hardware, shape, problem, tile) | _stage_sizes(tile.config) for tile in others],
    }
    print(json.dumps(report, indent=2) if arguments.json else _as_text(report, no_registers))
    return 0


def _sides(text: str) -> tuple[int, ...]:
    separator = "," if "," in text else "[xX*\u00d7]"  # Never both: 1,024x128 is not 1x24x128.
    if not (match := re.fullmatch(separator.join([r"(\d+)"] * 3), "".join(text.split()))):
        raise ValueError(f"--tile is {text!r}; it must be MxNxK, such as 128x256x128")
    return tuple(integer(f"a side of --tile {text}", int(side), 1, _LONGEST_SIDE) for side in match.groups())


def _other_tile(kernels: GemmKernels, rows: int, columns: int, depth: int) -> Tactic:
    """Laid out as the kernels would have it, with as many stages as fit."""
    target = target_named(kernels.arch)
    tile = TileShape(rows, columns, depth, swap_ab=rows < _LEAST_M or kernels.spec.decoded, stages=_FEWEST_STAGES)
    least = configure(target, kernels.spec, tile)
    most = with_most_stages(least)
    return Tactic(f"{rows}x{columns}x{depth}", most if most.shape.stages >= _FEWEST_STAGES else least)


def _why_too_large(hardware: Hardware, config: GemmConfig) -> str | None:
    shape = config.shape
    if (needed := config.shared.total_bytes) > (limit := config.target.shared_bytes):
        excess = f"{needed - limit:,} more than a block's {limit:,}"
        return f"{shape.stages} stages need {needed:,} bytes of shared memory, {excess}"
    if (needed := 4 * shape.rows * shape.columns) > (limit := hardware.sum_bytes):
        return f"its sums need {needed:,} bytes of {hardware.sums_in}, {needed - limit:,} more than the {limit:,} there"
    return None


def _row(hardware: Hardware, shape: Shape, problem: model.Problem, tactic: Tactic) -> Row:
    config = tactic.config
    refusal = _why_too_large(hardware, config)
    load = model.expected_load(problem, shape.experts / shape.global_experts)
    estimate = None if refusal else model.estimate(hardware, problem, tactic, load)
    return {
        "name": tactic.name,
        "rows": config.shape.rows,
        "columns": config.shape.columns,
        "stages": config.shape.stages,
        "shared_bytes": config.shared.total_bytes,
        "waves": estimate and [round(waves, 2) for waves in estimate.waves],
        "wasted_rows": estimate and round(estimate.wasted_rows, 3),
        "predicted_us": estimate and round(estimate.us, 1),
        "refusal": refusal,
    }


def _stage_sizes(config: GemmConfig) -> Row:
    """The 16-bit results must pass through shared memory too, if TMA is to store the whole tile."""
    room = config.target.shared_bytes - config.shared.tail_bytes - 2 * config.shape.rows * config.shape.columns
    return {
        "stage_bytes": config.shared.stage_bytes,
        "stages_beside_results": max(room, 0) // config.shared.stage_bytes,
    }


def _registers(kernels: GemmKernels) -> tuple[dict[str, int], str | None]:
    """The most that a thread of each tactic's GEMMs starts with, or why that is not known."""
    from numoe.engine.devices import interpret_backend

    try:
        interpret_backend(kernels.arch)
    except RuntimeError as error:
        return {}, str(error)
    from numoe.ops.gemm import swiglu_kernels
    from ptx.runtime.assembler import assemble_with_log

    def count(tactic: str) -> int:
        logs = "".join(assemble_with_log(kernel.ptx, kernels.arch)[1] for kernel in swiglu_kernels(kernels, tactic))
        return max(map(int, re.findall(r"[Uu]sed (\d+) registers", logs)))

    print("Counting registers, which compiles each kernel once; --no-registers skips it.", file=sys.stderr)
    return {name: count(name) for name in kernels.tactics}, None


def _as_text(report: Row, no_registers: str | None) -> str:
    basis = "constants fitted on that card" if report["constants"] == "fitted" else "estimated constants"
    lines = [
        "{layer}, T={tokens}; weights in {format}, tokens in {activations}".format(**report),
        "{arch}, as on the {card}: {multiprocessors} multiprocessors, ".format(**report)
        + f"{report['shared_bytes']:,} bytes of shared memory for a block",
        f"Times are predictions, not measurements, from {basis}. Waves are GEMM 1's and GEMM 2's.",
        "",
    ]
    columns = {"tile": "{rows}x{columns}", "stages": "{stages}", "shared bytes": "{shared_bytes:,}"}
    columns |= {"threads": "{resident} x {threads}", "registers": "{registers}"}
    lines += [*_table("tactic", columns, report["tactics"]), f"The model chooses {report['choice']}."]
    if no_registers:
        lines.append(f"Registers are not counted: {no_registers}.")
    columns = {"fits": "{fits}", "stage bytes": "{stage_bytes:,}", "stages": "{stages}"}
    columns |= {"shared bytes": "{shared_bytes:,}", "stages if results are staged": "{stages_beside_results}"}
    tiles = [row | {"fits": "no" if row["refusal"] else "yes"} for row in report["tiles"]]
    return "\n".join([*lines, "", *_table("other tile", columns, tiles)])


def _table(title: str, columns: dict[str, str], rows: list[Row]) -> list[str]:
    cells = [[title, *columns, "waves", "wasted rows", "predicted us"]]
    for row in rows:
        predictions = ["-"] * 3
        if not row["refusal"]:
            waves = ", ".join(f"{waves:.1f}" for waves in row["waves"])
            predictions = [waves, f"{row['wasted_rows']:.0%}", f"{row['predicted_us']:,.1f}"]
        own = [template.format(**row).replace("None", "-") for template in columns.values()]
        cells.append([row["name"], *own, *predictions])
    return table_lines(cells) + [f"{row['name']} cannot run: {row['refusal']}." for row in rows if row["refusal"]]
