"""Times a decoding step of a model of Granite 3.1 1B-A400M's shape, with numoe's experts and with transformers' own.

    python experiments/benchmarks/decode_granite.py [--modes eager graph compiled] [--batch 1 32] [--layers 24]

The weights are random, in bfloat16. "graph" replays the eager step as a CUDA graph. "compiled" is torch.compile with
fullgraph=True and mode="reduce-overhead"; its compile time grows with --layers.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import transformers

import numoe

PROMPT_TOKENS, WARM_STEPS, STEPS, ROUNDS = 16, 3, 6, 3


def granite(layers: int, device: str) -> torch.nn.Module:
    sizes = {"hidden_size": 1024, "intermediate_size": 512, "num_local_experts": 32, "num_experts_per_tok": 8}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 49155, "num_hidden_layers": layers}
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.GraniteMoeConfig(**sizes, tie_word_embeddings=True)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def decoder(model: torch.nn.Module, batch: int, mode: str) -> tuple[Callable[[], object], torch.Tensor]:
    """A function that decodes one more token for each sequence, and the logits that follow the prompt."""
    prompt = torch.randint(49155, (batch, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0)).to(model.device)
    cache = transformers.StaticCache(model.config, max_cache_len=64)
    logits = model(prompt, past_key_values=cache, logits_to_keep=1).logits
    token = logits.argmax(dim=2)

    def next_token(token: torch.Tensor) -> torch.Tensor:
        return model(token, past_key_values=cache).logits.argmax(dim=2)

    if mode == "compiled":
        torch.compiler.reset()
        next_token = torch.compile(next_token, fullgraph=True, mode="reduce-overhead")

    def step() -> torch.Tensor:
        return token.copy_(next_token(token))

    return numoe.bench.capture(step).graph.replay if mode == "graph" else step, logits


def milliseconds(step: Callable[[], object], steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        step()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / steps


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--modes", nargs="+", choices=["eager", "graph", "compiled"], default=["eager", "graph"])
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--layers", type=int, default=24)
    arguments = parser.parse_args()

    numoe.integrations.register_transformers()
    on_gpu = torch.cuda.is_available()
    model = granite(arguments.layers, "cuda" if on_gpu else "cpu")
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, torch {torch.__version__}, {arguments.layers} layers")
    print(f"{'mode':9}{'batch':>5}  {'experts':12}{'ms a step':>9}  logits from numoe's")
    for mode in arguments.modes:
        for batch in arguments.batch:
            ours = None
            # transformers' loop over the experts waits for the GPU, so it cannot be captured.
            for name in ["numoe", "batched_mm", "grouped_mm", *["eager"] * (mode == "eager")]:
                model.set_experts_implementation(name)
                try:
                    step, logits = decoder(model, batch, mode)
                    milliseconds(step, WARM_STEPS)
                    median = statistics.median(milliseconds(step, STEPS) for _ in range(ROUNDS))
                except Exception as error:
                    print(f"{mode:9}{batch:5}  {name:12}failed: {error!r:.600}", flush=True)
                    continue
                ours = logits.float() if name == "numoe" else ours
                distance = "" if ours is None else f"{(logits - ours).norm() / ours.norm():.1%}"
                print(f"{mode:9}{batch:5}  {name:12}{median:9.3f}  {distance}", flush=True)


if __name__ == "__main__":
    main()
