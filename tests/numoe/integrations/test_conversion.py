"""A converted model uses its weights as they are now, and loses no gradient."""

import copy
import weakref

import pytest

from numoe import integrations
from numoe.testing import assert_same_bits
from tests.numoe.torch_support import distance, moe_block, on_each_device, small_model, torch

pytest.importorskip("transformers")

from safetensors.torch import save_file

PROMPT = torch.arange(3, 11)[None]
pytestmark = pytest.mark.filterwarnings("ignore:numoe is using the CPU emulator")


@torch.no_grad()
def logits(model):
    return model(PROMPT.to(model.device), use_cache=False).logits


def assert_is_current(model, before, **options):
    """The model has changed, and gives what a new conversion of it gives."""
    after = logits(model)
    assert not torch.equal(after.bfloat16(), before)
    with integrations.convert(model, **options):
        assert_same_bits(after, logits(model))


def negated(model):
    return {name: -tensor if ".experts." in name else tensor for name, tensor in model.state_dict().items()}


def step(model):
    parameters = list(moe_block(model).experts.parameters())
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(parameters, lr=0.1, fused=True).step()


EDITS = {
    "load": lambda model: model.load_state_dict(negated(model)),
    "assign": lambda model: model.load_state_dict(negated(model), assign=True),
    "float": lambda model: model.float().load_state_dict(negated(model)),
    "step": step,
}


@on_each_device
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(("model_type", "format"), [("gpt_oss", None), ("gpt_oss", "mxfp4"), ("olmoe", "fp8_block")])
def test_edits_are_followed(model_type, format, edit, device):
    model = small_model(model_type).to(device)
    integrations.convert(model, format=format)
    before = logits(model)
    EDITS[edit](model)
    assert_is_current(model, before, format=format)


def test_edits_of_inference_tensors_are_followed():
    with torch.inference_mode():
        model = small_model()
        integrations.convert(model, format="fp8_block")
        before = logits(model)
        EDITS["load"](model)
        assert_is_current(model, before, format="fp8_block")


def test_a_write_through_data_can_be_announced():
    model = small_model()
    conversion = integrations.convert(model, format="fp8_block")
    before = logits(model)
    moe_block(model).experts.down_proj.data.neg_()
    conversion.refresh()
    assert_is_current(model, before, format="fp8_block")


def test_unchanged_weights_are_quantised_once(monkeypatch):
    model = small_model("gpt_oss")
    integrations.convert(model, format="mxfp4")
    before = logits(model)
    monkeypatch.setattr("numoe.Experts.in_format", None)
    assert_same_bits(logits(model), before)


def test_a_compiled_model_follows_edits():
    model = small_model("gpt_oss", num_hidden_layers=1)
    integrations.convert(model, format="mxfp4")
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    before = logits(compiled)
    EDITS["load"](model)
    after = logits(compiled)
    assert_is_current(model, before, format="mxfp4")
    assert_same_bits(after, logits(model))


@pytest.mark.gpu
@torch.no_grad()
def test_a_captured_graph_reads_the_weights_of_the_latest_call():
    model = small_model().cuda()
    integrations.convert(model, format="fp8_block")
    module, (weights, ids) = moe_block(model).experts, torch.rand(16, 8, device="cuda").topk(3)
    x, graph = torch.randn(16, 128, device="cuda").bfloat16(), torch.cuda.CUDAGraph()
    before = module(x, ids, weights)
    with torch.cuda.graph(graph):
        y = module(x, ids, weights)
    module.down_proj.neg_()
    assert_same_bits(module(x, ids, weights), -before)
    graph.replay()
    assert_same_bits(y, -before)


def test_a_copy_of_a_converted_model_has_its_own_weights():
    model = small_model()
    conversion = integrations.convert(model, format="fp8_block")
    before, other = logits(model), copy.deepcopy(model)
    EDITS["load"](model)
    conversion.undo()
    assert_same_bits(logits(other), before)


def test_a_deleted_model_is_freed_at_once():
    model = small_model()
    integrations.convert(model, format="fp8_block")
    logits(model)
    module = weakref.ref(moe_block(model).experts)
    del model
    assert module() is None


@pytest.mark.parametrize("format", [None, "fp8_block"])
def test_the_experts_get_gradients_where_nothing_before_them_needs_any(format):
    model = small_model().requires_grad_(False)
    moe_block(model).experts.requires_grad_()
    model.lm_head.requires_grad_()
    integrations.convert(model, format=format)
    model(PROMPT, labels=PROMPT).loss.backward()
    assert all(parameter.grad.any() for parameter in moe_block(model).experts.parameters())


def use_the_option(model):
    integrations.register_transformers()
    model.set_experts_implementation("numoe")


@pytest.mark.parametrize("enable", [use_the_option, integrations.convert])
def test_forward_mode_raises(enable):
    model = small_model()
    enable(model)
    module, (weights, ids) = moe_block(model).experts, torch.rand(4, 8).topk(3)
    x = torch.randn(4, 128).bfloat16()
    with pytest.raises(RuntimeError, match="numoe has no forward-mode gradients"):
        torch.func.jvp(lambda x: module(x, ids, weights), (x,), (x,))


@pytest.mark.parametrize("enable", [use_the_option, integrations.convert])
def test_gpt_oss_can_be_saved_after_a_call(enable, tmp_path):
    model = small_model("gpt_oss")
    enable(model)
    logits(model)
    assert all(parameter.is_contiguous() for parameter in model.parameters())
    save_file(model.state_dict(), tmp_path / "model.safetensors")


def adapted(model):
    peft = pytest.importorskip("peft")
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(target_modules=[], target_parameters=targets, init_lora_weights=False, lora_alpha=32)
    return peft.get_peft_model(model, config).eval()


def test_an_adapter_on_the_experts_is_used():
    model = adapted(small_model("olmoe"))
    expected = logits(model)
    with model.disable_adapter():
        plain = logits(model)
    assert integrations.convert(model, format="fp16").layers == [0, 1]
    before = logits(model)
    assert distance(before, expected) < 0.2 * distance(plain, expected)
    model.merge_adapter()
    assert distance(logits(model), expected) < 0.2 * distance(plain, expected)
    with model.disable_adapter():
        assert_is_current(model, before, format="fp16")


def test_an_adapter_that_is_merged_after_the_conversion_is_used():
    model = small_model("olmoe")
    integrations.convert(model, format="fp8_block")
    before = logits(model)
    assert_is_current(adapted(model).merge_and_unload(), before, format="fp8_block")


def test_experts_out_of_reach_are_not_left_out_silently():
    model = small_model()
    moe_block(model).experts = torch.nn.ModuleList()
    with pytest.raises(ValueError, match=r"cannot reach the experts model\.layers\.1\..*layers="):
        integrations.convert(model)
    assert integrations.convert(model, layers=0).layers == [0]
