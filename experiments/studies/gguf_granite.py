"""Converts Granite's MoE layers to GGUF, quantises them with llama.cpp, and holds each layer to a float64 reference.

    python experiments/studies/gguf_granite.py FOLDER [--quantizer PATH/llama-quantize]

The reference takes its weights from the `gguf` package's reader and decoders. Files that FOLDER has are used again.
"""

import argparse
import subprocess
from pathlib import Path

import gguf
import numpy as np

import numoe
from numoe.testing import synthetic_tokens

MODEL, LAYERS, TOP_K = "ibm-granite/granite-3.1-1b-a400m-instruct", 24, 8
PARTS = ("gate", "up", "down")
LIMIT = 1e-4


def convert(path, layers):
    """Only the MoE tensors, and the keys that `llama-quantize` insists on."""
    writer = gguf.GGUFWriter(path, "granitemoe", use_temp_file=True)
    for number in range(layers):
        layer = numoe.load(MODEL, layer=number)
        writer.add_tensor(f"blk.{number}.ffn_gate_inp.weight", layer.router_weight.astype(np.float32))
        for part in PARTS:
            data = np.ascontiguousarray(getattr(layer.experts, part).data).view(np.uint8)
            writer.add_tensor(f"blk.{number}.ffn_{part}_exps.weight", data, raw_dtype=gguf.GGMLQuantizationType.BF16)
    experts, width, hidden = layer.experts.gate.shape
    writer.add_block_count(layers)
    writer.add_context_length(4096)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(width)
    writer.add_head_count(16)
    writer.add_head_count_kv(8)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_logit_scale(6.0)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(TOP_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def reference(tensors, number, x):
    router, gate, up, down = (
        gguf.dequantize(tensor.data, tensor.tensor_type)
        for tensor in (
            tensors[f"blk.{number}.ffn_{name}.weight"] for name in ("gate_inp", *(f"{p}_exps" for p in PARTS))
        )
    )
    x = x.astype(np.float64)
    scores = np.exp(x @ router.T)
    scores[scores < np.sort(scores)[:, [-TOP_K]]] = 0
    scores /= scores.sum(axis=1, keepdims=True)
    y = np.zeros_like(x)
    for expert in range(len(router)):
        gates = x @ gate[expert].T
        y += scores[:, [expert]] * ((gates / (1 + np.exp(-gates)) * (x @ up[expert].T)) @ down[expert].T)
    return y


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--quantizer", default="llama-quantize")
    parser.add_argument("--layers", type=int, default=LAYERS, help="only so many, from the first on")
    parser.add_argument("--recipes", nargs="+", default=("Q3_K_M", "Q4_K_M"))
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    original, worst = arguments.folder / f"granite-{arguments.layers}-BF16.gguf", 0.0
    if not original.exists():
        convert(original, arguments.layers)
    for recipe in arguments.recipes:
        path = arguments.folder / f"granite-{arguments.layers}-{recipe}.gguf"
        if not path.exists():
            subprocess.run([arguments.quantizer, original, path, recipe], check=True, stdout=subprocess.DEVNULL)
        tensors, errors, mixes = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}, [], set()
        for number in range(arguments.layers):
            layer, x = numoe.load(path, layer=number), synthetic_tokens(16, 1024, seed=number, dtype=np.float32)
            exact = reference(tensors, number, x)
            errors.append(np.abs(layer(x) - exact).max() / np.abs(exact).max())
            mixes.add("/".join(str(getattr(layer.experts, part).format) for part in PARTS))
        print(f"{recipe}: {', '.join(sorted(mixes))}; the largest error is {max(errors):.1e} of the largest output")
        worst = max(worst, *errors)
    return not worst <= LIMIT


if __name__ == "__main__":
    raise SystemExit(main())
