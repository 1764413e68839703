"""The Blackwell forms that Triton does not use, against the ISA's formulas and against results recorded on GPUs."""

import itertools
import math
from contextlib import nullcontext

import ml_dtypes
import numpy as np
import pytest

import emulate
import ptx
from tests.emulate.recordings import recorded
from tests.ptx.interpreter import blackwell
from tests.ptx.interpreter.probes import scalars, tensors
from tests.ptx.interpreter.probes.tensors import listed
from tests.ptx.interpreter.probes.writer import Probe, noise

NARROW = {
    "e2m1": (4, ml_dtypes.float4_e2m1fn),
    "e2m3": (6, ml_dtypes.float6_e2m3fn),
    "e3m2": (6, ml_dtypes.float6_e3m2fn),
}
GROUP, MEMBER = np.divmod(np.arange(32), 4)


def run_legal(probe):
    """Where there is an assembler, it must take the text too."""
    try:
        from ptx.runtime.assembler import assemble
    except ImportError:
        pass
    else:
        assemble(probe.source, probe.target)
    return probe.run(ptx.interpret)


def load_registers(probe, first, words):
    """From [threads, registers]."""
    words = np.ascontiguousarray(words).view(np.uint32).reshape(probe.threads, -1)
    probe.pointer("%d0", words, per_thread=words[0].nbytes)
    for i in range(words.shape[1]):
        probe += f"ld.global.b32 %r{first + i}, [%d0 + {4 * i}];"


