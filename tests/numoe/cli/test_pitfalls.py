"""`numoe pitfalls`, and what each lesson finds."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from matplotlib.image import imread

from numoe.cli import main
from numoe.cli.pitfalls import run_lesson
from numoe.testing import faults

ROOT = Path(__file__).parents[3]
NAMES = ["basics", *faults.__all__, "promotion", "block_and_scale"]
SMALLEST_CASES = {
    "fused_scale_layout": ["tokens=129, width=256"],
    "tile_scale_mismatch": [r"tokens=1, hidden=(256, width=128|128, width=384)"],  # Neither shrinks to the other.
    "stale_padding": [r"token_counts=\[3, 1\]"],
    "per_tensor_requant": ["tokens=2, first_token_times=256"],
    "unsupported_scale_mode": ["tokens=1, percent_above_power_of_two=1"],
    "ragged_groups": [r"group_sizes=\[1\]", r"group_sizes=\[0, 16\]"],
    "graph_alignment": ["tokens=1, rerouted=0, graph=True", "tokens=256, rerouted=1, graph=True"],
}


@pytest.fixture
def learn(tmp_path, monkeypatch):
    """Runs a lesson in an empty folder, sees that it drew something, and returns its variables."""
    monkeypatch.chdir(tmp_path)

    def run(name, *options):
        variables = run_lesson(name, list(options))
        assert imread(f"{NAMES.index(name)}_{name}.png").std() > 0.05
        return variables

    return run


@pytest.mark.parametrize("name", faults.__all__)
def test_a_fault_passes_its_first_test_is_shrunk_and_is_fixed(name, learn, capsys):
    learn(name)
    _, *parts = re.split(r"\n(.+)\n-{7,}\n", capsys.readouterr().out)
    code, friendly, smallest, damage, fix = parts[1::2]

    def verdicts(text):
        return set(re.findall(r"^(PASS|FAIL)  ", text, re.MULTILINE))

    assert "def " in code and "def " in fix
    assert [verdicts(text) for text in (friendly, smallest, fix)] == [{"PASS"}, {"FAIL"}, {"PASS"}]
    assert "PASS" not in verdicts(damage)
    for case in SMALLEST_CASES[name]:
        assert re.search(f"FAIL  {case}:", smallest)


def test_basics(learn):
    found = learn("basics")
    assert found["saturated"].tolist() == [[288, 448, 448, 448]]
    assert not found["bare"].any()
    assert found["per_tensor"][-1] == 1 and found["per_block"][-1] < 0.06
    assert np.isnan(found["naive"]).all() and not found["floored"].dequantize().any()
    assert found["multiplied"] < 0.03 and found["divided"] > 1000


def test_promotion_keeps_hoppers_error_from_growing_with_k(learn):
    found = learn("promotion")
    assert (found["hopper"], found["blackwell"]) == (2**14, 2**14 + 4096)
    for signs in found["operands"]:
        never, promoted = (found["errors"][signs, f"sm_90, {how}"] for how in ("never promoted", "every 128"))
        assert never[-1] > 20 * never[0]
        assert promoted[-1] < 1.2 * promoted[0]


def test_block_size_matters_more_to_integers_than_to_e4m3(learn):
    errors = learn("block_and_scale")["errors"]
    e4m3, int8 = (errors[e, "float32", (128, 128)][0] / errors[e, "float32", (1, 32)][0] for e in ("e4m3", "int8"))
    assert 1 < e4m3 < 1.3 < 3 < int8


@pytest.mark.parametrize(("name", "variable"), [("promotion", "weights"), ("block_and_scale", "dense")])
def test_a_models_weights_replace_the_seeded_ones(name, variable, learn, tmp_path):
    save_file = pytest.importorskip("safetensors.numpy").save_file
    config = {"model_type": "granitemoe", "num_hidden_layers": 2, "num_local_experts": 2, "num_experts_per_tok": 1}
    (tmp_path / "config.json").write_text(json.dumps(config | {"hidden_size": 96, "intermediate_size": 32}))
    shapes = {"router.layer": (2, 96), "input_linear": (2, 64, 96), "output_linear": (2, 96, 32)}
    rng = np.random.default_rng(0)
    tensors = {part: rng.standard_normal(shape).astype(ml_dtypes.bfloat16) for part, shape in shapes.items()}
    named = {f"model.layers.1.block_sparse_moe.{part}.weight": tensor for part, tensor in tensors.items()}
    save_file(named, tmp_path / "model.safetensors")
    used = learn(name, "--model", str(tmp_path), "--layer", "1")[variable]
    assert np.array_equal(used[0].ravel()[:96], tensors["input_linear"][0, 0].astype(np.float32))


def test_the_list_and_the_docs_have_every_lesson(capsys):
    assert main(["pitfalls"]) == 0
    listed = re.findall(r"^(\d)  (\w+) +\w", capsys.readouterr().out, re.MULTILINE)
    assert listed == [(str(number), name) for number, name in enumerate(NAMES)]
    page = (ROOT / "docs" / "guide" / "pitfalls.md").read_text(encoding="utf-8")
    pictures = re.findall(r"\]\(\.\./(pictures/.+?)\)", page)
    assert pictures == [f"pictures/{number}_{name}.png" for number, name in listed]
    assert all((ROOT / "docs" / picture).is_file() for picture in pictures)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["stale"], "there is no lesson 'stale'; the lessons are basics (0), "),
        (["--copy", "mine", "3"], "--copy takes all the lessons"),
        (["8", "--model", "./absent"], "absent"),
    ],
)
def test_a_mistake_gets_one_line(words, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = sys.argv[:], sys.path[:]
    assert main(["pitfalls", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert (sys.argv, sys.path) == before


@pytest.mark.parametrize("picture", ["notes.txt", "absent/picture.png"])
def test_a_bad_picture_path_is_refused_before_the_lesson(picture, capsys):
    with pytest.raises(SystemExit):
        main(["pitfalls", "0", "--picture", picture])
    out, err = capsys.readouterr()
    assert not out and "it must be a .png" in err


@pytest.mark.slow
def test_copies_keep_their_edits_and_run_alone(tmp_path, capsys):
    folder = tmp_path / "my lessons"
    assert main(["pitfalls", "--copy", str(folder)]) == 0
    edited, lost = folder / "0_basics.py", folder / "teaching.py"
    edited.write_bytes(edited.read_bytes() + b"print('my edit')\n")
    lost.unlink()
    capsys.readouterr()
    assert main(["pitfalls", "--copy", str(folder)]) == 0
    out = capsys.readouterr().out
    assert re.findall("wrote (.*)", out) == [str(lost)]
    assert re.findall("kept  (.*), which differs", out) == [str(edited)]

    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, edited], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.endswith("my edit\n"), done.stderr
    assert (tmp_path / "0_basics.png").is_file()
