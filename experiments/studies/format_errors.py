"""The error of each format on each architecture, layer by layer, on a model's real inputs.

Run it with `python experiments/studies/format_errors.py`. It needs torch and transformers, and no GPU.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import numoe

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
# The opening of the King James Bible, which is in the public domain.
TEXT = (
    "In the beginning God created the heaven and the earth. And the earth was without form, and void; and darkness was "
    "upon the face of the deep. And the Spirit of God moved upon the face of the waters. And God said, Let there be "
    "light: and there was light. And God saw the light, that it was good: and God divided the light from the darkness."
)
FORMATS = ("bf16", "fp16", "fp8_block", "mxfp8", "mxfp4", "nvfp4")
ARCHITECTURES = ("sm_90", "sm_100", "sm_120")


def errors_of_layer(model, index):
    """By architecture and format: the median over tokens of the relative error against the file's own weights.

    A norm over all tokens would measure little but the first, whose output in some layers dwarfs the others'.
    """
    x = numoe.integrations.layer_inputs(model, TEXT, layer=index)
    exact = numoe.load(model, layer=index).oracle(x)
    errors = {arch: {} for arch in ARCHITECTURES}
    for format in FORMATS:
        layer = numoe.load(model, layer=index, format=format)
        for arch in ARCHITECTURES:
            y = layer(x, backend="emulate", arch=arch).double()
            errors[arch][format] = ((y - exact).norm(dim=1) / exact.norm(dim=1)).median().item()
    return errors


def plot(results, title, path):
    figure = Figure(figsize=(11, 4), layout="constrained")
    panels = figure.subplots(1, len(ARCHITECTURES), sharey=True)
    for axes, arch in zip(panels, ARCHITECTURES, strict=True):
        for format in FORMATS:
            axes.semilogy(
                list(results), [100 * errors[arch][format] for errors in results.values()], ".-", label=format
            )
        axes.set(title=arch, xlabel="layer")
        axes.grid(alpha=0.3, which="both")
    panels[0].set_ylabel("median token's relative error")
    panels[0].yaxis.set_major_formatter("{x:g}%")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(title)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--layers", type=int, nargs="+", default=range(0, 24, 3))
    parser.add_argument("--plot", type=Path, default=Path("format_errors.png"))
    arguments = parser.parse_args()

    results = {}
    for index in arguments.layers:
        results[index] = errors_of_layer(arguments.model, index)
        print(index, json.dumps(results[index]), flush=True)
    plot(results, f"{arguments.model}, emulated", arguments.plot)
    print("median over layers", *(f"{arch:>8}" for arch in ARCHITECTURES))
    for format in FORMATS:
        medians = (np.median([errors[arch][format] for errors in results.values()]) for arch in ARCHITECTURES)
        print(f"{format:18}", *(f"{median:8.2%}" for median in medians))


if __name__ == "__main__":
    main()
