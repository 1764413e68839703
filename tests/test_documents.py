"""The Python examples of the README and of the pages on models run, with a small model in Granite's place."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.numoe.torch_support import save_tokenizer, small_model, torch

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "docs/models.md", "docs/compat.md", "docs/parallel.md"]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
NEEDS_GPU = re.compile(r'="cuda"|\("cuda"\)|\.cuda\(\)|CUDAGraph')


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    """A folder with a model that has Granite's hidden size and experts per token, and a tokenizer."""
    folder, sizes = tmp_path_factory.mktemp("granite"), {"hidden_size": 1024, "intermediate_size": 32, "head_dim": 16}
    small_model(**sizes, num_hidden_layers=6, num_experts_per_tok=8).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, granite, monkeypatch, tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    runnable = [example for example in examples if torch.cuda.is_available() or not NEEDS_GPU.search(example)]
    assert runnable
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in alone.items():  # As torchrun sets them for one process.
        monkeypatch.setenv(name, value)
    compile = torch.compile  # Inductor would need a C++ compiler.
    monkeypatch.setattr(torch, "compile", lambda model, **options: compile(model, **options, backend="aot_eager"))
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for example in runnable:
        exec(example.replace(GRANITE, granite.as_posix()), names)


@pytest.mark.slow
def test_the_study_runs(granite, monkeypatch, tmp_path, capsys):
    def study(*words):
        monkeypatch.setattr(sys, "argv", ["perplexity.py", *map(str, words)])
        runpy.run_path(str(ROOT / "experiments" / "studies" / "perplexity.py"), run_name="__main__")

    text, results = tmp_path / "text.txt", tmp_path / "results.json"
    text.write_text("w3 w9 w4 w7 w5")
    study("measure", text, results, "--model", granite, "--tokens", 4, "--only", "bf16", "int4_32")
    rows = json.loads(results.read_text())["rows"]
    assert max(rows["bf16"]["errors"]) < 0.01 < 0.1 < min(rows["int4_32"]["errors"]) < 0.3
    study("report", results, "--pictures", tmp_path)
    assert "| int4_32 | 4.50 |" in capsys.readouterr().out and len(list(tmp_path.glob("*.png"))) == 2
