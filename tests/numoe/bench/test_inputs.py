import pytest

pytest.importorskip("torch")

from emulate.formats import PRESETS
from numoe.bench import inputs
from numoe.bench.cases import BenchCase, Shape


@pytest.mark.parametrize("format", PRESETS)
def test_every_preset_gets_experts_that_keep_their_inputs_size(format):
    case = BenchCase(Shape("small", experts=3, global_experts=3, top_k=2, hidden=256, width=192), 5, format)
    weights = inputs.make_weights(case.shape, format, device="cpu")
    assert weights.experts.down.format == PRESETS[format].weight
    assert float(weights.experts.down.dequantize().std()) == pytest.approx(192**-0.5, rel=0.3)
    assert 0.1 < inputs.numoe_call(inputs.make_inputs(case, weights), backend="emulate")().float().std() < 2


@pytest.mark.parametrize("whole_layer", [False, True])
@pytest.mark.parametrize(("format", "activations"), [("mxfp4", "fp8_block"), ("q8_0", "bf16"), ("fp8_block", "bf16")])
def test_a_case_takes_its_activations_and_its_shapes_own_features(format, activations, whole_layer):
    def output(activations, **features):
        shape = Shape("small", 4, 4, 2, 128, 128, **features)
        case = BenchCase(shape, 3, format, whole_layer=whole_layer, activations=activations)
        weights = inputs.make_weights(shape, format, device="cpu")
        return inputs.numoe_call(inputs.make_inputs(case, weights), backend="emulate")()

    plain = output(activations)
    assert plain.isfinite().all() and not plain.equal(output(None))
    assert not plain.equal(output(activations, biased=True))
    assert not plain.equal(output(activations, activation="gpt_oss"))


def test_activations_that_no_kernel_has_are_refused():
    with pytest.raises(ValueError, match="activations is 'fp8_block', but no kernel has the recipe"):
        BenchCase(Shape("small", 4, 4, 2, 128, 128), 3, "nvfp4", activations="fp8_block")
