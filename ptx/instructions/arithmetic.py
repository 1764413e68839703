"""Arithmetic and conversions. Every float operation names its rounding, so that the assembler cannot fuse two."""

from ptx.language import b16, b32, device_function, f32, from_bits, instruction, only_where, registers

add = instruction("add.rn.f32 $0, $1, $2;", f32, f32, f32, pure=True)
subtract = instruction("sub.rn.f32 $0, $1, $2;", f32, f32, f32, pure=True)
multiply = instruction("mul.rn.f32 $0, $1, $2;", f32, f32, f32, pure=True)
divide = instruction("div.rn.f32 $0, $1, $2;", f32, f32, f32, pure=True)
fma = instruction("fma.rn.f32 $0, $1, $2, $3;", f32, f32, f32, f32, pure=True)
negative = instruction("neg.f32 $0, $1;", f32, f32, pure=True)
absolute = instruction("abs.f32 $0, $1;", f32, f32, pure=True)
maximum = instruction("max.NaN.f32 $0, $1, $2;", f32, f32, f32, pure=True)
minimum = instruction("min.NaN.f32 $0, $1, $2;", f32, f32, f32, pure=True)
maximum_number = instruction("max.f32 $0, $1, $2;", f32, f32, f32, pure=True)  # These two pass over a NaN.
minimum_number = instruction("min.f32 $0, $1, $2;", f32, f32, f32, pure=True)
clamp = only_where(  # To plus or minus the second. It passes over a NaN too.
    lambda target: target.capability >= (8, 6),
    instruction("min.xorsign.abs.f32 $0, $1, $2;", f32, f32, f32, pure=True),
    instruction(
        "{\n.reg .f32 low;\nneg.f32 low, $2;\nmax.f32 low, $1, low;\nmin.f32 $0, low, $2;\n}", f32, f32, f32, pure=True
    ),
)
nearest_integer = instruction("cvt.rni.s32.f32 $0, $1;", b32, f32, pure=True)  # NaN gives 0.

# Python's integer operators would widen to 64 bits and round toward minus infinity, at a cost.
quotient = instruction("div.u32 $0, $1, $2;", b32, b32, b32, pure=True)
multiply_add = instruction("mad.lo.u32 $0, $1, $2, $3;", b32, b32, b32, b32, pure=True)
# The first's two halves times the second's two low bytes, plus the third.
dot_of_halves = instruction("dp2a.lo.u32.u32 $0, $1, $2, $3;", b32, b32, b32, b32, pure=True)
larger = instruction("max.s32 $0, $1, $2;", b32, b32, b32, pure=True)
smaller = instruction("min.s32 $0, $1, $2;", b32, b32, b32, pure=True)
count_bits = instruction("popc.b32 $0, $1;", b32, b32, pure=True)
highest_bit = instruction("bfind.u32 $0, $1;", b32, b32, pure=True)  # -1 where no bit is set.

# The first argument goes to the low half, which is the lower address.
pack_bf16 = instruction("cvt.rn.bf16x2.f32 $0, $2, $1;", b32, f32, f32, pure=True)
pack_fp16 = instruction("cvt.rn.f16x2.f32 $0, $2, $1;", b32, f32, f32, pure=True)
join_halves = instruction("mov.b32 $0, {$1, $2};", b32, b16, b16, pure=True)
bf16_pair_product = only_where(
    lambda target: target.multiplies_bf16_pairs,
    instruction("mul.rn.bf16x2 $0, $1, $2;", b32, b32, b32, pure=True),
    instruction(
        "{\n.reg .b32 zeros;\nmov.b32 zeros, 0x80008000;\nfma.rn.bf16x2 $0, $1, $2, zeros;\n}", b32, b32, b32, pure=True
    ),
)
bf16_pair_fma = instruction("fma.rn.bf16x2 $0, $1, $2, $3;", b32, b32, b32, b32, pure=True)
bf16_pair_maximum = instruction("max.NaN.bf16x2 $0, $1, $2;", b32, b32, b32, pure=True)
bf16_pair_clamp = instruction("min.xorsign.abs.bf16x2 $0, $1, $2;", b32, b32, b32, pure=True)
mask_and_set = instruction("lop3.b32 $0, $1, $2, $3, 0xEA;", b32, b32, b32, b32, pure=True)  # a & b | c
larger_halves = instruction("max.bf16x2 $0, $1, $2;", b32, b32, b32, pure=True)
pick_bytes = instruction("prmt.b32 $0, $1, $2, $3;", b32, b32, b32, b32, pure=True)  # Of two words, by nibbles.
_split_halves = instruction("mov.b32 $0, $1;", registers(b16, 2), b32, pure=True)
_widen_fp16 = instruction("cvt.f32.f16 $0, $1;", f32, b16, pure=True)


@device_function
def unpack_bf16(pair: int) -> tuple[float, float]:
    return from_bits(pair << 16), from_bits(pair & -0x10000)


@device_function
def unpack_fp16(pair: int) -> tuple[float, float]:
    low, high = _split_halves(pair)
    return _widen_fp16(low), _widen_fp16(high)


@device_function
def half_twice(pair: int, high: int) -> int:
    """One half of a word in both. It costs nothing as an operand of a packed product."""
    first, second = _split_halves(pair)
    return join_halves(second, second) if high else join_halves(first, first)


@device_function
def lowest_bit(mask: int) -> int:
    """The index of the lowest set bit, or -1."""
    return highest_bit(mask & -mask)


PACK = {"bfloat16": pack_bf16, "float16": pack_fp16}
UNPACK = {"bfloat16": unpack_bf16, "float16": unpack_fp16}
