import json

import numpy as np
import pytest

import numoe
from numoe.cli import main
from numoe.testing.bits import digest
from numoe.testing.synthetic import synthetic_layer, synthetic_tokens

X = synthetic_tokens(6, 512, seed=3).astype(np.float32)


@pytest.fixture
def report(capsys):
    def run(*words):
        assert main(["run", "--json", *map(str, words)]) == 0
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return run


@pytest.fixture
def saved(tmp_path):
    def save(array):
        np.save(tmp_path / "x.npy", array)
        return tmp_path / "x.npy"

    return save


def test_with_no_arguments_it_runs_a_synthetic_layer_and_says_so(capsys):
    assert main(["run"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert list(lines) == ["layer", "tokens", "backend", "recipe", "error", "time", "digest"]
    assert lines["layer"].startswith("synthetic, seed 0, made offline")
    assert lines["digest"] == digest(synthetic_layer()(synthetic_tokens(64, 512), backend="emulate"))


def test_options_reach_the_layer(report, backend):
    found = report("--format", "bf16", "--tokens", 5, "--seed", 7, "--backend", backend)
    layer, x = synthetic_layer("bf16", seed=7), synthetic_tokens(5, 512, seed=7)
    y, exact = layer(x, backend="emulate"), layer.oracle(x)
    assert (found["backend"], found["format"], found["tokens"], found["digest"]) == (backend, "bf16", 5, digest(y))
    assert found["error"] == pytest.approx(np.linalg.norm(y.astype(float) - exact) / np.linalg.norm(exact))
    assert found["seconds"] > 0


def test_several_formats_give_the_table_that_python_gives(report, capsys):
    formats = ["mxfp4", numoe.Format("int4", block=(1, 32), scale="fp16"), numoe.Format("e4m3", block=(64, 64))]
    table = numoe.compare(synthetic_layer("bf16"), synthetic_tokens(2, 512), formats, backend="emulate")
    options = ("--tokens", "2", "--backend", "emulate")
    assert report("--format", "mxfp4,int4:32:fp16", "--format", "e4m3:64x64", *options)["formats"] == table
    assert main(["run", "--format", "mxfp4", "int4:32:fp16", "e4m3:64x64", *options]) == 0
    assert capsys.readouterr().out.endswith(f"against the layer's bf16 weights in float64\n\n{table}\n")


def test_another_architecture_gives_other_bits(report):
    hopper, blackwell = (report("--tokens", 4, "--backend", "emulate", "--arch", a) for a in ("sm_90", "sm_100"))
    assert blackwell["arch"] == "sm_100"
    assert hopper["digest"] != blackwell["digest"]


def test_gguf_types_take_the_architectures_that_only_they_run_on(report):
    assert report("--tokens", 1, "--backend", "emulate", "--format", "gguf_f16", "--arch", "sm_89")["arch"] == "sm_89"


@pytest.mark.parametrize(
    "array",
    [X, X.reshape(2, 3, 512), np.asfortranarray(X), X.astype(">f4"), X.astype(np.float64)],
    ids=["plain", "batched", "column-major", "big-endian", "float64"],
)
def test_activations_give_one_result_however_they_were_saved(report, saved, array):
    assert report("--input", saved(array))["digest"] == digest(synthetic_layer()(X, backend="emulate"))


def test_bfloat16_activations(report, saved):
    assert report("--input", saved(synthetic_tokens(6, 512)))["digest"] == report("--tokens", 6)["digest"]


def test_the_error_leaves_out_tokens_that_are_not_finite(report, saved):
    found = report("--input", saved(np.concatenate([X, np.full((1, 512), np.nan, np.float32)])))
    assert (found["tokens"], found["tokens_compared"]) == (7, 6)
    assert found["error"] == pytest.approx(report("--input", saved(X))["error"])
    assert report("--tokens", 0)["error"] is None


def test_bad_input_gets_one_clear_line(capsys, saved, tmp_path):
    def refused(*words):
        assert main(["run", *map(str, words)]) == 2
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1)
        return err

    assert "has shape [512, 6]; it must be [..., 512]" in refused("--input", saved(X.T))
    assert "holds int16; it must hold bfloat16" in refused("--input", saved(X.astype(np.int16)))
    assert "is not one whole array of numbers" in refused("--input", saved(np.array([{}])))
    path = saved(X)
    path.write_bytes(path.read_bytes()[:-1])
    assert "x.npy is not one whole array of numbers" in refused("--input", path)
    path.write_bytes(saved(X).read_bytes().replace(b"}", b" ", 1))
    assert "x.npy is not one whole array of numbers" in refused("--input", path)
    path.write_bytes(2 * saved(X).read_bytes())
    assert "x.npy goes on after its first array" in refused("--input", path)
    np.savez(tmp_path / "x.npz", X)
    assert "x.npz is not one whole array of numbers" in refused("--input", tmp_path / "x.npz")
    assert "missing.npy" in refused("--input", tmp_path / "missing.npy")
    assert "--layer needs a model" in refused("--layer", 0)
    assert "--prompt needs a model" in refused("--prompt", "Hello")
    assert "--format is 'mxfp5'; it must be fp8_block" in refused("--format", "bf16", "mxfp5")
    assert "element 'int1' is impossible" in refused("--format", "int1:32")
    assert "--tokens is -1" in refused("--tokens", -1)
