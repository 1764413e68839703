"""Loading a layer, from checkpoints that transformers wrote and from damaged ones."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest

import numoe
from numoe.checkpoints import read_layer
from numoe.cli import main
from numoe.testing import assert_same_bits
from tests.numoe.api.support import relative_error, tokens
from tests.numoe.torch_support import small_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from safetensors.numpy import load_file, save_file  # noqa: E402 (transformers brings it)

HIDDEN, LAYERS = 128, 6
ROUTER = "model.layers.1.block_sparse_moe.router.layer.weight"


@pytest.fixture(scope="module")
def model():
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 96, "num_local_experts": 8, "num_experts_per_tok": 3}
    config = transformers.GraniteMoeConfig(
        **sizes, num_hidden_layers=LAYERS, num_attention_heads=2, vocab_size=32, initializer_range=0.1
    )
    torch.manual_seed(0)
    return transformers.GraniteMoeForCausalLM(config).to(torch.bfloat16)


@pytest.fixture(scope="module")
def whole(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def folder(whole, tmp_path):
    """A copy to damage."""
    return shutil.copytree(whole, tmp_path / "model")


@pytest.mark.parametrize("original_names", [True, False])
def test_only_the_shards_of_the_layer_are_needed(model, whole, tmp_path, original_names):
    model.save_pretrained(tmp_path, max_shard_size="300KB", save_original_format=original_names)
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert (ROUTER in files) == original_names
    needed = {file for name, file in files.items() if name.startswith("model.layers.1.block_sparse_moe")}
    assert len(needed) > 1
    for file in set(files.values()) - needed:
        (tmp_path / file).unlink()
    x = tokens(4, HIDDEN)
    assert_same_bits(numoe.load(str(tmp_path), layer=1)(x), numoe.load(whole, layer=1)(x))
    with pytest.raises(FileNotFoundError, match=r"has no model-\d+-of-\d+\.safetensors"):
        numoe.load(tmp_path, layer=4)


@pytest.mark.parametrize("format", [None, "fp8_block", "nvfp4"])
def test_loading_peaks_under_twice_the_layers_size(tmp_path, monkeypatch, format):
    """With as few experts as Mixtral has, one expert's bf16 is nearly half of a layer in FP4."""
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 1)  # Each thread of the quantiser takes a few MB.
    small_model(num_local_experts=8, hidden_size=1024, intermediate_size=1024).save_pretrained(tmp_path)
    numoe.load(tmp_path, format=format)
    tracemalloc.start()
    try:
        layer = numoe.load(tmp_path, layer=1, format=format)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * 3 * layer.experts.gate.data.nbytes


def test_the_experts_are_quantised_and_the_router_is_not(whole):
    plain, layer = numoe.load(whole, layer=1), numoe.load(whole, layer=1, format="fp8_block")
    assert_same_bits(layer.router_weight, load_file(whole / "model.safetensors")[ROUTER])
    assert_same_bits(layer.experts.up, numoe.quantize(plain.experts.up.data, "fp8_block", backend="emulate"))


@pytest.mark.parametrize(("dtype", "element"), [(np.float16, "fp16"), (np.float32, "fp32")])
def test_the_format_is_the_files_own_by_default(folder, dtype, element):
    path, x = folder / "model.safetensors", tokens(4, HIDDEN)
    exact = numoe.load(folder).oracle(x)
    save_file({name: tensor.astype(dtype) for name, tensor in load_file(path).items()}, path)
    layer = numoe.load(folder)
    assert layer.experts.down.format == numoe.Format(element)
    assert relative_error(layer(x, backend="emulate"), exact) < 0.01


def test_a_loaded_layer_outlasts_its_file(folder):
    path, x = folder / "model.safetensors", tokens(4, HIDDEN)
    expected, layer = numoe.load(folder)(x, backend="emulate"), numoe.load(folder)
    for change in (lambda: path.write_bytes(bytes(path.stat().st_size)), lambda: path.write_bytes(b""), path.unlink):
        change()
        assert_same_bits(layer(x, backend="emulate"), expected)


