"""Each family's layer against transformers' own block in float32, from checkpoints that transformers wrote."""

import json

import pytest

import numoe
from emulate.formats import PRESETS
from numoe import integrations
from numoe.testing import assert_same_bits
from tests.numoe.api.support import to_torch, tokens
from tests.numoe.checkpoints.support import worst_error
from tests.numoe.torch_support import HIDDEN, SIZES, moe_block, randomized, small_config, small_model, torch

transformers = pytest.importorskip("transformers")

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.mark.parametrize("model_type", SIZES)
def test_a_layer_is_within_one_percent_of_transformers(model_type, tmp_path):
    model, x = small_model(model_type), to_torch(tokens(48, HIDDEN))
    model.save_pretrained(tmp_path / "original", max_shard_size="200KB")
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    layer = numoe.load(tmp_path / "original", layer=1)
    assert str(layer.experts.gate.format) == "bf16"
    assert worst_error(layer, moe_block(model.float()), x) < 0.01
    assert_same_bits(numoe.load(tmp_path / "fused", layer=1)(x), layer(x))


def test_the_text_model_of_a_multimodal_checkpoint(tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": HIDDEN}
    config = transformers.Qwen3_5MoeConfig(text_config=small_config("qwen3_5_moe_text").to_dict(), vision_config=vision)
    model = randomized(transformers.Qwen3_5MoeForConditionalGeneration(config))
    model.save_pretrained(tmp_path)
    assert worst_error(numoe.load(tmp_path, layer=1), moe_block(model.float()), to_torch(tokens(16, HIDDEN))) < 0.01


@pytest.mark.parametrize("model_type", ["deepseek_v3", "qwen3_moe"])
def test_a_dense_layer_is_named(model_type, tmp_path):
    small_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"layer 0 of .* is dense; the next with experts is 1"):
        numoe.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"n_shared_experts": 0}, r"has the tensor .*shared_experts\.down_proj\.weight"),
        ({"n_shared_experts": 1}, r"has shape \[192, 128\], but config.json implies \[96, 128\]"),
        ({"scoring_func": "softmax"}, "scoring_func in config.json is 'softmax'"),
        ({"topk_method": "greedy"}, "topk_method in config.json is 'greedy'"),
        ({"routed_scaling_factor": "n/a"}, "routed_scaling_factor in config.json is 'n/a'"),
        ({"norm_topk_prob": "false"}, "norm_topk_prob in config.json is 'false'"),
        ({"n_group": None}, "config.json has no n_group"),
    ],
)
def test_a_config_at_odds_with_its_tensors(changes, cause, tmp_path):
    small_model("deepseek_v3").save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises((ValueError, TypeError), match=cause):
        numoe.load(tmp_path, layer=1)


@pytest.mark.slow
def test_real_granite_matches_transformers_on_a_prompts_activations():
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE)
    prompt = "In the beginning God created the heaven and the earth. And the earth was without form, and void."
    x = torch.cat([integrations.layer_inputs(model, prompt, layer=5), to_torch(tokens(128, 1024))])
    assert worst_error(numoe.load(GRANITE, layer=5, format="bf16"), moe_block(model, 5).float(), x) < 0.01


def test_a_checkpoint_loads_in_every_preset(tmp_path):
    small_model(intermediate_size=128).save_pretrained(tmp_path)
    dense = numoe.load(tmp_path).experts.down.data
    for format in PRESETS:
        expected = numoe.quantize(dense, format, backend="emulate")
        assert_same_bits(numoe.load(tmp_path, format=format).experts.down, expected)
