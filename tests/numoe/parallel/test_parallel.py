"""Expert parallelism, in real processes on this machine."""

import os
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest

import numoe
from numoe.engine.emulated import EmulatedBackend
from numoe.testing import assert_same_bits
from numoe.testing.synthetic import synthetic_layer
from tests.numoe.api.support import small_layer, to_torch, tokens
from tests.numoe.torch_support import HIDDEN, small_model, torch

ROOT = Path(__file__).parents[3]
RANKS = ["-m", "tests.numoe.parallel.ranks"]
TIMEOUT = 120
ENVIRONMENT = os.environ | {"GROUP_TIMEOUT": str(TIMEOUT), "OMP_NUM_THREADS": "1"}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_the_bits_do_not_depend_on_the_number_of_ranks(ranks, tmp_path):
    small_model("gpt_oss").save_pretrained(tmp_path)
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *RANKS, "same_bits", tmp_path]
    done = subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_groups_of_1_2_and_4_agree_and_a_rank_that_dies_ends_the_others(tmp_path):
    """In one test, since starting processes is most of the time. torchrun would end the survivors itself."""
    from tests.numoe.parallel.ranks import cases, emulated_cases

    for layer, options in [*cases(), *emulated_cases()]:  # Fills the emulator's compile cache once, not in each rank.
        layer(torch.ones(1, 128).bfloat16(), backend="emulate", **options)
    small_model("deepseek_v3").save_pretrained(tmp_path)
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
    group = ENVIRONMENT | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "4"}
    group["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    command = [sys.executable, *RANKS, "agree_and_then_one_dies", tmp_path]
    options = {"cwd": ROOT, "stderr": subprocess.PIPE, "text": True}
    dying, *survivors = processes = [
        subprocess.Popen(command, env=group | {"RANK": rank}, **options) for rank in "0123"
    ]
    try:
        errors = [dying.communicate(timeout=5 * TIMEOUT)[1]]
        death = time.monotonic()
        errors += [survivor.communicate(timeout=TIMEOUT)[1] for survivor in survivors]
        print(f"the others ended within {time.monotonic() - death:.1f} s")
        assert dying.returncode == 9, "\n".join(errors)
        for survivor, error in zip(survivors, errors[1:], strict=True):
            assert survivor.returncode != 0 and "in confirm" in error and "RuntimeError" in error, error
    finally:
        for process in processes:
            process.kill()


@pytest.fixture
def alone(request):
    options = {"store": torch.distributed.HashStore(), "rank": 0, "world_size": 1, "timeout": timedelta(seconds=30)}
    torch.distributed.init_process_group(request.param, **options)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("alone", "device", "backend"),
    [
        pytest.param("nccl", "cuda", "cuda", marks=pytest.mark.gpu),
        pytest.param("gloo", "cpu", "interpret", marks=pytest.mark.slow),
    ],
    indirect=["alone"],
)
def test_the_kernels_with_one_rank(alone, device, backend):
    from tests.numoe.parallel.ranks import cases, check_gradients, compare

    for whole, options in cases():
        compare(whole, numoe.parallel.shard(whole), device, backend, **options)
    check_gradients("fp8_block", device, backend)


@pytest.mark.parametrize("alone", ["gloo"], indirect=True)
@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_gradients_with_one_rank(alone, format):
    from tests.numoe.parallel.ranks import check_gradients

    check_gradients(format)


@pytest.mark.parametrize("alone", ["gloo"], indirect=True)
def test_a_16_bit_router_and_shared_gate_keep_their_bits_beside_gguf_types(alone, tmp_path):
    small_model("qwen3_5_moe_text").save_pretrained(tmp_path)
    part, whole = (load(tmp_path, format="gguf_f16") for load in (numoe.parallel.load, numoe.load))
    x = to_torch(tokens(128, HIDDEN)).bfloat16()
    assert_same_bits(part(x, backend="emulate"), whole(x, backend="emulate"))


@pytest.mark.parametrize("alone", ["gloo"], indirect=True)
@pytest.mark.parametrize(("format", "top_k", "adder"), [("q8_0", 31, "cuda"), ("bf16", 32, "emulate")])
def test_only_more_slots_than_a_kernel_adds_leave_the_gpu(alone, format, top_k, adder, monkeypatch):
    sizes, used = {"hidden": 32, "width": 32}, []
    routed = synthetic_layer(format, experts=32, routing=numoe.Routing(top_k), **sizes)
    shared = synthetic_layer(format, experts=1, **sizes).experts
    whole, x = numoe.MoELayer(routed.router_weight, routed.routing, routed.experts, shared=shared), torch.ones(2, 32)
    expected = whole(x, backend="emulate")

    class Gpu(EmulatedBackend):
        name = "cuda"

        def scatter(self, *arguments):
            used.append(self.name)
            super().scatter(*arguments)

    gpu = Gpu("sm_90")
    monkeypatch.setattr(
        "numoe.engine.backends._gpu_or_none", lambda arch, device, refusal: None if refusal(gpu) else gpu
    )
    monkeypatch.setattr("numoe.engine.backends._gpu_backend", lambda *_: gpu)
    assert_same_bits(numoe.parallel.shard(whole)(x), expected)
    assert (used or ["emulate"]) == [adder]


def test_mistakes_are_named():
    from numoe.parallel.exchange import experts_of

    with pytest.raises(RuntimeError, match="there is no process group"):
        numoe.parallel.shard(small_layer())
    with pytest.raises(ValueError, match="9 ranks, but the layer only 8 experts"):
        experts_of(0, 9, 8)
