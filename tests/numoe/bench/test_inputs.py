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
