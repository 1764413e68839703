"""The examples of docs/research.md on a small model, `numoe run --prompt`, and the scripts that the page names."""

import json
import re
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import numoe
from numoe.cli import main
from numoe.testing.bits import digest

ROOT = Path(__file__).parents[3]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "research.md").read_text(encoding="utf-8"), re.DOTALL)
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


@pytest.fixture
def printed(model, capsys):
    def run(*examples):
        exec("\n".join(examples).replace(GRANITE, model), {})
        return capsys.readouterr().out.splitlines()

    return run


def percentages(line):
    return [float(number) for number in re.findall(r"([\d.]+)%", line)]


def test_each_of_the_four_experiments_takes_at_most_ten_lines():
    assert [len(example.splitlines()) <= 10 for example in EXAMPLES[:4]] == [True] * 4


def test_int4(printed):
    _, fp8, mxfp4, int4 = printed(EXAMPLES[0])
    assert 3 < percentages(fp8)[0] < percentages(int4)[0] < percentages(mxfp4)[0] < 30
    assert "4.50" in int4 and "sums by float32 FMAs" in int4


def test_a_16_bit_accumulator(printed):
    _, row = printed(EXAMPLES[1])
    error, weights, _, sums = percentages(row)
    assert "e5m10" in row and weights < 0.01 and 0.2 < sums == pytest.approx(error, rel=0.2)


def test_a_clamped_activation(printed):
    (loose,), (tight,) = printed(EXAMPLES[2]), printed(EXAMPLES[2].replace("7.0", "0.1"))
    assert 1 < float(loose.split()[1]) != float(tight.split()[1])


def test_fp4_in_the_last_layers(printed):
    before, after = (float(line.split()[1]) for line in printed(EXAMPLES[3]))
    assert before != after == pytest.approx(before, rel=0.3)


def test_the_other_examples_go_on_from_the_second(printed):
    rows = printed(EXAMPLES[1], *EXAMPLES[4:])[3:]
    assert len(rows) == 6 and all(5 < percentages(row)[0] < 100 for row in rows)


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