def densely(codes, bits):
    """Each row's codes as one little-endian number."""
    numbers = (sum(int(code) << bits * i for i, code in enumerate(row)) for row in codes.reshape(-1, codes.shape[-1]))
    data = b"".join(number.to_bytes(bits * codes.shape[-1] // 8, "little") for number in numbers)
    return np.frombuffer(data, np.uint8).reshape(*codes.shape[:-1], -1)


def warp_products(form, a, b, c, scales=(), selectors=()):
    """A warp for each tile. a and b are rows of 32 bytes, c is bits, and selectors are a byte and a thread each."""
    warps = math.gcd(len(a), 24)
    probe = Probe((32 * warps,), (len(a) // warps,), target="sm_120")
    a, b = (np.ascontiguousarray(each).view(np.uint32) for each in (a, b))
    load_registers(probe, 10, np.stack([a[:, GROUP + 8 * (i % 2), MEMBER + 4 * (i // 2)] for i in range(4)], -1))
    load_registers(probe, 20, np.stack([b[:, GROUP, MEMBER + 4 * i] for i in range(2)], -1))
    places = [(slice(None), GROUP + 8 * (i // 2), 2 * MEMBER + i % 2) for i in range(4)]
    load_registers(probe, 30, np.stack([c[place] for place in places], -1))
    tail = ""
    for register, codes, (byte, thread) in zip((50, 51), scales, selectors, strict=False):
        givers, data = codes.shape[1] // 8, noise("unused scales", len(a) * 128, np.uint8).reshape(-1, 8, 4, 4)
        for row in range(codes.shape[1]):
            data[:, row % 8, givers * thread + row // 8, byte : byte + codes.shape[2]] = codes[:, row]
        load_registers(probe, register, data)
        tail += f", %r{register}, {{{byte}, {thread}}}"
    probe += f"mma.sync.aligned.{form} {listed(40, 4)}, {listed(10, 4)}, {listed(20, 2)}, {listed(30, 4)}{tail};"
    for i in range(4):
        probe.record(i, f"%r{40 + i}")
    d = np.empty_like(c)
    for place, values in zip(places, run_legal(probe).values(), strict=True):
        d[place] = values.reshape(-1, 32)
    return d


@pytest.mark.parametrize(
    ("name", "form", "selectors"),
    [
        ("bf16", "k16.row.col.f32.bf16.bf16.f32", ()),
        ("e4m3", "k32.row.col.f32.e4m3.e4m3.f32", ()),
        ("e4m3", "k32.row.col.kind::f8f6f4.f32.e4m3.e4m3.f32", ()),
        ("mxfp8_e4m3", "k32.row.col.kind::mxf8f6f4.block_scale.f32.e4m3.e4m3.f32.ue8m0", ((3, 1), (1, 2))),
        ("mxfp8_e5m2", "k32.row.col.kind::mxf8f6f4.block_scale.f32.e5m2.e5m2.f32.ue8m0", ((1, 0), (2, 3))),
        ("mxfp4", "k64.row.col.kind::mxf4.block_scale.f32.e2m1.e2m1.f32.ue8m0", ((2, 1), (0, 1))),
        ("nvfp4", "k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3", ((0, 1), (0, 3))),
    ],
)
def test_mma_sync_gives_recorded_sm_120_results(name, form, selectors):
    tiles = recorded(f"sm120_mmasync_{name}")
    a, b = (densely(tiles[part], 4) if "fp4" in name else tiles[part] for part in "ab")
    scales = [tiles[part] for part in ("sa", "sb") if selectors]
    assert np.array_equal(warp_products(f"m16n8{form}", a, b, tiles["c"], scales, selectors), tiles["d"])


@pytest.mark.parametrize("narrow", NARROW)
def test_mma_sync_finds_fp4_and_fp6_in_their_bytes(narrow):
    bits, dtype = NARROW[narrow]
    a = noise("a", 6 * 16 * 32, np.uint8).reshape(6, 16, 32) & 0xB7
    b = noise("b", 6 * 8 * 32, np.uint8).reshape(6, 8, 32) >> 8 - bits
    form = f"m16n8k32.row.col.kind::f8f6f4.f32.e4m3.{narrow}.f32"
    d = warp_products(form, a, b << 6 - bits, np.zeros((6, 16, 8), np.uint32))
    for tile in range(6):
        expected = emulate.mma(a[tile].view(ml_dtypes.float8_e4m3fn), b[tile].view(dtype), arch="sm_120")
        assert np.array_equal(d[tile], expected.view(np.uint32))


@pytest.mark.parametrize("selectors", [((1, 0), (0, 0)), ((0, 2), (0, 0)), ((0, 0), (0, 4))])
def test_selectors_outside_the_isas_table_are_reported(selectors):
    probe = Probe((32,), target="sm_120")
    scales = ", ".join(f"%r0, {{{byte}, {thread}}}" for byte, thread in selectors)
    probe += "mma.sync.aligned.m16n8k64.row.col.kind::mxf4.block_scale.f32.e2m1.e2m1.f32.ue8m0"
    probe += f"{listed(0, 4)}, {listed(0, 4)}, {listed(0, 2)}, {listed(0, 4)}, {scales};"
    with pytest.raises(ptx.KernelFault, match=r"^undefined behaviour"):
        probe.run(ptx.interpret)


def tcgen05_products(kind, descriptor, a, b, c, scales=(), lane=0):
    """The dot products of up to 8 rows of 32 bytes, as the diagonal of D. Scales are a word for each row."""
    probe, count = blackwell.probe_with_tensor_memory(), len(a)
    probe += blackwell.START + "mad.lo.u32 %r8, %thread, 32, %shared;"
    for offset, rows in ((0, a), (4096, b)):
        tiles = np.pad(rows.view(np.uint8), ((0, 128 - count), (0, 0))).reshape(16, 8, 2, 16).swapaxes(1, 2)
        load_registers(probe, 20, tiles)
        probe += f"st.shared.v4.b32 [%r8 + {offset}], {listed(20, 4)};"
        probe += f"st.shared.v4.b32 [%r8 + {offset + 16}], {listed(24, 4)};"
    columns = np.zeros((128, 16), np.uint32)
    columns[lane + np.arange(count), np.arange(count)] = c
    for column, words in zip((8, 12), scales, strict=False):
        columns.reshape(4, 32, 16)[:, :count, column] = np.ascontiguousarray(words).view(np.uint32)[:, 0]
    load_registers(probe, 20, columns)
    probe += blackwell.move("st", [f"%r{20 + i}" for i in range(16)]) + blackwell.WAIT_FOR_STORES
    probe += f"fence.proxy.async; {blackwell.BEFORE} {blackwell.SYNC} {blackwell.AFTER}"
    probe += blackwell.matrix_descriptor("%d6", 0) + blackwell.matrix_descriptor("%d7", 4096)
    operands = f"[%r12 + {lane << 16}], %d6, %d7, {descriptor}{', [%r12 + 8], [%r12 + 12]' * bool(scales)}, %p0"
    probe += f"@%p0 tcgen05.mma.cta_group::1.kind::{kind} {operands};"
    probe += (
        blackwell.COMMIT + blackwell.WAIT + blackwell.AFTER + blackwell.move("ld", [f"%r{20 + i}" for i in range(8)])
    )
    probe += blackwell.WAIT_FOR_LOADS + blackwell.SYNC + blackwell.FREE
    for i in range(count):
        probe.record(i, f"%r{20 + i}")
    return [int(values[lane + i]) for i, values in run_legal(probe).items()]


def with_padding(codes, bits):
    """Each 16 codes at the start of 16 bytes."""
    dense = densely(codes.reshape(len(codes), 2, 16), bits)
    return np.pad(dense, ((0, 0), (0, 0), (0, 16 - 2 * bits)), constant_values=0xFF).reshape(len(codes), 32)


def recorded_on_b200(name, *parts):
    vectors = recorded("b200_tcgen05")
    return [vectors[f"{name}_{part}"] for part in parts]


@pytest.mark.parametrize(("m", "lane"), [(128, 0), (64, 16)])
@pytest.mark.parametrize(
    ("name", "code"),
    [("f16", 0), ("bf16", 1), ("bf16_floor", 1), ("e4m3", 0), ("e5m2", 1), ("e2m3", 3), ("e3m2", 4), ("e2m1", 5)],
)
def test_tcgen05_gives_recorded_b200_results(name, code, m, lane):
    a, b, c, d = recorded_on_b200(name, *"abcd")
    if name in NARROW:
        a, b = (with_padding(each, NARROW[name][0]) for each in (a, b))
    descriptor = blackwell.instruction_descriptor(m, 8, code, code)
    assert tcgen05_products("f16" if "16" in name else "f8f6f4", descriptor, a, b, c, lane=lane) == d.tolist()


@pytest.mark.parametrize(
    ("name", "kind", "bytes_"),
    [
        ("mxf8f6f4_e2m1", "mxf8f6f4.block_scale.block32", (3, 1)),
        ("mxf4_2x", "mxf4.block_scale", (0, 2)),
        ("mxf4_2x", "mxf4nvf4.block_scale.scale_vec::2X", (2, 0)),
        ("mxf4_4x", "mxf4nvf4.block_scale.scale_vec::4X", (0, 0)),
        ("nvfp4", "mxf4nvf4.block_scale.block16", (0, 0)),
    ],
)
def test_block_scaled_tcgen05_gives_recorded_b200_results(name, kind, bytes_):
    a, b, c, d, *scales = recorded_on_b200(name, *"abcd", "sa", "sb")
    is_packed = "mxf4" in kind
    a, b = (densely(each, 4) if is_packed else with_padding(each, 4) for each in (a, b))
    words = [
        np.pad(codes, ((0, 0), (byte, 4 - byte - codes.shape[1])), constant_values=0xFF)
        for codes, byte in zip(scales, bytes_, strict=True)
    ]
    descriptor = blackwell.scaled_descriptor(8, 1 if is_packed else 5, name != "nvfp4", *bytes_)
    assert tcgen05_products(kind, descriptor, a, b, c, words) == d.tolist()


@pytest.mark.parametrize(("negations", "product"), [(0, 48), (1, -48), (2, -48), (3, 48)])
def test_tcgen05_negates_either_factor(negations, product):
    ones, halves = (np.full((1, 32), value, ml_dtypes.float4_e2m1fn).view(np.uint8) for value in (1, 1.5))
    descriptor = blackwell.instruction_descriptor(128, 8, 5, 5) | negations << 13
    d = tcgen05_products("f8f6f4", descriptor, with_padding(ones, 4), with_padding(halves, 4), [0])
    assert d == [np.float32(product).view(np.uint32)]


@pytest.mark.parametrize(("space", "column"), [("cta", 128), ("cluster", 128), ("cta", 64)])
def test_padded_fp4_goes_through_tma_and_ldmatrix_to_the_low_halves_of_bytes(space, column):
    codes = noise("fp4", 8 * 256, np.uint8).reshape(8, 256) & 15
    probe = tensors.with_barrier(Probe((32,), shared_bytes=tensors.SHARED_BYTES, target="sm_120"))
    probe.pointer("%d4", ptx.tiled(densely(codes, 4).copy(), (8, 64), padded_fp4=True))
    copy = f"cp.async.bulk.tensor.2d.{tensors.LOAD.replace('cluster', space)} [%shared], [%d4, {{{column}, 0}}]"
    tensors.load_and_wait(probe, copy, 8 * 64, 0)
    probe += (
        "and.b32 %r0, %lane, 7; mad.lo.u32 %r0, %r0, 128, %shared; and.b32 %r1, %lane, 24; mad.lo.u32 %r0, %r1, 2, %r0;"
    )
    probe += f"ldmatrix.sync.aligned.m8n16.x4.shared.b8x16.b4x16_p64 {listed(10, 4)}, [%r0];"
    for i in range(4):
        probe.record(i, f"%r{10 + i}")
    with nullcontext() if (space, column) == ("cta", 128) else pytest.raises(ptx.KernelFault, match="padded FP4"):
        for i, words in run_legal(probe).items():
            assert np.array_equal(
                words.astype(np.uint32).view(np.uint8).reshape(8, 16), codes[:, 128 + 16 * i :][:, :16]
            )


@pytest.mark.parametrize(("shape", "box"), [((8, 128), (8, 32)), ((8, 96), (8, 64))])
def test_a_padded_fp4_map_has_the_drivers_limits(shape, box):
    with pytest.raises(ValueError, match="padded FP4"):
        ptx.tiled(np.zeros(shape, np.uint8), box, padded_fp4=True)


def results_of(text, result, *sources):
    """`text` computes `result` from %r10 and up."""
    probe = Probe((256,), (len(sources[0]) // 256,), target="sm_100")
    load_registers(probe, 10, np.stack(sources, -1))
    probe += f"{{ .reg .b8 nibbles; {text} }}"
    probe.record("result", result)
    return run_legal(probe)["result"]


FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
MIDDLES = np.array([sum(pair) / 2 for pair in itertools.pairwise(FP4_VALUES)], np.float32).view(np.uint32)
POWERS = np.array([2.0**-127, 2.0**-126, 1, 2.0**127], np.float32).view(np.uint32)
EDGES = np.concatenate([np.concatenate([MIDDLES, POWERS]) + step - 1 for step in range(3)])
FLOATS = np.concatenate([EDGES, EDGES | 1 << 31, scalars.float_inputs("f32", 0)])[: scalars.CASES]


def fp4_code(value):
    if math.isnan(value):
        return 7
    nearest = min(range(8), key=lambda code: (abs(FP4_VALUES[code] - min(abs(value), 6)), code % 2))
    return nearest + 8 * (math.copysign(1, value) < 0)


def test_floats_become_the_nearest_fp4():
    text = "cvt.rn.satfinite.e2m1x2.f32 nibbles, %r10, %r11; cvt.u32.u8 %r0, nibbles;"
    codes = [fp4_code(value) for value in FLOATS.view(np.float32).tolist()]
    expected = [high << 4 | low for high, low in zip(codes, codes[::-1], strict=True)]
    assert results_of(text, "%r0", FLOATS, FLOATS[::-1]).tolist() == expected


def test_fp4_becomes_fp16():
    text = "cvt.u8.u32 nibbles, %r10; cvt.rn.f16x2.e2m1x2 %r0, nibbles;"
    values = np.array([*FP4_VALUES, *(-float(value) for value in FP4_VALUES)], np.float16).view(np.uint16).tolist()
    expected = [high << 16 | low for high, low in itertools.product(values, values)]
    assert results_of(text, "%r0", np.arange(256, dtype=np.uint32)).tolist() == expected


@pytest.mark.parametrize("modifiers", ["rz", "rp", "rz.satfinite", "rp.satfinite"])
def test_floats_become_the_next_power_of_two(modifiers):
    def code(value):
        if math.isnan(value):
            return 255
        below = sum(2.0 ** (code - 127) <= abs(value) for code in range(1, 256))
        above = sum(2.0 ** (code - 127) < abs(value) for code in range(255))
        return min(above if "rp" in modifiers else below, 254 if "satfinite" in modifiers else 255)

    codes = [code(value) for value in FLOATS[:512].view(np.float32).tolist()]
    results = results_of(f"cvt.{modifiers}.ue8m0x2.f32 %h0, %r10, 0f3F800000;", "%h0", FLOATS[:512])
    assert results.tolist() == [high << 8 | 127 for high in codes]


def test_scales_become_bf16():
    results = results_of(
        "cvt.u16.u32 %h0, %r10; cvt.rn.bf16x2.ue8m0x2 %r0, %h0;", "%r0", np.arange(256, dtype=np.uint32)
    )
    assert results.tolist() == [0x40 << 16 | low for low in (0x40, *(code << 7 for code in range(1, 255)), 0x7FFF)]


def test_a_pair_of_fmas_is_two_fmas():
    a, b, c = (scalars.float_inputs("f32", position) for position in range(3))
    pair = "mov.b64 %d1, {%r10, %r11}; mov.b64 %d2, {%r11, %r12}; mov.b64 %d3, {%r12, %r10};"
    pair += "fma.rn.f32x2 %d1, %d1, %d2, %d3;"
    singly = "fma.rn.f32 %r0, %r10, %r11, %r12; fma.rn.f32 %r1, %r11, %r12, %r10; mov.b64 %d1, {%r0, %r1};"
    assert np.array_equal(results_of(pair, "%d1", a, b, c), results_of(singly, "%d1", a, b, c))


def test_sm_120_has_99_kib_of_shared_memory():
    Probe(shared_bytes=99 << 10, target="sm_120").run(ptx.interpret)
    with pytest.raises(ValueError, match="shared_bytes must be from 0 to 101376"):
        Probe(shared_bytes=100 << 10, target="sm_120").run(ptx.interpret)
