"""Loading, on small files that the `gguf` package writes."""

import struct
import time
import tracemalloc

import numpy as np
import pytest

import numoe
from numoe.checkpoints import read_layer
from numoe.selftest.inputs import random_weights
from numoe.selftest.plan import MIXES
from numoe.testing import assert_same_bits
from numoe.testing.synthetic import normal, synthetic_tokens

gguf = pytest.importorskip("gguf")

EXPERTS, HIDDEN, WIDTH, TOP_K = 8, 256, 256, 2
PARTS = ("gate", "up", "down")


def stored(weights):
    kind = gguf.GGMLQuantizationType[str(weights.format).removeprefix("gguf_").upper()]
    return weights.data.view(np.uint8), kind


def floats(name, *shape):
    return normal(shape, 0, name, exponent=-4, dtype=np.float32), None


def block(layer=0, types=MIXES[2], shared=False, bias=False, shared_gate=False, biases=False):
    """Names, to bytes and a type."""
    tensors = {"ffn_gate_inp.weight": floats("router", EXPERTS, HIDDEN), "ffn_norm.weight": floats("norm", HIDDEN)}
    for part, name in zip(PARTS, types, strict=True):
        tensors[f"ffn_{part}_exps.weight"] = stored(random_weights((layer, part), name, (EXPERTS, WIDTH, HIDDEN)))
        if shared:
            data, kind = stored(random_weights(part, "q8_0", (1, HIDDEN, 96) if part == "down" else (1, 96, HIDDEN)))
            tensors[f"ffn_{part}_shexp.weight"] = data[0], kind
    if biases:
        tensors["ffn_gate_inp.bias"] = floats("router bias", EXPERTS)
        tensors |= {f"ffn_{part}_exps.bias": floats(part, EXPERTS, WIDTH) for part in PARTS}
    if bias:
        tensors["exp_probs_b.bias"] = floats("bias", EXPERTS)
    if shared_gate:
        tensors["ffn_gate_inp_shexp.weight"] = floats("shared gate", HIDDEN)
    return {f"blk.{layer}.{name}": tensor for name, tensor in tensors.items()}


