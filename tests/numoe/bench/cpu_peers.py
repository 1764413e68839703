"""Runs the peers' pipelines on the CPU, and prints how far each output is from the emulator's, as JSON.

It needs a process of its own, because Triton reads TRITON_INTERPRET=1 when it is imported. The peers' GEMMs are
stand-ins that read their arguments as the real ones do. The argument is the path of a fused_moe.py.
"""

import json
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import torch
from triton.runtime import interpreter

import numoe
from numoe.bench import peers, runner
from numoe.bench.cases import BenchCase, Shape
from numoe.bench.inputs import make_inputs, make_weights, numoe_call
from numoe.bench.peers import glue, vllm_triton

ALIGN = 8
# Some slots are not local, and each matrix has several scale blocks along K.
SHAPE = Shape("small", experts=3, global_experts=8, top_k=2, hidden=384, width=256)
TYPES = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn}


def convert_float(bits, source, target, _):
    """Triton's interpreter rounds casts wrongly."""
    converted = bits.view(TYPES[source.name]).astype(np.float32).astype(TYPES[target.name])
    return converted.view(f"u{converted.itemsize}")


def values(operand):
    if not isinstance(operand, tuple):
        return operand.float()
    data, scales = operand
    return data.float() * scales.repeat_interleave(128, -1).repeat_interleave(data.shape[-2] // scales.shape[-2], -2)


def contiguous(a, b, out, row_experts, **_):
    assert len(out) % ALIGN == 0 and row_experts.dtype == torch.int32 and row_experts.shape == out.shape[:1]
    assert not isinstance(a, tuple) or a[1].stride() == (1, len(out))  # Else DeepGEMM would transpose the scales.
    rows, weights = values(a), values(b)
    for start in range(0, len(out), ALIGN):
        tile = slice(start, start + ALIGN)
        assert set(row_experts[tile].tolist()) <= {int(row_experts[start]), -1}
        out[tile] = rows[tile] @ weights[row_experts[start]].T


def masked(a, b, out, counts, expected, **_):
    assert expected > 0 and counts.dtype == torch.int32
    assert not isinstance(a, tuple) or a[1].stride() == (a[1][0].numel(), 1, out.shape[1])
    for expert, (count, weights) in enumerate(zip(counts, values(b), strict=True)):
        rows = values(tuple(part[expert] for part in a) if isinstance(a, tuple) else a[expert])
        out[expert, :count] = rows[:count] @ weights.T


def install_stand_ins():
    interpreter._convert_float = convert_float
    sys.modules["deep_gemm"] = SimpleNamespace(
        __version__="stand-in",
        set_pdl=lambda _: None,
        get_mk_alignment_for_contiguous_layout=lambda: ALIGN,
        m_grouped_fp8_fp4_gemm_nt_contiguous=contiguous,
        m_grouped_bf16_gemm_nt_contiguous=contiguous,
        m_grouped_fp8_fp4_gemm_nt_masked=masked,
        m_grouped_bf16_gemm_nt_masked=masked,
    )


def pipeline_errors(case, names, vllm_path):
    inputs = make_inputs(case, make_weights(case.shape, case.format, device="cpu"))
    ours = numoe_call(inputs, backend="emulate")()
    for name in names:
        for setting, build in peers.load(name, vllm_path).settings(inputs).items():
            if "PDL" not in setting:
                pipeline = build()
                error = runner.relative_error(runner.peer_call(pipeline, inputs)(), ours)
                pipeline.gemms()
                yield f"{case.format} T={case.tokens} {name} {setting}", error


def kernel_error(vllm_path):
    """Experts on the host; ids that are skipped, repeated or past int32; and a NaN weight in a skipped slot."""
    rng = np.random.default_rng(0)
    gate, up, down = (rng.standard_normal(size, np.float32) / 8 for size in [(2, 128, 96), (2, 128, 96), (2, 96, 128)])
    experts = numoe.Experts.from_dense(gate, up, down, backend="emulate")
    x = torch.from_numpy(rng.standard_normal((3, 96), np.float32)).bfloat16()
    ids = torch.tensor([[1, 1], [-1, 0], [2**32, 2]])
    weights = torch.tensor([[0.5, 0.25], [torch.nan, 1], [1, 1]])
    theirs = vllm_triton.vllm_kernel(vllm_path)(x, experts, ids, weights)
    return runner.relative_error(theirs, numoe.fused_experts(x, experts, ids, weights, backend="emulate"))


if __name__ == "__main__":
    install_stand_ins()
    glue.SMALL_CHUNK, glue.LARGE_CHUNK = 8, 16  # The interpreter sorts slowly; 20 tokens then make three chunks.
    errors = dict(pipeline_errors(BenchCase(SHAPE, 20), peers.NAMES, sys.argv[1]))
    errors |= pipeline_errors(BenchCase(SHAPE, 1, "bf16"), peers.NAMES, sys.argv[1])
    errors |= pipeline_errors(BenchCase(SHAPE, 3, whole_layer=True), ["deepgemm"], sys.argv[1])
    print(json.dumps(errors | {"kernel": kernel_error(sys.argv[1])}))
