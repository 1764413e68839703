"""What only large batches meet: clusters, stores by TMA, the sigmoid's table, and bands of columns."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import numoe
from emulate.activations.elementary import sigmoid, silu
from emulate.routing import Routing
from numoe.selftest.trials import EXPERT_BIASES, SHARED_EXPERT, FusedExperts, Gemm, Layer
from numoe.testing import assert_same_bits

pytest.importorskip("numba_cuda", reason="needs the extra cu12 or cu13")

import ptx
from numoe.engine import tensor_cores
from numoe.ops.program import Program
from numoe.ops.sigmoid_table import sigmoid_table
from numoe.tactics.table import gemm_kernels
from ptx.gemm.loaders.choice import weight_loader
from ptx.instructions.memory import store_4_floats_if
from ptx.instructions.threads import sync_block, thread_index
from ptx.language import from_bits
from ptx.runtime.compiler import compile_kernel
from ptx.runtime.cuda.standalone import run_once
from tests.numoe.kernels.rigs import Rig, launched_kernels

pytestmark = pytest.mark.thorough

ON_GPU = pytest.param(Rig("gpu", "sm_90"), marks=pytest.mark.gpu)
on_hopper = pytest.mark.parametrize("rig", [Rig("brief", "sm_90"), ON_GPU], ids=str)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@on_hopper
def test_the_table_gives_the_sigmoid_and_silu_of_every_bf16_number(rig):
    config = gemm_kernels("sm_90", "bf16").tactics["wide"].config
    (fill, look_up, silu_of_two), threads = sigmoid_table(config), config.warps.threads

    def kernel(out: ptx.Pointer) -> None:
        fill()
        sync_block()
        for bits in range(thread_index(), 1 << 16, threads):
            x, other = from_bits(bits << 16), from_bits(~bits << 16)
            low, high = silu_of_two(x, other)
            store_4_floats_if(out + 16 * bits, (look_up(x), low, high, other), True)

    out, text = np.zeros((1 << 16, 4), np.float32), compile_kernel(kernel, threads=threads).ptx
    launch = run_once if rig.large else ptx.interpret
    launch(text, [out], grid=1, block=threads, shared_bytes=config.shared.total_bytes)
    x = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
    assert_same_bits(out[~np.isnan(x), 0], sigmoid(x[~np.isnan(x)]))
    assert_same_bits(out[:, 1], silu(x, np.float32(1)))
    assert_same_bits(out[:, 2], silu(out[:, 3], np.float32(1)))


@on_hopper
def test_a_pair_of_blocks_shares_weights_only_between_tall_tiles_of_one_group(rig):
    """The groups give a pair with a short third tile, a lone tile, and two of which one is short."""
    trial = Gemm(format="fp8_block", tactic="wide", groups=(259, 0, 70, 131), columns=288, depth=160, margins=(3, 5))
    rig.check(replace(trial, columns=1824, depth=1056, groups=trial.groups * 9 + (2400,)) if rig.large else trial)


@on_hopper
@pytest.mark.parametrize(("tactic", "depth"), [("wide", 2208), ("narrow8", 4256)])
def test_a_tile_has_more_scales_than_the_weight_warp_has_lanes(rig, tactic, depth):
    rig.check(Gemm(format="fp8_block", tactic=tactic, groups=(2, 1), columns=288, depth=depth, wild=False))


@pytest.mark.parametrize("change", [{"depth": 384}, {"stages": 1}], ids=str)
def test_a_tile_whose_scales_the_lanes_cannot_carry_is_refused(change):
    config = gemm_kernels("sm_90", "fp8_block").tactics["narrow8"].config
    with pytest.raises(ValueError, match="two stages and a depth that is a power of two"):
        weight_loader(replace(config, shape=replace(config.shape, **change)))


@on_hopper
def test_weights_that_are_decoded_in_place_meet_biases_and_the_activation(rig):
    sizes = {"tokens": 2100 if rig.large else 70, "top_k": 2, "experts": 2, "hidden": 672, "width": 160}
    recipe = numoe.Recipe(activations="fp8_block")
    with launched_kernels() as launched:
        rig.check(FusedExperts(format="mxfp4", recipe=recipe, tactic="wide128", features=(EXPERT_BIASES,), **sizes))
    assert "gemm_swiglu_128x256" in {kernel.name for kernel in launched}


@on_hopper
def test_the_mixed_tactic_gives_each_group_to_one_of_its_tiles(rig):
    with launched_kernels() as launched:
        rig.check(Gemm(format="mxfp4", tactic="mixed", groups=(48, 0, 49, 1), columns=32, depth=160, wild=False))
    assert [kernel.name for kernel in launched if "gemm" in kernel.name] == ["gemm_144x256", "gemm_48x256"]


@pytest.mark.parametrize("rig", [slow(Rig("brief", "sm_90")), ON_GPU], ids=str)
@pytest.mark.parametrize("format", ["fp8_block", "bf16", "fp8_channel"])
def test_pairs_take_their_tiles_from_one_counter(rig, format):
    sizes = {"tokens": 2100 if rig.large else 150, "top_k": 2, "experts": 3, "hidden": 800, "width": 416}
    rig.check(FusedExperts(format=format, tactic="wide", features=(EXPERT_BIASES,), **sizes))


@pytest.mark.parametrize("rig", [slow(Rig("brief", "sm_90")), ON_GPU], ids=str)
def test_the_backward_pass_runs_in_pairs_too(rig):
    sizes = {"tokens": 2100 if rig.large else 100, "top_k": 2, "experts": 1, "hidden": 288, "width": 288}
    with launched_kernels() as launched:
        rig.check(FusedExperts(format="bf16", tactic="wide", spread="one", backward=True, wild=False, **sizes))
    in_pairs = {kernel.name for kernel in launched if "multicast" in kernel.ptx}
    assert in_pairs >= {f"gemm_{name}_128x256" for name in ("derivative", "weight_gradient", "data_gradient")}
    assert all("xorsign" in kernel.ptx for kernel in launched if "derivative" in kernel.name)  # The table's look-up.


@pytest.mark.parametrize(
    ("rig", "format", "tactic"),
    [
        (Rig("brief", "sm_90"), "fp8_block", "unsorted"),
        slow(Rig("brief", "sm_90"), "uint4_g32", "narrow16"),
        slow(Rig("brief", "sm_90"), "nvfp4", "unsorted"),
        slow(Rig("brief", "sm_90"), "fp8_channel", "wide"),
        slow(Rig("brief", "sm_120"), "nvfp4", "narrow16"),
        slow(Rig("brief", "sm_100"), "mxfp8", "wide"),
        *(
            pytest.param(*ON_GPU.values, format, "wide", marks=ON_GPU.marks)
            for format in ("fp8_block", "bf16", "fp8_channel", "nvfp4", "uint4_g32")
        ),
    ],
    ids=str,
)
def test_bands_of_columns_share_one_scratch_and_change_no_bit(rig, format, tactic, monkeypatch):
    scratch, scatter = [], tensor_cores.scatter

    def note_scratch(program, rows, *arguments, **options):
        scratch.append((rows.address, rows.shape[1]))
        scatter(program, rows, *arguments, **options)

    monkeypatch.setattr(tensor_cores, "_MOST_OUTPUT_BYTES", 1)
    monkeypatch.setattr(tensor_cores, "scatter", note_scratch)
    sizes = {"tokens": 700 if rig.large else 2, "experts": 2, "hidden": 672, "width": 32, "routing": Routing(top_k=2)}
    rig.check(Layer(format=format, tactic=tactic, features=(EXPERT_BIASES, SHARED_EXPERT), wild=False, **sizes))
    assert scratch == [(scratch[0][0], 512), (scratch[0][0], 160)]


def test_a_shard_of_deepseek_takes_under_a_gibibyte_of_scratch_for_16384_tokens(monkeypatch):
    class WrittenDown(Exception):
        pass

    def stop(program):
        raise WrittenDown(program.scratch_bytes)

    def untouched(*shape, role="weight"):
        scales = np.ones(numoe.Format("e4m3", block=(128 if role == "weight" else 1, 128)).scale_shape(shape), "f4")
        return numoe.Quantized(np.zeros(shape, ml_dtypes.float8_e4m3fn), scales, "fp8_block", role=role)

    experts = numoe.Experts.from_fused(untouched(32, 4096, 7168), untouched(32, 7168, 2048))
    x, slots = untouched(16384, 7168, role="activation"), (16384, 8)
    monkeypatch.setattr(Program, "finish", stop)
    with pytest.raises(WrittenDown) as written:
        numoe.fused_experts(x, experts, np.zeros(slots, "i4"), np.ones(slots, "f4"), backend="interpret")
    assert 256 << 20 < written.value.args[0] <= 1 << 30
