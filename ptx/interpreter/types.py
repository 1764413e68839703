"""PTX's types as NumPy dtypes. Bit types, and packed pairs, are unsigned integers."""

import ml_dtypes
import numpy as np

WARP = 32
WARPGROUP = 128
MAX_THREADS = 1024
# What stands for a value that the ISA leaves open. It is a NaN in each float type, and out of bounds as an index.
UNPREDICTABLE = 0x7FFD7FBD7FBD7FBD

DTYPES: dict[str, np.dtype] = {
    "pred": np.dtype(bool),
    **{f"{kind}{8 * size}": np.dtype(f"{kind.replace('b', 'u').replace('s', 'i')}{size}")
       for kind in "bus" for size in (1, 2, 4, 8)},
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "e2m3": np.dtype(ml_dtypes.float6_e2m3fn),
    "e3m2": np.dtype(ml_dtypes.float6_e3m2fn),
    "e2m1": np.dtype(ml_dtypes.float4_e2m1fn),
    "ue4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "ue8m0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "f32x2": np.dtype(np.uint64),
    "f16x2": np.dtype(np.uint32),
    "bf16x2": np.dtype(np.uint32),
    "e4m3x2": np.dtype(np.uint16),
    "e5m2x2": np.dtype(np.uint16),
    "ue8m0x2": np.dtype(np.uint16),
    "e2m1x2": np.dtype(np.uint8),
}  # fmt: skip

BITS = ("b16", "b32", "b64")
UNSIGNED = ("u16", "u32", "u64")
SIGNED = ("s16", "s32", "s64")
INTEGERS = UNSIGNED + SIGNED
FLOATS = ("f16", "bf16", "f32", "f64")
HALF_PAIRS = ("f16x2", "bf16x2")
REGISTER_TYPES = (*BITS, *INTEGERS, "f32", "f64")
MEMORY_TYPES = ("b8", "u8", "s8", *REGISTER_TYPES)


def width(type_: str) -> int:
    return 8 * DTYPES[type_].itemsize


def bit_type(type_: str) -> str:
    """The untyped form of a type, which also names the registers that can hold it."""
    return type_ if type_ == "pred" else f"b{width(type_)}"


def element_type(type_: str) -> str:
    return type_.removesuffix("x2")
