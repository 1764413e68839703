"""The target for gradients: honest kernels pass, and the faults that other projects have reported are found."""

from functools import partial

import numpy as np
import pytest

import numoe

ours = partial(numoe.fused_experts_backward, backend="emulate")
FEW = {"target": "gradients", "format": "bf16", "tokens": range(20), "num_experts": range(1, 9)}


def plain(dy, x, experts, ids, weights, fault=None):
    """In float32, expert by expert."""
    matrices = [matrix.dequantize().astype(np.float32) for matrix in experts.matrices]
    by_x, by_weight = np.zeros(x.shape, np.float32), np.zeros(ids.shape, np.float32)
    by_matrix = [np.zeros_like(matrix) for matrix in matrices]
    for expert, (w_gate, w_up, w_down) in enumerate(zip(*matrices, strict=True)):
        tokens, slots = np.nonzero(ids == expert)
        if not len(tokens):
            by_matrix[2][expert] = 1e-5 if fault == "idle experts get stale values" else 0
            continue
        rows, outputs, factors = x[tokens].astype(np.float32), dy[tokens].astype(np.float32), weights[tokens, slots]
        gate, up, by_hidden = rows @ w_gate.T, rows @ w_up.T, outputs @ w_down
        sigmoid = 1 / (1 + np.exp(-gate))
        slope = sigmoid if fault == "half of the slope" else sigmoid * (1 + gate * (1 - sigmoid))
        hidden, factors = gate * sigmoid * up, factors[:, None]
        by_gate, by_up = by_hidden * factors * up * slope, by_hidden * factors * (gate * sigmoid)
        by_weight[tokens, slots] = (by_hidden * hidden).sum(1)
        if fault == "a repeated expert counts once":
            by_x[tokens] += by_gate @ w_gate + by_up @ w_up
        else:
            np.add.at(by_x, tokens, by_gate @ w_gate + by_up @ w_up)
        count = len(tokens) // 8 * 8 or None if fault == "the last rows are lost" else None
        weighted = hidden if fault == "down misses the routing weight" else hidden * factors
        for out, left, right in zip(by_matrix, (by_gate, by_up, outputs), (rows, rows, weighted), strict=True):
            out[expert] = left[:count].T @ right[:count]
        if fault == "padding rows enter times zero":  # They are the next in sorted order.
            following = np.argsort(ids.ravel(), kind="stable")[(ids <= expert).sum() :][: -len(tokens) % 16]
            by_matrix[0][expert] += 0 * x[following // ids.shape[1]].astype(np.float32).sum(0)
    if fault == "a skipped slot's weight is unwritten":
        by_weight[(ids < 0) | (ids >= len(matrices[0]))] = np.nan
    return by_x.astype(x.dtype), by_weight, *by_matrix


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("kernel", "format"), [(plain, "bf16"), (ours, "bf16"), (ours, "fp16"), (ours, "fp8_block"), (ours, "mxfp4")]
)
@pytest.mark.parametrize(
    "options", [FEW | {"examples": 40}, pytest.param({}, marks=pytest.mark.slow)], ids=["few", "any"]
)
def test_an_honest_kernel_passes(kernel, format, options):
    report = numoe.fuzz(kernel, **options | {"target": "gradients", "format": format})
    assert not report.findings, report


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "fault",
    [
        "idle experts get stale values",
        "padding rows enter times zero",
        "a skipped slot's weight is unwritten",
        "the last rows are lost",
        "half of the slope",
        "a repeated expert counts once",
        "down misses the routing weight",
    ],
)
def test_a_fault_is_found_and_its_finding_replays(fault, tmp_path):
    (finding,) = numoe.fuzz(partial(plain, fault=fault), **FEW).findings
    assert "the gradient of" in str(finding)
    finding.save(tmp_path / "finding.npz")
    numoe.testing.replay(plain, tmp_path / "finding.npz")
    with pytest.raises(AssertionError, match="the gradient of"):
        numoe.testing.replay(partial(plain, fault=fault), tmp_path / "finding.npz")
