"""Fits the tile model to recorded timings, and scores its choices against simpler rules. Needs no GPU.

python -m tests.numoe.tactics.fit_model --fit --picture tile_choice.png
"""

import argparse
import json
import math
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from numoe.bench.cases import STANDARD_TOKENS, Shape
from numoe.cli.shapes import problem_of
from numoe.tactics import model
from numoe.tactics.hardware import Costs, Hardware, typical_hardware
from numoe.tactics.table import GemmKernels, entries
from numoe.tactics.tiles import Tactic

RECORDED = Path(__file__).with_name("timings") / "h100.jsonl"
CONTENDER = 1.4  # Only timings within this factor of a case's best are fitted: the others decide nothing.
_TILE_COLORS = {
    "narrow8": "#56B4E9",
    "narrow16": "#E69F00",
    "narrow32": "#009E73",
    "wide": "#0072B2",
}
_RULE_STYLES = {
    "fixed thresholds": {"color": "#D55E00", "marker": "s", "markersize": 4, "linewidth": 1},
    "mean count": {"color": "#999999", "linewidth": 4, "alpha": 0.7},
    "Poisson count": {"color": "black", "marker": ".", "linewidth": 1},
}


def kernels_named(name: str) -> GemmKernels:
    return next(kernels for kernels in entries("sm_90") if kernels.name == name)


@dataclass
class Case:
    series: str
    shape: Shape
    fitted: bool
    format: str
    tokens: int
    routing: str
    us: dict[str, float]
    rows: list[int]
    swept: tuple[str, ...]  # The tactics that there were when it was timed.

    @cached_property
    def problem(self) -> model.Problem:
        return problem_of(self.shape, kernels_named(self.format), self.tokens)

    @cached_property
    def true_load(self) -> model.Load:
        """What the host could know only by waiting for the GPU."""
        row_tiles = cache(lambda tile_rows: sum(math.ceil(rows / tile_rows) for rows in self.rows))
        return model.Load(sum(self.rows), sum(map(bool, self.rows)), row_tiles)

    @property
    def tactics(self) -> dict[str, Tactic]:
        return {name: tactic for name, tactic in self.problem.kernels.tactics.items() if name in self.swept}

    def loss(self, name: str) -> float:
        """How much longer a tactic took than the best. One too hopeless to be timed loses without bound."""
        return self.us.get(name, math.inf) / min(self.us.values()) - 1


def read(path: Path) -> tuple[dict, list[Case]]:
    header, *records = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    swept = tuple(header["tilings"])
    return header, [Case(**record | {"shape": Shape(**record["shape"])}, swept=swept) for record in records]


def errors(hardware: Hardware, cases: list[Case]) -> list[np.ndarray]:
    """For each case, the log of predicted over measured time of each contender."""
    return [
        np.log(
            [
                model.estimate(hardware, case.problem, case.tactics[name], case.true_load).us / us
                for name, us in case.us.items()
                if case.loss(name) < CONTENDER - 1
            ]
        )
        for case in cases
    ]


def fit(hardware: Hardware, cases: list[Case], steps: int = 15) -> Hardware:
    """Damped Gauss-Newton on the costs' logs. An error that all of a case's tactics share counts less."""

    def with_costs(logs: np.ndarray) -> Hardware:
        return replace(hardware, costs=Costs(*map(float, np.exp(logs))))

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.concatenate([error - 0.5 * error.mean() for error in errors(with_costs(logs), cases)])

    logs = np.log(astuple(hardware.costs))
    for _ in range(steps):
        here = residuals(logs)
        slopes = np.stack([(residuals(logs + step) - here) / 0.01 for step in 0.01 * np.eye(len(logs))], axis=1)
        weighted = slopes.T / np.hypot(1, here / 0.02)  # Large errors count by their size, not its square.
        logs -= np.linalg.solve(weighted @ slopes + 0.002 * np.eye(len(logs)), weighted @ here)
    return with_costs(logs)


def thresholds(case: Case) -> str:
    """The smallest tile that holds the mean count."""
    mean = case.problem.slots / case.problem.experts
    if case.problem.slots <= 16:
        return "unsorted"
    return next((f"narrow{rows}" for rows in (16, 32) if mean <= rows), "wide")


def mean_load(case: Case) -> model.Load:
    slots, active = case.problem.slots, min(case.problem.slots, case.problem.experts)
    return model.Load(slots, active, lambda tile_rows: active * math.ceil(slots / active / tile_rows))