def write(path, tensors, architecture="qwen3moe", keys=(), vocabulary=3, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    sizes = {"block_count": 2, "embedding_length": HIDDEN, "expert_count": EXPERTS, "expert_used_count": TOP_K}
    adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
    adders |= {list: writer.add_array, str: writer.add_string}
    for key, value in (sizes | dict(keys)).items():
        if value is not None:
            adders[type(value)](f"{architecture}.{key}", value)
    writer.add_token_list([f"t{number}" for number in range(vocabulary)])
    writer.add_token_types([1] * 3)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def in_float64(tensors, x, sigmoid=False, renormalize=True, scale=1.0, groups=(1, 1), best=2, gpt_oss=False):
    """Layer 0 in float64, on what the `gguf` package decodes."""
    values = {
        name.split(".", 2)[2].removesuffix(".weight"): (data if kind is None else gguf.dequantize(data, kind)).astype(
            np.float64
        )
        for name, (data, kind) in tensors.items()
    }

    def network(token, suffix, expert=...):
        def linear(part, vector):
            name = f"ffn_{part}_{suffix}"
            return values[name][expert] @ vector + (values[f"{name}.bias"][expert] if gpt_oss else 0)

        gate, up = linear("gate", token), linear("up", token)
        if gpt_oss:
            gate, up = np.minimum(gate, 7), up.clip(-7, 7) + 1
        return linear("down", gate / (1 + np.exp(-(1.702 if gpt_oss else 1) * gate)) * up)

    y = np.zeros(x.shape)
    for token, result in zip(x.astype(np.float64), y, strict=True):
        logits = values["ffn_gate_inp"] @ token + values.get("ffn_gate_inp.bias", 0)
        scores = 1 / (1 + np.exp(-logits)) if sigmoid else np.exp(logits) / np.exp(logits).sum()
        keys = (scores + values.get("exp_probs_b.bias", 0)).reshape(groups[0], -1).copy()
        keys[np.argsort(-np.sort(keys)[:, -best:].sum(axis=1))[groups[1] :]] = -np.inf
        ids = np.argsort(-keys.ravel())[:TOP_K]
        for expert, weight in zip(ids, scores[ids] / (scores[ids].sum() if renormalize else 1), strict=True):
            result += scale * weight * network(token, "exps", expert)
        if "ffn_up_shexp" in values:
            weight = 1 / (1 + np.exp(-values["ffn_gate_inp_shexp"] @ token)) if "ffn_gate_inp_shexp" in values else 1
            result += weight * network(token, "shexp")
    return y


GROUPS = {"expert_group_count": 4, "expert_group_used_count": 2}
SCALED = {"expert_weights_norm": True, "expert_weights_scale": 2.5}
SIGMOID = {"expert_gating_func": 2}
BIASED = {"shared": True, "bias": True}


@pytest.mark.parametrize(
    ("architecture", "keys", "parts", "routing"),
    [
        ("granitemoe", {}, {"types": MIXES[0]}, {}),
        ("llama", {}, {"types": MIXES[1]}, {}),
        ("olmoe", {}, {"types": MIXES[3]}, {"renormalize": False}),
        ("qwen3moe", {"expert_weights_norm": False}, {}, {}),
        ("qwen35moe", {}, {"shared": True, "shared_gate": True}, {}),
        ("deepseek2", SIGMOID | SCALED | GROUPS, BIASED, {"sigmoid": 1, "scale": 2.5, "groups": (4, 2)}),
        ("deepseek2", GROUPS, {"shared": True}, {"renormalize": False, "groups": (4, 2), "best": 1}),
        ("deepseek2", SIGMOID | GROUPS, {}, {"sigmoid": 1, "renormalize": False, "groups": (4, 2)}),
        ("glm4moe", {"expert_weights_scale": 0.0}, BIASED, {"sigmoid": 1, "renormalize": False}),
        ("deepseek32", SIGMOID | SCALED | GROUPS, BIASED, {"sigmoid": 1, "scale": 2.5, "groups": (4, 2)}),
        ("gpt-oss", {}, {"types": ("gguf_mxfp4",) * 3, "biases": True}, {"gpt_oss": True}),
        ("minimax-m2", SIGMOID, {"types": MIXES[5], "bias": True}, {"sigmoid": 1}),
        ("qwen2moe", {}, {"types": MIXES[4], "shared": True, "shared_gate": True}, {"renormalize": False}),
        ("qwen3next", {}, {"types": MIXES[6], "shared": True, "shared_gate": True}, {}),
        ("glm-dsa", SCALED, BIASED, {"sigmoid": 1, "scale": 2.5}),
    ],
)
def test_each_architecture_routes_as_its_model_does(tmp_path, architecture, keys, parts, routing):
    tensors, x = block(**parts), synthetic_tokens(24, HIDDEN, dtype=np.float32)
    layer = numoe.load(write(tmp_path / "m.gguf", tensors, architecture, keys))
    expected = in_float64(tensors, x, **routing)
    assert np.abs(layer(x, backend="emulate") - expected).max() < 1e-5 * np.abs(expected).max()


def test_a_large_vocabulary_takes_no_time_and_can_settle_the_scoring(tmp_path):
    path = write(tmp_path / "m.gguf", block(), "deepseek2", {"block_count": 47}, vocabulary=154880)
    start = time.process_time()
    assert numoe.load(path).routing.scoring == "sigmoid"
    assert time.process_time() - start < 1.5


def test_fused_gate_and_up_and_a_share_of_the_experts(tmp_path):
    tensors = block()
    (gate, kind), (up, _) = (tensors.pop(f"blk.0.ffn_{part}_exps.weight") for part in PARTS[:2])
    tensors["blk.0.ffn_gate_up_exps.weight"] = np.concatenate([gate, up], axis=1), kind
    experts = read_layer(write(tmp_path / "m.gguf", tensors), 0, None, lambda count: range(2, 5))["experts"]
    assert_same_bits(experts.gate.data, gate[2:5])
    assert_same_bits(experts.up.data, up[2:5])


def test_another_format_is_quantised_from_the_decoded_weights(tmp_path):
    path = write(tmp_path / "m.gguf", block(shared=True))
    own, other = numoe.load(path), numoe.load(path, format=("q4_k", "fp8_block", "gguf_f32"))
    assert_same_bits(other.experts.gate.data, own.experts.gate.data)
    assert_same_bits(other.experts.up, numoe.quantize(own.experts.up.dequantize(), "fp8_block", backend="emulate"))
    assert_same_bits(other.shared.down.data, own.shared.down.dequantize())


def test_loading_takes_only_the_layers_memory_and_minds_no_other_layer(tmp_path):
    tensors = block(0) | block(1)
    tensors["blk.0.ffn_up_exps.weight"] = np.zeros((EXPERTS, WIDTH, 50), np.uint8), gguf.GGMLQuantizationType.IQ1_S
    path = write(tmp_path / "sha256-no-suffix", tensors)
    numoe.load(path, layer=1)
    tracemalloc.start()
    experts = numoe.load(str(path), layer=1).experts
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * sum(getattr(experts, part).data.nbytes for part in PARTS)
    assert_same_bits(experts.down.data, tensors["blk.1.ffn_down_exps.weight"][0])
    with pytest.raises(ValueError, match=r"blk\.0\.ffn_up_exps\.weight is stored as IQ1_S; numoe reads Q3_K"):
        numoe.load(path)


def test_an_array_has_an_entry_for_each_layer(tmp_path):
    keys = {"expert_used_count": [1, 3], "expert_weights_norm": [True, False], "expert_weights_scale": [0.5, 4.0]}
    keys |= {"expert_gating_func": [2, 1], "expert_group_count": [1, 4], "expert_group_used_count": [1, 3]}
    path = write(tmp_path / "m.gguf", block(0) | block(1), "deepseek2", keys)
    assert numoe.load(path).routing == numoe.Routing(1, scoring="sigmoid", scale=0.5)
    assert numoe.load(path, layer=1).routing == numoe.Routing(3, renormalize=False, groups=4, top_groups=3, scale=4)


def test_a_loaded_layer_outlasts_its_file(tmp_path):
    path = write(tmp_path / "m.gguf", block(shared=True, bias=True, shared_gate=True), "qwen35moe")
    x = synthetic_tokens(4, HIDDEN)
    expected, layer = numoe.load(path)(x, backend="emulate"), numoe.load(path)
    # Zeros come first: through a memory map, the later changes would kill the process.
    for change in (lambda: path.write_bytes(bytes(path.stat().st_size)), lambda: path.write_bytes(b""), path.unlink):
        change()
        assert_same_bits(layer(x, backend="emulate"), expected)


def test_a_file_that_changes_while_it_is_read_is_named(tmp_path):
    path = write(tmp_path / "m.gguf", block())

    def replace_the_file(count):
        write(tmp_path / "other.gguf", block(), vocabulary=30).replace(path)
        return range(count)

    with pytest.raises(OSError, match=r"m\.gguf changed while it was being read"):
        read_layer(path, 0, None, replace_the_file)


def test_another_alignment(tmp_path, monkeypatch):
    begin = gguf.GGUFWriter.add_architecture
    monkeypatch.setattr(gguf.GGUFWriter, "add_architecture", lambda it: (begin(it), it.add_custom_alignment(4096)))
    layer = numoe.load(write(tmp_path / "m.gguf", block()))
    assert_same_bits(layer.experts.down.data, block()["blk.0.ffn_down_exps.weight"][0])


def test_split_files(tmp_path):
    tensors = block(0) | block(1)
    write(tmp_path / "m.gguf", tensors, split_max_tensors=4, small_first_shard=True)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 4
    for part in parts:
        assert_same_bits(numoe.load(part).experts.down.data, tensors["blk.0.ffn_down_exps.weight"][0])
    renamed = parts[3].rename(tmp_path / "last.gguf")
    with pytest.raises(FileNotFoundError, match=r"part 4 of 4 is missing.*m-00004-of-00004\.gguf"):
        numoe.load(parts[0])
    with pytest.raises(ValueError, match=r"last\.gguf is one of 4 parts"):
        numoe.load(renamed)
    parts[3].write_bytes(parts[2].read_bytes())
    with pytest.raises(ValueError, match="parts from different files"):
        numoe.load(parts[0])


def test_a_folder_with_one_model_stands_for_it(tmp_path):
    write(tmp_path / "m.gguf", block(), split_max_tensors=2)
    for name in "config.json", "mmproj-F16.gguf", "._m-00001-of-00003.gguf":
        (tmp_path / name).write_text("{}")
    assert_same_bits(numoe.load(tmp_path).experts.down.data, block()["blk.0.ffn_down_exps.weight"][0])
    write(tmp_path / "other.GGUF", block())
    with pytest.raises(ValueError, match=r"several GGUF models; give the path of one of m-00001-of-00003.gguf, other"):
        numoe.load(tmp_path)


def test_a_file_cut_off_anywhere_is_named(tmp_path):
    whole = write(tmp_path / "m.gguf", block()).read_bytes()
    for size in [*range(700), 5000, len(whole) - 1]:
        (tmp_path / "cut.gguf").write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"cut\.gguf is cut off"):
            numoe.load(tmp_path / "cut.gguf")


