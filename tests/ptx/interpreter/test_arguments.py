"""What `interpret` and `launch` take, and what they refuse."""

import dataclasses
import pickle
import struct
import subprocess
import sys

import numpy as np
import pytest

import ptx
from ptx.interpreter import encode_tensor_map, launch
from ptx.tensor_map import TensorMap
from tests.ptx.interpreter.probes.writer import HEADER


def storing(type_, directives=""):
    """A kernel that stores its second parameter where its first points."""
    return f"""{HEADER}.entry store(.param .u64 target, .param .{type_} value) {directives} {{
        .reg .b64 %address, %value;
        ld.param.u64 %address, [target]; ld.param.b{type_[1:]} %value, [value]; st.global.b64 [%address], %value;
    }}"""


@pytest.mark.parametrize(
    ("type_", "value", "bits"),
    [
        ("u32", -1, 0xFFFFFFFF),
        ("u32", 2**32 - 1, 0xFFFFFFFF),
        ("u8", True, 1),
        ("u64", np.int32(-2), 2**64 - 2),
        ("u32", np.int64(5), 5),
        ("b32", np.float32(1), 0x3F800000),
        ("f32", 1, 0x3F800000),
        ("f32", np.float64(-2), 0xC0000000),
        ("f64", 1.0, 0x3FF << 52),
        ("u16", b"\x01\x02", 0x0201),
    ],
)
def test_a_scalar_stands_for_itself(type_, value, bits):
    target = np.zeros((), np.uint64)
    ptx.interpret(storing(type_), [target, value])
    assert target == bits


WORDS = np.zeros(4, np.uint64)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ([WORDS], {}, ValueError, "2 parameters; got 1"),
        (WORDS, {}, TypeError, "list or tuple"),
        ([WORDS, 2**32], {}, ValueError, "argument 1.*cannot hold"),
        ([WORDS, 1.5], {}, TypeError, "argument 1.*np.float32"),
        ([WORDS, None], {}, TypeError, "argument 1.*NoneType"),
        ([WORDS, b"12345"], {}, ValueError, "argument 1.*5 bytes"),
        ([WORDS, WORDS], {}, TypeError, "argument 1.*pointer"),
        ([WORDS[::2], 0], {}, ValueError, "argument 0.*C-contiguous"),
        ([np.array([None]), 0], {}, ValueError, "argument 0.*numbers"),
        ([WORDS, 0], {"grid": (1, 0)}, ValueError, "grid"),
        ([WORDS, 0], {"grid": 2.0}, TypeError, "grid"),
        ([WORDS, 0], {"block": (1, 1, 1, 1)}, ValueError, "block"),
        ([WORDS, 0], {"block": (64, 32)}, ValueError, "1024 threads"),
        ([WORDS, 0], {"shared_bytes": 228 << 10}, ValueError, "shared_bytes"),
        ([WORDS, 0], {"max_steps": 0}, ValueError, "max_steps"),
        ([np.frombuffer(bytes(8)), 0], {}, ptx.KernelFault, "argument 0, which is read-only"),
        ([np.zeros(7, np.uint8), 0], {}, ptx.KernelFault, "argument 0, which has 7 bytes"),
        ([0, 0], {}, ptx.KernelFault, "out of bounds.*0x0"),
    ],
)
def test_a_bad_argument_is_named(arguments, options, error, message):
    with pytest.raises(error, match=message) as raised:
        ptx.interpret(storing("u32"), arguments, **options)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)  # As between a fuzzer's processes.


@pytest.mark.parametrize(("directive", "message"), [(".maxntid 64, 1, 1", "64 threads"), (".reqntid 256", "reqntid")])
def test_the_kernels_own_limits_on_blocks_hold(directive, message):
    with pytest.raises(ValueError, match=message):
        ptx.interpret(storing("u32", directive), [WORDS, 0])


def test_launch_uses_host_addresses_and_prefers_the_writable_of_two_overlapping_arrays():
    whole = np.zeros(64, np.uint8)
    read_only = whole.view()
    read_only.flags.writeable = False

    def store_at(offset):
        params = [struct.pack("<Q", whole.ctypes.data + offset), struct.pack("<q", 7)]
        launch(storing("u32"), params, [read_only, whole[12:32]], 1, 32, 0)

    store_at(16)
    assert np.flatnonzero(whole).tolist() == [16]
    for offset, message in ((8, "read-only"), (64, "offset 64 of allocation 0"), (20, "misaligned")):
        with pytest.raises(ptx.KernelFault, match=message):
            store_at(offset)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"address": 8}, "address"),
        ({"itemsize": 3}, "elements of"),
        ({"shape": (0, 4)}, "axes of"),
        ({"shape": (2**32 + 1, 4)}, "axes of"),
        ({"shape": (1,) * 6}, "1 to 5 axes"),
        ({"strides": (24,)}, "strides"),
        ({"strides": (-128,)}, "strides"),
        ({"strides": (2**40,)}, "strides"),
        ({"box": (64, 257)}, "box sizes"),
        ({"box": (4, 4), "swizzle": 0}, "multiple of 16"),
        ({"swizzle": 64}, "no longer than"),
        ({"swizzle": 16}, "swizzle of"),
        ({"box": (32, 4)}, "shorter than"),
    ],
)
def test_a_tensor_map_keeps_to_the_drivers_limits(change, message):
    sound = TensorMap(4096, 2, (64, 4), (128,), (64, 4), 128)
    assert len(encode_tensor_map(sound)) == 128
    with pytest.raises(ValueError, match=message):
        encode_tensor_map(dataclasses.replace(sound, **change))


def test_it_needs_no_cuda_extra():
    script = "import sys, ptx; ptx.interpret(sys.argv[1], []); print([name for name in sys.modules if 'cuda' in name])"
    printed = subprocess.check_output([sys.executable, "-c", script, HEADER + ".entry idle() { ret; }"], text=True)
    assert not {"cuda", "numba.cuda", "ptx.runtime.cuda"} & set(printed.split("'"))
