"""What importing numoe costs, and its seeded data."""

import hashlib
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import numoe
from numoe.testing.bits import digest
from numoe.testing.synthetic import normal, synthetic_layer

ROOT = Path(__file__).parents[3]


def test_the_emulator_needs_no_heavy_or_optional_package():
    script = """
import sys
import numoe
assert "numpy" not in sys.modules
from numoe.testing.synthetic import synthetic_layer, synthetic_tokens
synthetic_layer(experts=2, hidden=32, width=32)(synthetic_tokens(1, 32), backend="emulate")
numoe.load, numoe.testing.assert_same_bits
heavy = ("ptx.language", "ptx.interpreter", "cuda", "torch", "hypothesis", "huggingface_hub", "numba.cuda")
print([name for name in heavy if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).strip() == "[]"


@pytest.mark.parametrize("package", [numoe, numoe.testing])
def test_every_public_name_exists(package):
    for name in package.__all__:
        assert getattr(package, name) is not None
        assert name in dir(package)
    assert not hasattr(package, "no_such_name")


def test_seeded_values_follow_from_shake_128_alone():
    terms = struct.unpack("<6h", hashlib.shake_128(b"5 name 0").digest(12))
    assert normal((2,), 5, "name", exponent=-1, dtype=np.float32).tolist() == [
        sum(terms[:3]) / 2**16,
        sum(terms[3:]) / 2**16,
    ]


def test_seeded_values_are_nearly_normal_and_never_repeat():
    values = normal((2, 2**20), 0, "name", dtype=np.float32)
    assert abs(values.mean()) < 0.005 and abs(values.std() - 1) < 0.005
    assert abs(np.corrcoef(values)[0, 1]) < 0.005


def test_the_seeded_layer_keeps_its_bits():
    # Digests recorded on a GPU stand on these.
    layer = synthetic_layer("bf16", biased=True)
    arrays = (layer.router_weight, layer.selection_bias, layer.experts.gate.data, layer.experts.down.data)
    assert [digest(array) for array in arrays] == [
        "b0a23289af445468",
        "9aca9d27eaae6364",
        "ea48c4a349e39e69",
        "a3b8de4f522a319f",
    ]