def test_a_damaged_count_ends_at_once(tmp_path):
    whole = write(tmp_path / "m.gguf", block()).read_bytes()
    lengths = [whole.index(key) + len(key) + 8 for key in (b"tokenizer.ggml.tokens", b"tokenizer.ggml.token_type")]
    for place in (8, 16, 24, *lengths):
        (tmp_path / "bad.gguf").write_bytes(whole[:place] + struct.pack("<Q", 2**62) + whole[place + 8 :])
        with pytest.raises(ValueError, match=r"bad\.gguf is cut off or is no GGUF file"):
            numoe.load(tmp_path / "bad.gguf")


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"architecture": "dbrx"}, "the architecture of .* is 'dbrx'; it must be"),
        ({}, {"architecture": "gpt-oss"}, "has no tensor blk.0.ffn_gate_inp.bias"),
        ({}, {"keys": {"expert_used_count": None}}, "has no key qwen3moe.expert_used_count"),
        ({}, {"keys": {"expert_count": 4}}, r"ffn_gate_inp.weight has shape \[8, 256\]; it must be \[4, 256\]"),
        ({}, {"architecture": "glm4moe", "keys": {"expert_gating_func": 4}}, "expert_gating_func in .* is 4"),
        ({}, {"keys": {"expert_used_count": [2] * 5}}, "expert_used_count in .* is an array of 5; it must be one"),
        ({}, {"keys": {"expert_used_count": [2] * 5000}}, "expert_used_count in .* it must be an integer"),
        ({}, {"keys": {"expert_used_count": 2.0}}, "expert_used_count in .* is 2.0; it must be an integer"),
        ({}, {"keys": {"block_count": [2, 2]}}, r"block_count in .* is \[2, 2\]; it must be an integer"),
        ({}, {"architecture": "glm4moe", "keys": {"expert_weights_norm": "false"}}, "'false'; it must be a boolean"),
        ({}, {"architecture": "glm4moe", "keys": {"expert_gating_func": True}}, "True; it must be an integer"),
        ({}, {"keys": {"swiglu_clamp_exp": [7.0, 0.0]}}, "swiglu_clamp_exp in .* is 7.0"),
        ({}, {"keys": {"expert_shared_count": 1}}, "has no tensor blk.0.ffn_down_shexp.weight"),
        ({}, {"endianess": gguf.GGUFEndian.BIG}, "is big-endian"),
        ({"ffn_gate_inp.weight": None}, {}, "layer 0 of .* is dense; it has no experts at all"),
        ({"ffn_up_exps.weight": None}, {}, "has no tensor blk.0.ffn_up_exps.weight"),
        ({"ffn_up_exps.scale": floats("scale", EXPERTS)}, {}, "has the tensor blk.0.ffn_up_exps.scale"),
    ],
)
def test_refusals(tmp_path, changes, options, message):
    tensors = block() | {f"blk.0.{name}": tensor for name, tensor in changes.items()}
    path = write(tmp_path / "m.gguf", {name: tensor for name, tensor in tensors.items() if tensor}, **options)
    with pytest.raises(ValueError, match=message):
        numoe.load(path)


def test_a_dense_layer_names_the_first_with_experts_in_any_order_of_tensors(tmp_path):
    path = write(tmp_path / "m.gguf", block(10) | block(3), keys={"block_count": 11})
    with pytest.raises(ValueError, match="is dense; the first with experts is 3"):
        numoe.load(path)


def test_a_missing_file_or_layer(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.gguf"):
        numoe.load(tmp_path / "absent.gguf")
    with pytest.raises(ValueError, match="has only layers 0 to 1"):
        numoe.load(write(tmp_path / "m.gguf", block()), layer=2)
