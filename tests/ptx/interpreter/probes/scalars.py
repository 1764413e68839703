"""Probes of the instructions that compute a register from registers: one thread for each set of inputs."""

import itertools

import ml_dtypes
import numpy as np

from tests.ptx.interpreter.probes.writer import Probe, noise

CASES = 2048
FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
INTEGERS = ("u16", "u32", "u64", "s16", "s32", "s64")
MODES = ("rn", "rz", "rm", "rp")
# Inputs that are not just a type: the type, and the range of values.
RANGES = {"amount": ("u32", 0, 72), "lane": ("u32", 0, 32), "offset": ("s32", -12, 13), "pred": ("pred", 0, 2)}


def size_of(type_):
    """Of the register that holds it, in bytes."""
    if type_.endswith("x2"):
        return 2 if type_.startswith("e") else 4
    return 1 if type_ == "pred" else max(int(type_.lstrip("busf")), 16) // 8


def with_specials(values, specials, position):
    """The first cases give the first two operands every pair of special values."""
    count = len(specials)
    cases = np.arange(count * count)
    values[cases] = specials[
        (cases % count, cases // count, (cases + cases // count) % count, cases * 5 % count)[position]
    ]
    return values


def float_inputs(type_, position):
    dtype, info = FLOATS[type_], ml_dtypes.finfo(FLOATS[type_])
    bits = np.dtype(f"u{np.dtype(dtype).itemsize}")
    values = noise(f"{type_} {position}", CASES, bits)
    # Most get exponents near one, so that they meet in sums. Many get short fractions, so that results tie.
    exponents = (noise(f"exponents {position}", CASES, np.uint8) % 24).astype(bits) + (info.maxexp - 12)
    near_one = values & ~bits.type((2**info.nexp - 1) << info.nmant) | exponents << info.nmant
    shifts = (noise(f"shifts {position}", CASES, np.uint8) % info.nmant).astype(bits)
    values = np.choose(
        np.arange(CASES) % 4, [values, near_one, near_one >> shifts << shifts, near_one >> shifts << shifts]
    )
    specials = [0, 1, 0.5, 2.5, np.inf, info.max, info.tiny, info.smallest_subnormal, 464, 65520, 2**31, 2**63, 2**-10]
    with np.errstate(over="ignore"):
        specials = np.array([*specials, np.nan], np.float64).astype(dtype).view(bits)
    return with_specials(values, np.concatenate([specials, specials | 1 << 8 * bits.itemsize - 1]), position)


def inputs(kind, position):
    """The bits of an operand in each case."""
    if kind in RANGES:
        _, low, high = RANGES[kind]
        return (noise(f"{kind} {position}", CASES, np.uint16).astype(np.int64) % (high - low) + low).astype(np.uint32)
    if kind in FLOATS:
        return float_inputs(kind, position)
    if kind in ("f16x2", "bf16x2"):
        halves = float_inputs(kind[:-2], position).astype(np.uint32)
        return halves | halves[::-1] << 16
    dtype = np.dtype(f"u{size_of(kind.removeprefix('nonzero '))}")
    bits = 8 * dtype.itemsize
    values = noise(f"{bits} {position}", CASES, dtype) >> (
        noise(f"lengths {position}", CASES, np.uint8) % bits * (np.arange(CASES) % 2)
    ).astype(dtype)
    specials = [0, 1, 2, 7, 127, 128, 255, 256, 2 ** (bits - 1) - 1, 2 ** (bits - 1), 2**bits - 2, 2**bits - 1]
    values = with_specials(values, np.array(specials, dtype), position)
    return np.maximum(values, 1) if kind.startswith("nonzero") else values


def type_of(kind):
    return RANGES[kind][0] if kind in RANGES else kind.removeprefix("nonzero ")


def register(kind, number):
    return f"%{ {1: 'p', 2: 'h', 4: 'r', 8: 'd'}[size_of(type_of(kind))] }{number}"


def probe_of(forms, block=256):
    """A form is an instruction, its result's type and each source's kind. Text after `;` ends its operands."""
    probe, rows = Probe((block,), (CASES // block,)), {}
    for _, _, *kinds in forms:
        for position, kind in enumerate(kinds):
            rows.setdefault((kind, position), len(rows))
    probe.pointer("%d8", np.array([inputs(*row).astype(np.uint64) for row in rows]), per_thread=8)
    for text, result, *kinds in forms:
        for position, kind in enumerate(kinds):
            source, address = register(kind, position + 1), f"[%d8 + {8 * CASES * rows[kind, position]}]"
            if kind == "pred":
                probe += f"ld.global.b32 %r9, {address}; setp.ne.b32 {source}, %r9, 0;"
            else:
                probe += f"ld.global.b{8 * size_of(type_of(kind))} {source}, {address};"
        opcode, _, tail = text.partition(";")
        operands = [register(result, 0), *(register(kind, position + 1) for position, kind in enumerate(kinds))]
        probe += f"{opcode} {', '.join(operands)}{tail};"
        moves_nans = opcode.startswith(("abs", "neg", "cvt.f")) or "f64" in opcode
        probe.record(text, operands[0], FLOATS.get(result) if moves_nans else None)
    return probe


INTEGER_FORMS = [
    *((f"{op}.{t}", t, t, t) for op in ("add", "sub", "min", "max", "mul.lo", "mul.hi") for t in INTEGERS),
    *((f"{op}.{t}", t, t, f"nonzero {t}") for op in ("div", "rem") for t in INTEGERS),
    *((f"mad.{part}.{t}", t, t, t, t) for part in ("lo", "hi") for t in INTEGERS),
    *((f"mul.wide.{s}{n}", f"{s}{2 * n}", f"{s}{n}", f"{s}{n}") for s in "us" for n in (16, 32)),
    *((f"mad.wide.{s}32", f"{s}64", f"{s}32", f"{s}32", f"{s}64") for s in "us"),
    *((f"{op}.{t}", t, t) for op in ("abs", "neg") for t in ("s16", "s32", "s64")),
    *((f"{op}.sat.s32", "s32", "s32", "s32") for op in ("add", "sub")),
    *(
        (f"{op}.{a}.{b}", "b32", "b32", "b32", "b32")
        for op in ("dp4a", "dp2a.lo", "dp2a.hi")
        for a in ("u32", "s32")
        for b in ("u32", "s32")
    ),
]
BIT_FORMS = [
    *((f"{op}.{t}", t, t, t) for op in ("and", "or", "xor") for t in ("pred", "b16", "b32", "b64")),
    *((f"not.{t}", t, t) for t in ("pred", "b16", "b32", "b64")),
    ("cnot.b32", "b32", "b32"),
    *((f"lop3.b32;, {table}", "b32", "b32", "b32", "b32") for table in (0x00, 0x1B, 0x96, 0xCA, 0xE8, 0xFF)),
    *((f"shl.b{n}", f"b{n}", f"b{n}", "amount") for n in (16, 32, 64)),
    *((f"shr.{t}", t, t, "amount") for t in INTEGERS),
    *((f"shf.{side}.{mode}.b32", "b32", "b32", "b32", "amount") for side in "lr" for mode in ("clamp", "wrap")),
    *((f"{op}.{t}", "u32", t) for op in ("popc", "clz") for t in ("b32", "b64")),
    *((f"brev.{t}", t, t) for t in ("b32", "b64")),
    *((f"{op}.{t}", "u32", t) for op in ("bfind", "bfind.shiftamt") for t in ("u32", "u64", "s32", "s64")),
    ("fns.b32", "b32", "b32", "lane", "offset"),
    *((f"bfe.{t}", t, t, "amount", "amount") for t in ("u32", "u64", "s32", "s64")),
    *((f"bfi.{t}", t, t, t, "amount", "amount") for t in ("b32", "b64")),
    *((f"bmsk.{mode}.b32", "b32", "amount", "amount") for mode in ("clamp", "wrap")),
    ("prmt.b32", "b32", "b32", "b32", "b32"),
]
ARITIES = {"add": 2, "sub": 2, "mul": 2, "fma": 3, "div": 2, "rcp": 1, "sqrt": 1}
HALVES = ("f16", "bf16", "f16x2", "bf16x2")
FLOAT_FORMS = [
    *((f"{op}.{mode}.f32", *["f32"] * (n + 1)) for op, n in ARITIES.items() for mode in (*MODES, "rn.ftz")),
    *((f"{op}.rn.sat.f32", *["f32"] * (ARITIES[op] + 1)) for op in ("add", "mul", "fma")),
    *((f"{op}.rn.f64", *["f64"] * (n + 1)) for op, n in ARITIES.items()),
    *((f"{op}.rn.{t}", *[t] * (ARITIES[op] + 1)) for op in ("add", "sub", "mul", "fma") for t in HALVES),
    *((f"{op}.{t}", t, t) for op in ("abs", "neg") for t in FLOATS),
    *((f"{op}{nan}.{t}", t, t, t) for op in ("min", "max") for nan in ("", ".NaN") for t in ("f32", *HALVES)),
    *((f"{op}.{t}", t[-3:], t[-3:], t[-3:]) for op in ("min", "max") for t in ("f64", "ftz.f32", "xorsign.abs.f32")),
    *((f"{op}.xorsign.abs.{t}", t, t, t) for op in ("min", "max") for t in HALVES),
    *((f"copysign.{t}", t, t, t) for t in ("f32", "f64")),
    *(
        (f"testp.{test}.f32", "pred", "f32")
        for test in ("finite", "infinite", "number", "notanumber", "normal", "subnormal")
    ),
]
ORDERS = ("eq", "ne", "lt", "le", "gt", "ge")
COMPARISON_FORMS = [
    *((f"setp.{op}.{t}", "pred", t, t) for op in ORDERS for t in ("u16", "s32", "u32", "s64")),
    *((f"setp.{op}.u64", "pred", "u64", "u64") for op in ("lo", "ls", "hi", "hs")),
    *((f"setp.{op}.{t}", "pred", t, t) for op in (*ORDERS, *(f"{op}u" for op in ORDERS), "num", "nan") for t in FLOATS),
    ("setp.lt.ftz.f32", "pred", "f32", "f32"),
    *((f"setp.lt.{logic}.s32", "pred", "s32", "s32", "pred") for logic in ("and", "or", "xor")),
    *((f"set.ge.{t}.f32", t, "f32", "f32") for t in ("u32", "f32")),
    *((f"selp.{t}", t, t, t, "pred") for t in ("b16", "b32", "b64")),
]
WHOLE = ("u8", "s8", *INTEGERS)
CONVERSION_FORMS = [
    *((f"cvt.{to}.{of}", to, of) for to, of in itertools.permutations(WHOLE, 2)),
    *(
        (f"cvt.sat.{to}.{of}", to, of)
        for to, of in (("u8", "s32"), ("s8", "u32"), ("s16", "s64"), ("u64", "s32"), ("s32", "u32"))
    ),
    *(
        (f"cvt.{m}.{to}.{of}", to, of)
        for m in MODES
        for to in ("f16", "f32")
        for of in ("s16", "u32", "s32", "u64", "s64")
    ),
    *((f"cvt.rn.{to}.{of}", to, of) for to, of in (("f64", "s64"), ("f64", "u64"), ("f64", "s32"), ("bf16", "s32"))),
    *((f"cvt.{m}i.{to}.f32", to, "f32") for m in MODES for to in ("u16", "s16", "u32", "s32", "u64", "s64", "f32")),
    *((f"cvt.rzi.{to}.{of}", to, of) for to in ("s32", "u32", "s64") for of in ("f16", "f64")),
    *((f"cvt.{m}.{to}.{of}", to, of) for m in MODES for to, of in (("f16", "f32"), ("bf16", "f32"), ("f32", "f64"))),
    *((f"cvt.rn.{to}.f64", to, "f64") for to in ("f16", "bf16")),
    *((f"cvt.{to}.{of}", to, of) for to, of in (("f32", "f16"), ("f32", "bf16"), ("f64", "f32"), ("f64", "f16"))),
    *((f"cvt.{m}.f32.f32", "f32", "f32") for m in ("sat", "ftz", "rpi.ftz")),
    *(
        (f"cvt.{m}.{t}.f32", t, "f32", "f32")
        for m in ("rn", "rz", "rn.satfinite", "rn.relu")
        for t in ("f16x2", "bf16x2")
    ),
    *((f"cvt.rn.satfinite.{t}.f32", t, "f32") for t in ("f16", "bf16")),
    *((f"cvt.rn.satfinite{relu}.{t}.f32", t, "f32", "f32") for relu in ("", ".relu") for t in ("e4m3x2", "e5m2x2")),
    *((f"cvt.rn.satfinite.{t}.f16x2", t, "f16x2") for t in ("e4m3x2", "e5m2x2")),
    *((f"cvt.rn.f16x2.{t}", "f16x2", t) for t in ("e4m3x2", "e5m2x2")),
]
FORMS = {
    "integers": INTEGER_FORMS,
    "bits": BIT_FORMS,
    "floats": FLOAT_FORMS,
    "comparisons": COMPARISON_FORMS,
    "conversions": CONVERSION_FORMS,
}
PROBES = {name: lambda forms=forms: probe_of(forms) for name, forms in FORMS.items()}
