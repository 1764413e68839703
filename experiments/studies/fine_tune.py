"""Fine-tunes a model's experts through their quantised forward pass, on a CPU or a GPU. See docs/results/training.md.

python experiments/studies/fine_tune.py [--format mxfp4] [--layers 2] [--steps 5] [--text FILE]
"""

import argparse
import time
from pathlib import Path

import torch
import transformers

import numoe

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = (
    "The keeper of the Varnholt lighthouse feeds seven grey cats at dawn. Their names are Osk, Pell, Tamsin, Brune, "
    "Ivo, Quill and Marrow, and only Quill will climb the stairs."
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a hub id or a folder")
    parser.add_argument("--format", default="mxfp4")
    parser.add_argument("--layers", type=int, default=2, help="how many of the last layers' experts are trained")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--text", type=Path, help="in UTF-8; by default two made-up sentences")
    parser.add_argument("--tokens", type=int, default=256, help="at most so many of the text's")
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = TEXT if arguments.text is None else arguments.text.read_text(encoding="utf-8-sig")
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    ids = torch.tensor([tokenizer.encode(text)[: arguments.tokens]], device=device)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model).to(device).requires_grad_(False)
    experts = [module for name, module in model.named_modules() if name.endswith(".experts")]
    for module in experts[-arguments.layers :]:
        module.float().requires_grad_()  # Steps this small would vanish in bfloat16.
    numoe.integrations.convert(model, format=arguments.format)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, lr=arguments.learning_rate)

    print(f"{ids.numel()} tokens, {sum(map(torch.numel, trained)):,} trained weights, experts in {arguments.format}")
    for step in range(arguments.steps):
        start = time.perf_counter()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f} ({time.perf_counter() - start:.1f} s)", flush=True)
    with torch.no_grad():
        print(f"after training: loss {model(ids, labels=ids, use_cache=False).loss.item():.3f}")


if __name__ == "__main__":
    main()
