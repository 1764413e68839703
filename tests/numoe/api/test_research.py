"""`numoe run --prompt` and the studies, on a small model."""

import json
import runpy
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import numoe
from numoe.cli import main
from numoe.testing.bits import digest
from tests.docs.stand_ins import save_granite

ROOT = Path(__file__).parents[3]
PROMPT = "In the beginning was the Word"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The folder of a small Granite with a tokenizer."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    from tests.numoe.torch_support import small_model

    folder = tmp_path_factory.mktemp("granite")
    small_model(num_hidden_layers=6).save_pretrained(folder)
    words = {word: index for index, word in enumerate(dict.fromkeys(["?", *PROMPT.split()]))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder.as_posix()


def test_run_takes_a_prompt(model, capsys):
    assert main(["run", "--json", "--prompt", PROMPT, "--layer", "2", "--format", "nvfp4", model]) == 0
    report, x = json.loads(capsys.readouterr().out), numoe.integrations.layer_inputs(model, PROMPT, layer=2)
    assert (report["tokens"], report["input"]) == (6, "the prompt")
    assert report["digest"] == digest(numoe.load(model, layer=2, format="nvfp4")(x, backend="emulate"))


def test_the_study_of_formats(model, tmp_path):
    study = runpy.run_path(ROOT / "experiments" / "studies" / "format_errors.py")
    errors = study["errors_of_layer"](model, 1)
    assert errors["sm_100"] == errors["sm_120"]
    assert errors["sm_90"]["bf16"] < errors["sm_90"]["nvfp4"] < errors["sm_100"]["nvfp4"] < 0.4
    study["plot"]({1: errors}, "small", tmp_path / "errors.png")
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_study_of_perplexity(monkeypatch, tmp_path, capsys):
    def study(*words):
        monkeypatch.setattr(sys, "argv", ["perplexity.py", *map(str, words)])
        runpy.run_path(str(ROOT / "experiments" / "studies" / "perplexity.py"), run_name="__main__")

    granite = save_granite(tmp_path / "granite")
    text, results = tmp_path / "text.txt", tmp_path / "results.json"
    text.write_text("w3 w9 w4 w7 w5")
    study("measure", text, results, "--model", granite, "--tokens", 4, "--only", "bf16", "int4_32")
    rows = json.loads(results.read_text())["rows"]
    assert max(rows["bf16"]["errors"]) < 0.01 < 0.1 < min(rows["int4_32"]["errors"]) < 0.3
    study("report", results, "--pictures", tmp_path)
    assert "| int4_32 | 4.50 |" in capsys.readouterr().out and len(list(tmp_path.glob("*.png"))) == 2


@pytest.fixture(scope="module")
def own_kernel():
    pytest.importorskip("numba_cuda")
    return runpy.run_path(ROOT / "experiments" / "studies" / "own_kernel.py")


def test_your_own_kernel(own_kernel, capsys):
    assert own_kernel["main"]() == 0
    assert "the stages with my scatter: the layer's bits" in capsys.readouterr().out


def test_the_fuzzer_would_catch_a_fault_in_your_own_kernel(own_kernel):
    def unsigned(rows, positions, weights, dtype):
        return own_kernel["my_scatter"](np.abs(rows), positions, weights, dtype=dtype)

    assert not own_kernel["fuzz"](partial(own_kernel["by_stages"], scatter=unsigned)).ok
