"""experts_implementation="numoe" reaches all of a model's routed experts, or is refused."""

import pytest

from numoe import integrations
from tests.numoe.torch_support import moe_block, small_config, small_model, torch

transformers = pytest.importorskip("transformers")

REFUSAL = 'cannot run with experts_implementation="numoe": '
ONE_LAYER = {"num_hidden_layers": 1}
DBRX = {"n_layers": 1, "attn_config": {"rope_theta": 1e4}}
# Those that bypass the experts interface, by the class that is built.
BYPASSING = {
    "DbrxForCausalLM": DBRX,
    "DogeForCausalLM": ONE_LAYER | {"is_moe": True},
    "JetMoeForCausalLM": ONE_LAYER,
    "Llama4ForCausalLM": ONE_LAYER,
    "Llama4ForConditionalGeneration": {"text_config": ONE_LAYER, "vision_config": ONE_LAYER},
    "NllbMoeModel": {"encoder_layers": 4, "decoder_layers": 1, "num_experts": 2},
    "SwitchTransformersModel": {"num_layers": 2, "num_sparse_encoder_layers": 1, "num_decoder_layers": 1},
    "VitPoseBackbone": ONE_LAYER | {"num_experts": 2},
}


@pytest.fixture(autouse=True)
def registered():
    integrations.register_transformers()


def built(name, options, **more):
    model_class = getattr(transformers, name)
    with torch.device("meta"):
        return model_class(model_class.config_class(**options, **more))


@pytest.mark.parametrize("name", BYPASSING)
def test_experts_that_bypass_the_interface_are_refused(name):
    with pytest.raises(ValueError, match=f"{REFUSAL}.* does not go through"):
        built(name, BYPASSING[name], experts_implementation="numoe")
    model = built(name, BYPASSING[name])
    before = model.get_experts_implementation()
    with pytest.raises(ValueError, match=f"{REFUSAL}.* does not go through"):
        model.set_experts_implementation("numoe")
    assert model.get_experts_implementation() == before


def test_only_the_submodels_that_ask_for_numoe_count():
    model = built("Llama4ForConditionalGeneration", BYPASSING["Llama4ForConditionalGeneration"])
    model.set_experts_implementation({"vision_config": "numoe"})  # It has no experts to leave out.
    with pytest.raises(ValueError, match=rf"{REFUSAL}language_model\.model\.layers\.0\.feed_forward\.experts"):
        model.set_experts_implementation({"text_config": "numoe"})


def test_experts_that_the_option_does_not_reach_are_refused():
    model = small_model()
    moe_block(model).experts.config = small_config()
    before = model.get_experts_implementation()
    with pytest.raises(ValueError, match=rf"{REFUSAL}model\.layers\.1\..* was not reached"):
        model.set_experts_implementation("numoe")
    assert model.get_experts_implementation() == before


def test_experts_that_are_replaced_while_loading_are_refused(tmp_path):
    from transformers.integrations.mxfp4 import Mxfp4GptOssExperts
    from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
    from transformers.utils.quantization_config import QuantizationConfigMixin

    @register_quantization_config("replacing")
    class Config(QuantizationConfigMixin):
        def __init__(self):
            self.quant_method = "replacing"

    @register_quantizer("replacing")
    class Replacing(HfQuantizer):
        """As MXFP4's quantiser does where it has its kernels."""

        requires_calibration = is_trainable = is_serializable = False

        def _process_model_after_weight_loading(self, model, **_):
            moe_block(model).experts = Mxfp4GptOssExperts(model.config)
            return model

    small_model("gpt_oss").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"\(Mxfp4GptOssExperts\) does not go through .*dequantize=True"):
        transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, experts_implementation="numoe", quantization_config=Config()
        )


def test_a_block_that_a_hub_kernel_may_replace_is_refused(monkeypatch):
    model = small_model()
    moe_block(model).kernel_layer_name = "MegaBlocksMoeMLP"
    monkeypatch.setattr(type(model), "use_kernels", True)
    with pytest.raises(ValueError, match="may be replaced by a hub kernel"):
        model.set_experts_implementation("numoe")
