"""Saved traces, and the first stage at which two part."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import numoe
from numoe.testing import assert_same_bits, diff, load_trace, save_trace
from numoe.testing.synthetic import synthetic_layer
from tests.numoe.api.support import small_layer, tokens


def sample():
    layer = synthetic_layer("fp8_block", experts=4, hidden=32, width=32, routing=numoe.Routing(top_k=2))
    return layer.trace(tokens(2, 32), backend="emulate")


@pytest.mark.parametrize("format", ["fp8_block", "bf16", "nvfp4", "q8_0"])
def test_a_saved_trace_has_the_same_bits(format, tmp_path):
    trace = small_layer(format).trace(tokens(5), backend="emulate", arch="sm_100")
    save_trace(trace, tmp_path / "trace.safetensors")
    loaded = load_trace(tmp_path / "trace.safetensors")
    assert list(loaded) == list(trace)
    for stage, value in trace.items():
        assert_same_bits(loaded[stage], value)


def test_the_first_version_opens_whole():
    path = Path(__file__).with_name("trace_v1.safetensors")
    assert list(load_trace(path)) == list(sample()) and diff(path, sample()) is None


def test_the_first_stage_that_differs_is_named():
    trace = small_layer().trace(tokens(5), backend="emulate")
    assert diff(trace, small_layer().trace(tokens(5), backend="emulate", arch="sm_89")).stage in ("logits", "gate")
    other = trace | {"output": -trace["output"], "up": trace["up"].copy()}
    other["up"][3, 7] += 1
    found = diff(trace, other)
    assert (found.stage, found.differing, found.first) == ("up", 1, (3, 7))
    assert found.largest == pytest.approx(1, abs=0.02) and "up is the first stage that differs" in str(found)


def test_another_stack_may_have_few_stages_other_types_and_its_own_order_of_slots():
    trace = small_layer().trace(tokens(5))
    theirs = {"ids": trace["ids"][:, ::-1].astype(np.int64), "weights": trace["weights"][:, ::-1]}
    theirs["output"] = trace["output"].astype(np.float32)[None]
    assert diff(trace, theirs) is None
    assert diff(trace, theirs | {"weights": trace["weights"]}).stage == "weights"


def test_mistakes_are_named_and_no_other_file_is_replaced(tmp_path):
    trace, layer = sample(), Path(__file__).parents[1] / "checkpoints" / "layer_v1.safetensors"
    with pytest.raises(ValueError, match="'outputs', which is no stage"):
        diff(trace, {"outputs": trace["output"]})
    with pytest.raises(ValueError, match="no stage in common"):
        diff({"ids": trace["ids"]}, {"output": trace["output"]})
    with pytest.raises(ValueError, match=r"output has shape \[2, 32\] in one trace and \[1, 32\]"):
        diff(trace, {"output": trace["output"][:1]})
    path = Path(shutil.copy(layer, tmp_path))
    with pytest.raises((ValueError, FileExistsError), match="trace"):
        save_trace(trace, path)
    assert path.read_bytes() == layer.read_bytes()