def test_a_file_that_changes_while_it_is_read_is_named(folder):
    def replace_the_file(count):
        shutil.copy(folder / "model.safetensors", folder / "other").replace(folder / "model.safetensors")
        return range(count)

    with pytest.raises(OSError, match=r"model\.safetensors changed while it was being read"):
        read_layer(folder, 0, None, replace_the_file)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(folder, encoding):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert numoe.load(folder).routing == numoe.Routing(top_k=3)


def config(**changes):
    def damage(folder):
        contents = json.loads((folder / "config.json").read_text()) | changes
        (folder / "config.json").write_text(json.dumps({k: v for k, v in contents.items() if v is not None}))

    return damage


def cut(file, size):
    return lambda folder: (folder / file).write_bytes((folder / file).read_bytes()[:size])


def replace_router(tensors):
    def damage(folder):
        path = folder / "model.safetensors"
        save_file({name: tensor for name, tensor in load_file(path).items() if name != ROUTER} | tensors, path)

    return damage


def overwrite(place, data):
    def damage(folder):
        with (folder / "model.safetensors").open("r+b") as file:
            file.seek(place)
            file.write(data)

    return damage


def index(weight_map):
    def damage(folder):
        (folder / "model.safetensors").unlink()
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))

    return damage


DAMAGE = {
    "model.safetensors is cut off": cut("model.safetensors", -1),
    "is cut off or is no safetensors file": cut("model.safetensors", 100),
    "is no safetensors file": cut("model.safetensors", 0),
    "config.json is not valid JSON": cut("config.json", 50),
    "has no config.json": lambda folder: (folder / "config.json").unlink(),
    "it must hold a JSON object": lambda folder: (folder / "config.json").write_text("[]"),
    "pickled weights are never read": lambda folder: (folder / "model.safetensors").rename(
        folder / "pytorch_model.bin"
    ),
    "is 'llama'; it must be one of '": config(model_type="llama"),
    "hidden_act in config.json is 'mish'": config(hidden_act="mish"),
    "swiglu_limit in config.json is 10": config(swiglu_limit=10),
    "quant_method in config.json is 'hqq'": config(quantization_config={"quant_method": "hqq"}),
    "has only layers 0 to 0": config(num_hidden_layers=1),
    "config.json has no num_experts_per_tok": config(num_experts_per_tok=None),
    "num_local_experts in config.json is '8'; it must be an integer": config(num_local_experts="8"),
    "top_k is 9": config(num_experts_per_tok=9),
    "config.json has intermediate_size = 100": config(intermediate_size=100),
    "has shape [8, 128], but config.json implies [4, 128]": config(num_local_experts=4),
    "has the tensor model.layers.1.block_sparse_moe.extra": replace_router(
        {ROUTER: np.zeros((8, HIDDEN), np.float32), "model.layers.1.block_sparse_moe.extra": np.zeros(1)}
    ),
    "its header is damaged": overwrite(8, b"["),
    "its header would have": overwrite(7, b"\x01"),
    "has no weight_map": index([]),
    "which is outside the checkpoint": index({ROUTER: "../model.safetensors"}),
    "has shape [8, 192, 128], but config.json implies [8, 128, 128]": config(intermediate_size=64),
    f"has no tensor {ROUTER}": replace_router({}),
    "is stored as I8": replace_router({ROUTER: np.zeros((8, HIDDEN), np.int8)}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_gets_one_clear_line(folder, capsys, message):
    DAMAGE[message](folder)
    assert main(["run", str(folder), "--layer", "1"]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_a_source_that_is_no_folder(whole):
    with pytest.raises(ValueError, match="did not write; for a checkpoint, give the folder"):
        numoe.load(whole / "model.safetensors")
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        numoe.load(whole / "missing")
    with pytest.raises(FileNotFoundError, match="neither a folder nor a hub id"):
        numoe.load(str(whole / "missing"))
