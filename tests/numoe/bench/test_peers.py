import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

from numoe.bench.peers.vllm_source import VllmSource  # noqa: E402

HERE = Path(__file__).parent
STAND_IN = HERE / "stand_in_fused_moe.py"


@pytest.mark.slow
def test_every_pipeline_computes_the_layer():
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.numoe.bench.cpu_peers", STAND_IN]
    done = subprocess.run(command, env=environment, cwd=HERE.parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    errors = json.loads(done.stdout)
    assert len(errors) == 12 and "bf16 T=1 vllm default for T=1, no sort" in errors
    # Codes that round the other way make up to 1% in FP8, and torch's unquantised activations 3%.
    limits = {name: 0.005 if name.startswith("bf16") else 0.035 if "torch" in name else 0.02 for name in errors}
    assert {name: error for name, error in errors.items() if not error < limits[name]} == {}


def test_the_sort_pads_to_a_height_that_is_no_power_of_two():
    """Humming's tiles have 48 or 80 rows, for instance."""
    code = """
import torch
from numoe.bench.peers.glue import SortedRows
ids = torch.tensor([[1, 0], [1, 5], [1, 1]], dtype=torch.int32)
rows = SortedRows(ids, 2, align=3, label="slots")
rows.sort(ids)
print([rows.row_slots.tolist(), rows.tile_experts.tolist()])
"""
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[1, 6, 6, 0, 2, 4, 5, 6, 6], [0, 1, 1]]


def test_vllm_is_stubbed_only_for_its_own_file():
    before = sys.modules.get("vllm")
    assert VllmSource(STAND_IN).default_config(1, 2, (3, 384, 256), True) == {"BLOCK_SIZE_M": 4}
    assert sys.modules.get("vllm") is before


def test_tuned_settings_are_those_of_the_nearest_batch(tmp_path):
    (tmp_path / "fused_moe.py").write_bytes(STAND_IN.read_bytes())
    (tmp_path / "configs").mkdir()
    tuned = {"triton_version": "3.4.0", "1": {"BLOCK_SIZE_M": 16}, "64": {"BLOCK_SIZE_M": 64}}
    (tmp_path / "configs" / "E=3,N=256.json").write_text(json.dumps(tuned))
    source = VllmSource(tmp_path / "fused_moe.py")
    assert [source.tuned_config(tokens, (3, 384, 256), True) for tokens in (32, 33)] == [tuned["1"], tuned["64"]]
    assert source.tuned_config(1, (4, 384, 256), True) is None


def test_another_file_is_refused_by_what_it_lacks(tmp_path):
    (tmp_path / "other.py").touch()
    with pytest.raises(ValueError, match="lacks invoke_fused_moe_triton_kernel"):
        VllmSource(tmp_path / "other.py")
