"""Training transformers models, and replaying their routing."""

import copy

import pytest

from numoe import integrations
from numoe.testing import assert_same_bits
from tests.numoe.torch_support import distance, moe_block, on_each_device, small_model, torch

pytest.importorskip("transformers")

PROMPT = torch.arange(3, 19)[None]


def trainable(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def gradients(model):
    prompt = PROMPT.to(model.device)
    model.zero_grad()
    model(prompt, labels=prompt, use_cache=False).loss.backward()
    return {name: parameter.grad for name, parameter in trainable(model).items()}


def assert_as_near_to_float32_as_its_own_experts(model, way):
    """All take one routing, since a near tie may fall either way."""
    exact = copy.deepcopy(model).float()
    with integrations.record_routing(model) as routing:
        own = gradients(model)
    use_numoe(model, way)
    with integrations.replay_routing(model, routing), integrations.replay_routing(exact, routing):
        found, expected = gradients(model), gradients(exact)
    watched = [name for name in expected if any(part in name for part in ("experts", "embed", "lora_B"))]
    errors = {name: [distance(each[name], expected[name]) for each in (found, own)] for name in watched}
    errors = {name: pair for name, pair in errors.items() if expected[name].any()}
    assert errors and {name: pair for name, pair in errors.items() if not pair[0] < 1.3 * pair[1] + 0.005} == {}
    assert any(ours != theirs for ours, theirs in errors.values())


def use_numoe(model, way):
    if way == "convert":
        return integrations.convert(model)
    integrations.register_transformers()
    return model.set_experts_implementation("numoe")


@on_each_device
@pytest.mark.parametrize("way", ["option", "convert"])
@pytest.mark.parametrize("model_type", ["granitemoe", "deepseek_v3", "gpt_oss"])
def test_a_models_gradients_are_those_of_its_own_experts(model_type, way, device):
    assert_as_near_to_float32_as_its_own_experts(small_model(model_type).to(device), way)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_no_bit(reentrant):
    model = small_model().train()
    integrations.convert(model, format="mxfp4")
    expected = gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for name, gradient in gradients(model).items():
        assert_same_bits(gradient, expected[name])


@pytest.mark.parametrize("way", ["option", "convert"])
@pytest.mark.parametrize(
    "targets",
    [{"target_modules": ["q_proj"]}, {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}],
    ids=["attention", "experts"],
)
def test_adapters_get_their_gradients(targets, way):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(small_model("olmoe"), peft.LoraConfig(r=4, **targets))
    assert_as_near_to_float32_as_its_own_experts(model, way)


@on_each_device
@pytest.mark.parametrize("format", ["mxfp4", "fp8_block"])
def test_quantised_training_learns_and_serves_what_it_trained(format, device):
    model, losses = small_model().to(device), []
    integrations.convert(model, format=format)
    optimizer, prompt = torch.optim.Adam(moe_block(model).experts.parameters(), lr=3e-3), PROMPT.to(device)
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(model(prompt, labels=prompt).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]
    served = small_model().to(device)
    served.load_state_dict(model.state_dict())
    integrations.convert(served, format=format)
    with torch.no_grad():
        expected = served(prompt).logits
    assert_same_bits(model(prompt).logits, expected)


@pytest.mark.parametrize("model_type", ["granitemoe", "deepseek_v3", "gpt_oss", "qwen3_moe"])
@torch.no_grad()
def test_a_replayed_routing_is_taken_and_its_own_changes_nothing(model_type):
    model = small_model(model_type)
    with integrations.record_routing(model) as own:
        expected = model(PROMPT).logits
    with integrations.replay_routing(model, own):
        assert_same_bits(model(PROMPT).logits, expected)
    other = {layer: (ids + 1) % 8 for layer, ids in own.items()}
    with integrations.replay_routing(model, other), integrations.record_routing(model) as taken:
        assert not torch.equal(model(PROMPT).logits, expected)
    assert_same_bits(taken[1], other[1])
    with pytest.raises(ValueError, match=r"routes \[15, 3\] slots"), integrations.replay_routing(model, own):
        model(PROMPT[:, 1:])
    assert_same_bits(model(PROMPT).logits, expected)
