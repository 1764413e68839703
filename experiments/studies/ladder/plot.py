"""Draws the timings of measure.py. Needs no GPU.

python experiments/studies/ladder/plot.py experiments/studies/ladder/h100.jsonl ladder.png
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

header, *records = map(json.loads, Path(sys.argv[1]).read_text(encoding="utf-8").splitlines())
steps = [record for record in records if "step" in record]
names, counts = (list(dict.fromkeys(record[key] for record in steps)) for key in ("step", "tokens"))

figure = Figure(figsize=(11, 4), layout="constrained")
for axes, tokens in zip(figure.subplots(1, len(counts), sharey=True), counts, strict=True):
    times = {record["step"]: record["us"] for record in steps if record["tokens"] == tokens}
    colors = ["#D55E00" if "dead end" in name else "#999999" if "torch" in name else "#0072B2" for name in times]
    bars = axes.barh([names.index(name) for name in times], list(times.values()), color=colors, log=True)
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.set(title=f"T={tokens}", xlabel="microseconds", xlim=(10, 6 * max(times.values())))
    axes.set_yticks(range(len(names)), labels=names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
figure.suptitle(f"From a torch loop to the fused layer: {header['shape']} on an {header['gpu']}", parse_math=False)
figure.savefig(sys.argv[2], dpi=110)