def rules(hardware: Hardware) -> dict[str, Callable[[Case], str]]:
    def cheapest(case: Case, load: model.Load) -> str:
        return min(case.tactics.values(), key=lambda t: model.estimate(hardware, case.problem, t, load).us).name

    return {
        "fixed thresholds": thresholds,
        "mean count": lambda case: cheapest(case, mean_load(case)),
        "Poisson count": lambda case: model.fastest(hardware, case.problem, *case.tactics.values()).name,
        "true count": lambda case: cheapest(case, case.true_load),
    }


def groups(cases: list[Case]) -> dict[str, list[Case]]:
    swept = [case for case in cases if case.series == "tokens"]
    standard = [case for case in swept if case.fitted and case.format == "fp8_block" and case.tokens in STANDARD_TOKENS]
    found = {"standard cases": standard, "fitted shapes": [case for case in swept if case.fitted]}
    for case in cases:
        if case.series == "routing":
            found.setdefault(f"{case.routing} routing", []).append(case)
        elif not case.fitted:
            found.setdefault(f"held out, {case.format}", []).append(case)
    return {title: group for title, group in sorted(found.items()) if group}


def report(hardware: Hardware, cases: list[Case]) -> None:
    choosers = rules(hardware)
    print("Loss against the best forced tactic, mean / worst")
    print(f"{'':28}", *(f"{name:>17}" for name in choosers), sep="")
    for title, group in groups(cases).items():
        losses = ([case.loss(rule(case)) for case in group] for rule in choosers.values())
        print(f"{title:23}{len(group):5}", *(f"{np.mean(each):9.1%} /{max(each):6.1%}" for each in losses), sep="")
    for fitted in {case.fitted for case in cases}:
        sizes = np.expm1(np.abs(np.concatenate(errors(hardware, [case for case in cases if case.fitted == fitted]))))
        title = "fitted" if fitted else "held-out"
        print(f"Error of the time, given the true count, on {title} shapes: {sizes.mean():.1%} / {sizes.max():.1%}")


def draw(gpu: str, hardware: Hardware, cases: list[Case], shape: str, path: Path) -> None:
    """Above, each forced tile's time. Below, what each rule loses against the best of them."""
    figure = Figure(figsize=(11, 6.4), layout="constrained")
    panels = figure.subplots(2, 3, sharex=True, sharey="row", height_ratios=(3, 2))
    studied = [case for case in cases if case.series == "routing" and case.shape.name == shape]
    for routing, times, losses in zip(("even", "multinomial", "skewed"), *panels, strict=True):
        series = [case for case in studied if case.routing == routing]
        means = [case.problem.slots / case.problem.experts for case in series]
        for name, color in _TILE_COLORS.items():
            times.plot(means, [case.us.get(name, math.nan) for case in series], ".-", color=color, label=name)
        for name, rule in rules(hardware).items():
            if name in _RULE_STYLES:
                losses.plot(means, [100 * case.loss(rule(case)) for case in series], label=name, **_RULE_STYLES[name])
        times.set(title=f"{routing} routing", xscale="log")
        losses.set_xticks(ticks := [4, 8, 16, 32, 64, 128, 256], labels=map(str, ticks))
        losses.set_xlabel("mean rows per expert")
        losses.minorticks_off()
    for axes, label in zip(panels[:, 0], ("layer time, us", "loss against the best tile, %"), strict=True):
        axes.set_ylabel(label)
        axes.legend(frameon=False)
    for axes in panels.flat:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Forced tiles and three ways to choose one: {shape} in fp8_block on an {gpu}", parse_math=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path, nargs="?", default=RECORDED)
    parser.add_argument("--fit", action="store_true", help="fit the constants anew, in place of hardware.py's")
    parser.add_argument("--picture", type=Path, help="draw the routing study here")
    parser.add_argument("--shape", default="granite", choices=("granite", "qwen3"), help="the one to draw")
    arguments = parser.parse_args()
    header, cases = read(arguments.timings)
    hardware = replace(typical_hardware("sm_90"), multiprocessors=header["multiprocessors"])
    if arguments.fit:
        hardware = fit(hardware, [case for case in cases if case.fitted])
    print("Costs:", ", ".join(f"{name}={value:.3g}" for name, value in asdict(hardware.costs).items()))
    report(hardware, cases)
    if arguments.picture:
        draw(header["gpu"], hardware, cases, arguments.shape, arguments.picture)


if __name__ == "__main__":
    main()
