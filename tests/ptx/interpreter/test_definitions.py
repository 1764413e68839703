"""Instructions against their definitions in Python's exact numbers."""

from fractions import Fraction

import numpy as np
import pytest

import ptx
from tests.ptx.interpreter.probes import scalars
from tests.ptx.interpreter.probes.writer import HEADER, Probe


def results_and_sources(form):
    sources = [scalars.inputs(kind, position) for position, kind in enumerate(form[2:])]
    return scalars.probe_of([form]).run(ptx.interpret)[form[0]], sources


def signed(value, bits):
    return value - (value >> bits - 1 << bits)


def bit_field(a, position, length, bits, is_signed):
    sign = a >> min(position + length - 1, bits - 1) & 1 if is_signed and length else 0
    return sum((a >> position + i & 1 if i < length and position + i < bits else sign) << i for i in range(bits))


def nth_set_bit(mask, base, offset):
    offset = signed(offset, 32)
    places = [base] if offset == 0 else range(base, 32) if offset > 0 else range(base, -1, -1)
    return [*(place for place in places if mask >> place & 1), *[-1] * 32][max(abs(offset) - 1, 0)]


def permuted(a, b, control):
    picks = [((b << 32 | a) >> 8 * (control >> 4 * i & 7) & 255, control >> 4 * i & 8) for i in range(4)]
    return sum((255 * (byte >> 7) if extends else byte) << 8 * i for i, (byte, extends) in enumerate(picks))


INTEGER_DEFINITIONS = {
    "mul.hi.s64": lambda a, b: signed(a, 64) * signed(b, 64) >> 64,
    "mul.hi.u32": lambda a, b: a * b >> 32,
    "mad.wide.s32": lambda a, b, c: signed(a, 32) * signed(b, 32) + c,
    "div.s64": lambda a, b: int(Fraction(signed(a, 64), signed(b, 64))),
    "rem.s32": lambda a, b: a - b * int(Fraction(signed(a, 32), signed(b, 32))),
    "shl.b16": lambda a, b: a << b,
    "shr.s32": lambda a, b: signed(a, 32) >> b,
    "shr.u64": lambda a, b: a >> b,
    "shf.l.clamp.b32": lambda a, b, c: (b << 32 | a) << min(c, 32) >> 32,
    "shf.r.wrap.b32": lambda a, b, c: (b << 32 | a) >> c % 32,
    "clz.b64": lambda a: 64 - a.bit_length(),
    "brev.b32": lambda a: int(f"{a:032b}"[::-1], 2),
    "bfind.s32": lambda a: max(signed(a, 32), ~signed(a, 32)).bit_length() - 1,
    "fns.b32": nth_set_bit,
    "bfe.s32": lambda *sources: bit_field(*sources, 32, True),
    "bfe.u64": lambda *sources: bit_field(*sources, 64, False),
    "bfi.b32": lambda a, b, at, length: b & ~(2**length - 1 << at) | a % 2**length << at,
    "prmt.b32": permuted,
    "lop3.b32;, 202": lambda a, b, c: a & b | ~a & c,
    "cvt.u64.s8": lambda a: signed(a % 256, 8),
    "cvt.sat.s8.u32": lambda a: min(a, 127),
}
FORMS = {form[0]: form for forms in scalars.FORMS.values() for form in forms}


@pytest.mark.parametrize("name", INTEGER_DEFINITIONS)
def test_integer_instruction(name):
    results, sources = results_and_sources(FORMS[name])
    modulus = 256 ** scalars.size_of(FORMS[name][1])
    cases = zip(*(source.tolist() for source in sources), strict=True)
    assert results.tolist() == [INTEGER_DEFINITIONS[name](*case) % modulus for case in cases]


