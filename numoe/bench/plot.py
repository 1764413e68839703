"""A run as a picture: for each shape, every layer's time as a multiple of the floor."""

import io
import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

from numoe.bench.results import Row, Run
from numoe.outputs import PLOT

_STYLES = {
    "numoe": {"label": "numoe", "color": "#0072B2", "marker": "o", "linewidth": 2.5, "zorder": 3},
    "deepgemm": {"label": "DeepGEMM", "color": "#D55E00", "marker": "s"},
    "vllm": {"label": "vLLM", "color": "#009E73", "marker": "^"},
    "torch": {"label": "torch's grouped_mm, bf16", "color": "#888888", "marker": "D"},
    "per_expert": {"label": "one expert at a time", "color": "#CC79A7", "marker": "v"},
}


def draw(run: Run, path: Path) -> None:
    """The file's suffix chooses its format."""
    shapes = list(dict.fromkeys(row.case.shape for row in run.rows))
    figure = Figure(figsize=(max(4.6 * len(shapes), 7), 4.2), layout="constrained")
    panels = figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0]
    for axes, shape in zip(panels, shapes, strict=True):
        rows = sorted((row for row in run.rows if row.case.shape == shape), key=lambda row: row.case.tokens)
        _draw_shape(axes, rows, run.peers)
        axes.set_title(f"{shape.name}: {shape.experts} experts, H {shape.hidden}, I {shape.width}", fontsize="medium")
    panels[0].set_ylabel("time / floor (lower is faster)")
    figure.suptitle(run.title(run.rows[0].case), parse_math=False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:], dpi=150)
    PLOT.write(path, picture.getvalue())


def _draw_shape(axes: Axes, rows: list[Row], peers: list[str]) -> None:
    tokens = [row.case.tokens for row in rows]
    for name in ("numoe", *peers):
        times = [row.time_us if name == "numoe" else row.peer_us(name) for row in rows]
        ratios = [t / row.floor_us if t and row.floor_us else math.nan for t, row in zip(times, rows, strict=True)]
        axes.plot(tokens, ratios, markersize=5, **_STYLES[name])  # type: ignore[arg-type]
    axes.axhline(1, color="black", linestyle=":", linewidth=1, label="floor")
    axes.set(xscale="log", yscale="log", xlabel="tokens")
    axes.set_xticks(tokens, labels=[str(count) for count in tokens], rotation=0 if len(tokens) < 7 else 60)
    axes.yaxis.set_major_locator(LogLocator(base=2, subs=(1, 1.5)))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_minor_locator(NullLocator())
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
