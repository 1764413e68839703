"""`numoe tiles`: what each tactic, or any other tile, needs and is predicted to take. It needs no GPU."""

import argparse
import json
import re
import sys
from dataclasses import replace
from typing import Any

from emulate.accumulators import ARCHITECTURES
from emulate.checks import integer
from numoe.bench.cases import Shape
from numoe.cli.shapes import add_shape_arguments, describe, problem_of, shape_of
from numoe.tables import table_lines
from numoe.tactics import model
from numoe.tactics.footprint import FEWEST_STAGES, Sketch, operand_formats, why_too_large
from numoe.tactics.hardware import HARDWARE, Hardware
from numoe.tactics.tactic import Tactic, tactics_for

REPORT_VERSION = 1
_TILES = ["128x128x128", "128x128x256", "128x256x128", "256x128x128"]
_LONGEST_SIDE = 2**16

Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_arguments(parser)
    add = parser.add_argument
    add("--tokens", type=int, default=1024, metavar="T", help="default: %(default)s")
    add("--arch", choices=ARCHITECTURES, default="sm_90", help="default: %(default)s")
    add("--multiprocessors", type=int, metavar="N", help="default: those of the architecture's card in the heading")
    meaning = "other tiles, as tokens x weight rows x elements of K in a stage"
    add("--tile", nargs="+", action="extend", metavar="MxNxK", help=f"{meaning}; default: {' '.join(_TILES)}")
    add("--no-registers", action="store_true", help="do not compile the kernels to count their registers")
    add("--json", action="store_true", help="print the report as JSON")


def run(arguments: argparse.Namespace) -> int:
    shape, format, hardware = shape_of(arguments, [arguments.tokens]), arguments.format, HARDWARE[arguments.arch]
    if arguments.multiprocessors is not None:
        hardware = replace(hardware, multiprocessors=integer("--multiprocessors", arguments.multiprocessors, 1, 4096))
    sketches = [Sketch.of(hardware, format, *_sides(text)) for text in arguments.tile or _TILES]
    problem = problem_of(shape, format, arguments.tokens)
    tactics = list(tactics_for(hardware.arch, format).values())
    registers, no_registers = ({}, None) if arguments.no_registers else _registers(hardware.arch, format, tactics)
    report = {
        "version": REPORT_VERSION,
        "arch": hardware.arch,
        "card": hardware.card,
        "multiprocessors": hardware.multiprocessors,
        "shared_bytes": hardware.shared_bytes,
        "constants": "fitted" if format in hardware.fitted_formats else "estimated",
        "layer": describe(shape),
        "tokens": arguments.tokens,
        "format": format,
        "activations": str(operand_formats(hardware.arch, format)[0]),
        "choice": model.fastest(hardware, problem, *tactics).name if tactics else None,
        "tactics": [
            {"threads": tactic.tiling.threads, "resident": tactic.tiling.resident}
            | {"registers": registers.get(tactic.name)}
            | _row(hardware, shape, problem, tactic, tactic.tiling.stages)
            for tactic in tactics
        ],
        "tiles": [_sketch_row(hardware, shape, problem, sketch) for sketch in sketches],
    }
    print(json.dumps(report, indent=2) if arguments.json else _as_text(report, no_registers))
    return 0


def _sides(text: str) -> tuple[int, ...]:
    separator = "," if "," in text else "[xX*\u00d7]"  # Never both: 1,024x128 is not 1x24x128.
    if not (match := re.fullmatch(separator.join([r"(\d+)"] * 3), "".join(text.split()))):
        raise ValueError(f"--tile is {text!r}; it must be MxNxK, such as 128x256x128")
    return tuple(integer(f"a side of --tile {text}", int(side), 1, _LONGEST_SIDE) for side in match.groups())


def _row(hardware: Hardware, shape: Shape, problem: model.Problem, tactic: Tactic, stages: int) -> Row:
    tiling = tactic.tiling
    refusal = why_too_large(hardware, tiling.rows, tiling.columns, stages, tiling.shared_bytes)
    load = model.expected_load(problem, shape.experts / shape.global_experts)
    estimate = None if refusal else model.estimate(hardware, problem, tactic, load)
    return {
        "name": tactic.name,
        "rows": tiling.rows,
        "columns": tiling.columns,
        "stages": tiling.stages,
        "shared_bytes": tiling.shared_bytes,
        "waves": estimate and [round(waves, 2) for waves in estimate.waves],
        "wasted_rows": estimate and round(estimate.wasted_rows, 3),
        "predicted_us": estimate and round(estimate.us, 1),
        "refusal": refusal,
    }


def _sketch_row(hardware: Hardware, shape: Shape, problem: model.Problem, sketch: Sketch) -> Row:
    tiling: Any = sketch
    tactic = Tactic(f"{sketch.rows}x{sketch.columns}x{sketch.depth}", tiling)
    row = _row(hardware, shape, problem, tactic, max(sketch.stages, FEWEST_STAGES))
    return row | {"stage_bytes": sketch.stage_bytes, "stages_beside_results": sketch.stages_beside_results(hardware)}


def _registers(arch: str, format: str, tactics: list[Tactic]) -> tuple[dict[str, int], str | None]:
    """The most that a thread of each tactic's GEMMs starts with, or why that is not known."""
    from numoe.engine.devices import interpret_backend

    if not tactics:
        return {}, None
    try:
        interpret_backend(arch)
    except RuntimeError as error:
        return {}, str(error)
    from numoe.ops import catalog
    from ptx.runtime.assembler import assemble_with_log

    def count(tactic: Tactic) -> int:
        kernels = catalog.gemms_of(arch, format, tactic.tiling)
        logs = "".join(assemble_with_log(kernel.ptx, arch)[1] for kernel in kernels)
        return max(map(int, re.findall(r"[Uu]sed (\d+) registers", logs)))

    print("Counting registers, which compiles each kernel once; --no-registers skips it.", file=sys.stderr)
    return {tactic.name: count(tactic) for tactic in tactics}, None


def _as_text(report: Row, no_registers: str | None) -> str:
    basis = "constants fitted on that card" if report["constants"] == "fitted" else "estimated constants"
    lines = [
        "{layer}, T={tokens}; weights in {format}, tokens in {activations}".format(**report),
        "{arch}, as on the {card}: {multiprocessors} multiprocessors, ".format(**report)
        + f"{report['shared_bytes']:,} bytes of shared memory for a block",
        f"Times are predictions, not measurements, from {basis}. Waves are GEMM 1's and GEMM 2's.",
        "",
    ]
    if report["tactics"]:
        columns = {"tile": "{rows}x{columns}", "stages": "{stages}", "shared bytes": "{shared_bytes:,}"}
        columns |= {"threads": "{resident} x {threads}", "registers": "{registers}"}
        lines += [*_table("tactic", columns, report["tactics"]), f"The model chooses {report['choice']}."]
    else:
        lines.append("No kernel takes {format} on {arch}.".format(**report))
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