def test_a_carry_joins_the_halves_of_a_product():
    text = f"""{HEADER}.visible .entry test(.param .u64 rows) {{
        .reg .b32 %r<5>; .reg .b64 %row;
        mov.u32 %r4, %tid.x; ld.param.u64 %row, [rows]; mad.wide.u32 %row, %r4, 16, %row;
        ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%row];
        mad.lo.cc.u32 %r2, %r0, %r1, %r2; madc.hi.u32 %r3, %r0, %r1, %r3;
        st.global.v2.b32 [%row], {{%r2, %r3}};
    }}"""
    rows = np.random.default_rng(0).integers(0, 2**32, (64, 4), np.uint32)
    expected = [(a * b + low + (high << 32)) % 2**64 for a, b, low, high in rows.tolist()]
    ptx.interpret(text, [rows], block=len(rows))
    assert rows.view(np.uint64)[:, 0].tolist() == expected


def is_rounded(result, exact, mode):
    """Whether a finite float is the right one among its neighbours. Beyond the largest lies the next power of two."""
    value = Fraction(float(result))
    with np.errstate(over="ignore"):
        below, above = (np.nextafter(result, type(result)(side)) for side in (-np.inf, np.inf))
    if mode == "rz":
        mode = "rm" if exact > 0 else "rp"
    if mode == "rm":
        return value <= exact and (np.isinf(above) or exact < Fraction(float(above)))
    if mode == "rp":
        return value >= exact and (np.isinf(below) or exact > Fraction(float(below)))
    nearest_other = min(abs(exact - Fraction(float(other))) for other in (below, above) if np.isfinite(other))
    is_even = not int(np.array(result).view(f"u{result.itemsize}")) % 2
    return abs(exact - value) < nearest_other or (abs(exact - value) == nearest_other and is_even)


EXACT = {
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "fma": lambda a, b, c: a * b + c,
    "div": lambda a, b: a / b,
}
ROUNDED = [f"{op}.{mode}.f32" for op in EXACT for mode in scalars.MODES] + ["fma.rn.f64", "fma.rn.f16", "fma.rn.bf16"]
ROUNDED += [f"cvt.{mode}.{types}" for mode in scalars.MODES for types in ("f16.f32", "bf16.f32", "f32.f64", "f32.u64")]


@pytest.mark.parametrize("name", [*ROUNDED, "cvt.rn.bf16.f64"])
def test_rounding(name):
    opcode, mode, *_ = name.split(".")
    results, sources = results_and_sources(FORMS[name])
    dtype = np.dtype(scalars.FLOATS[FORMS[name][1]])
    results = results.astype(f"u{dtype.itemsize}").view(dtype)
    sources = [source.view(scalars.FLOATS.get(FORMS[name][2], source.dtype)) for source in sources]
    with np.errstate(invalid="ignore"):
        finite = np.all([np.isfinite(each) for each in (results, *sources)], axis=0)
    assert finite.sum() > len(results) / 2
    for case in np.flatnonzero(finite):
        exact = EXACT.get(opcode, lambda a: a)(*(Fraction(source[case].item()) for source in sources))
        assert is_rounded(results[case], exact, mode), [source[case] for source in sources]


@pytest.mark.parametrize(
    ("operands", "bits"),
    [
        # In float64 these sums land on a float32 tie, from below and from above.
        ("0f3F800001, 0f337FFFFE, 0f3F800001", 0x3F800001),
        ("0f3F800001, 0fB37FFFFE, 0f3F800001", 0x3F800001),
        ("0f1A000001, 0f19FFFFFE, 0f00400001", 0x00400001),
    ],
)
def test_fma_rounds_once(operands, bits):
    probe = Probe((1,))
    probe += f"fma.rn.f32 %r0, {operands};"
    probe.record("sum", "%r0")
    assert probe.run(ptx.interpret)["sum"][0] == bits


@pytest.mark.parametrize(("operands", "bits"), [("0f00800000, 0f3F7FFFFF", 0), ("0f00800001, 0f3F7FFFFE", 0x00800000)])
def test_ftz_flushes_as_ptxas_does_when_it_folds_constants(operands, bits):
    probe = Probe((1,))
    probe += f"mul.rn.ftz.f32 %r0, {operands};"
    probe.record("product", "%r0")
    assert probe.run(ptx.interpret)["product"][0] == bits
