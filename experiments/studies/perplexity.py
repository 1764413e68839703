"""A model's perplexity on a text with its experts in each format, and where the error arises.

See docs/results/accuracy.md.

python experiments/studies/perplexity.py measure text.txt results.json [--tokens 256] [--only nvfp4 int4_32]
python experiments/studies/perplexity.py report results.json [--pictures FOLDER]
"""

import argparse
import json
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import numoe

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
VERSION = 1
SETTINGS: dict[str, dict[str, Any]] = {
    **{name: {"format": name} for name in ("bf16", "fp16", "fp8_block", "mxfp8", "mxfp4", "nvfp4")},
    "int4_32": {"format": numoe.Format("int4", block=(1, 32), scale="fp16")},
    "e2m3_64": {"format": numoe.Format("e2m3", block=(1, 64), scale="e8m0")},
}


def in_float32(experts: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    y = torch.zeros(x.shape, device=x.device)
    for expert in ids.unique():
        token, slot = torch.where(ids == expert)
        gate, up = (x[token].float() @ experts.gate_up_proj[expert].float().T).chunk(2, dim=1)
        outputs = (torch.nn.functional.silu(gate) * up) @ experts.down_proj[expert].float().T
        y.index_add_(0, token, outputs * weights[token, slot, None])
    return y


def predict(model: Any, ids: torch.Tensor) -> tuple[torch.Tensor, list[float]]:
    """The log-probabilities of each next token, and each layer's error: the median over tokens of the distance of its
    experts' output from that of the unquantised ones in float32, on the same inputs."""
    errors = []

    def compare(experts: Any, inputs: tuple[torch.Tensor, ...], y: torch.Tensor) -> None:
        exact = in_float32(experts, *inputs)
        errors.append(float(((y - exact).norm(dim=1) / exact.norm(dim=1)).median()))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(".experts"):
                hooks.enter_context(module.register_forward_hook(compare))
        return model(ids[None], use_cache=False).logits[0, :-1].float().log_softmax(dim=1), errors


@torch.no_grad()
def measure(arguments: argparse.Namespace) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    ids = torch.tensor(tokenizer.encode(arguments.text.read_text(encoding="utf-8-sig")))
    if not 2 <= arguments.tokens <= len(ids):
        raise SystemExit(f"--tokens is {arguments.tokens}; it must be from 2 to the text's {len(ids)}")
    ids, model = ids[: arguments.tokens], transformers.AutoModelForCausalLM.from_pretrained(arguments.model).eval()
    results = {"version": VERSION, "model": arguments.model, "tokens": len(ids), "rows": {}}
    for name in ["transformers", *arguments.only]:
        start = time.process_time()
        if name == "transformers":
            predicted, errors = own, _ = predict(model, ids)
        else:
            with numoe.integrations.convert(model, **SETTINGS[name]):
                predicted, errors = predict(model, ids)
        results["rows"][name] = row = {
            "perplexity": float(torch.nn.functional.nll_loss(predicted, ids[1:]).exp()),
            "divergence": float(torch.nn.functional.kl_div(predicted, own, log_target=True, reduction="batchmean")),
            "same_choice": float((predicted.argmax(dim=1) == own.argmax(dim=1)).float().mean()),
            "cpu_seconds": round(time.process_time() - start, 1),
            "errors": [float(f"{error:.4g}") for error in errors],
        }
        print(f"{name}: perplexity {row['perplexity']:.3f} ({row['cpu_seconds']} CPU seconds)", flush=True)
        arguments.results.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


def bits_per_weight(name: str) -> float:
    """Scales included."""
    ones = np.ones((1, 128, 128), np.float32)
    experts = numoe.Experts.from_dense(ones, ones, ones, format="bf16", backend="emulate")
    layer, format = numoe.MoELayer(ones[0, :1], numoe.Routing(top_k=1), experts), SETTINGS[name]["format"]
    return numoe.compare(layer, ones[0, :1], [format], backend="emulate")[0]["bits_per_weight"]


def report(arguments: argparse.Namespace) -> None:
    results = json.loads(arguments.results.read_bytes())
    rows = results["rows"]
    bits = {name: bits_per_weight(name) if name in SETTINGS else 16 for name in rows}
    print("| Experts | Bits | Perplexity | Divergence | Same choice | Layer error |\n|---|---|---|---|---|---|")
    for name, row in rows.items():
        figures = "{perplexity:.2f} | {divergence:.4f} | {same_choice:.1%}".format(**row)
        print(f"| {name} | {bits[name]:.2f} | {figures} | {np.mean(row['errors']):.2%} |")
    if arguments.pictures:
        del rows["transformers"]
        arguments.pictures.mkdir(parents=True, exist_ok=True)
        for file, figure in {"error_by_layer": by_layer(rows), "error_by_bits": by_bits(rows, bits)}.items():
            figure.suptitle(f"{results['model']}, {results['tokens']} tokens", parse_math=False, fontsize="medium")
            figure.savefig(arguments.pictures / f"{file}.png", dpi=110)


def by_layer(rows: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, row in rows.items():
        axes.plot(row["errors"], marker=".", label=name)
    axes.set(xlabel="layer", ylabel="error of the experts' output", yscale="log")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    figure.legend(loc="outside right center", frameon=False)
    return figure


def by_bits(rows: dict[str, Any], bits: dict[str, float]) -> Figure:
    figure = Figure(figsize=(9, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, row in rows.items():
        left.scatter(bits[name], np.mean(row["errors"]), label=name)
        right.scatter(bits[name], row["divergence"])
    left.set(xlabel="bits per weight", ylabel="error of the experts' output, mean of layers", yscale="log")
    left.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    right.set(xlabel="bits per weight", ylabel="divergence of the next token, nats", yscale="log")
    figure.legend(loc="outside right center", frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    measuring, reporting = commands.add_parser("measure"), commands.add_parser("report")
    measuring.add_argument("text", type=Path, help="in UTF-8")
    measuring.add_argument("--model", default=MODEL, help="a hub id or a folder, with SiLU experts")
    measuring.add_argument("--tokens", type=int, default=256)
    measuring.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    reporting.add_argument("--pictures", type=Path, metavar="FOLDER")
    for command, function in ((measuring, measure), (reporting, report)):
        command.add_argument("results", type=Path)
        command.set_defaults(run=function)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
