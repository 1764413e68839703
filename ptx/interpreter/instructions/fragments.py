"""How tensor-core instructions spread matrices over the registers of warps, and what they compute.

Fragments are [registers, threads] of 32 bits. All layouts are made of 8x4 tiles of such words, in which lane `l` holds
word `l % 4` of row `l // 4`. A warp holds 16 rows, and the warps of a warpgroup are stacked.
"""

import numpy as np

import emulate
from ptx.interpreter.instructions.elements import from_words

INPUT_TYPES = ("f16", "bf16", "e4m3", "e5m2", "s8", "u8")
Arithmetic = emulate.Accumulator | str | None  # An accumulator or its name; None for integers, which are exact.


def matrix_a(fragment: np.ndarray, type_: str, packed: bool = False) -> np.ndarray:
    # The axes are: half of K, half of the rows, warp, row, word.
    words = fragment.reshape(-1, 2, fragment.shape[1] // 32, 8, 4).transpose(2, 1, 3, 0, 4)
    return from_words(words.reshape(fragment.shape[1] // 2, -1), type_, packed)


def matrix_b(fragment: np.ndarray, type_: str, packed: bool = False) -> np.ndarray:
    """[N, K], with 8 rows from each warp."""
    words = fragment.reshape(len(fragment), -1, 4).transpose(1, 0, 2)
    return from_words(words.reshape(len(words), -1), type_, packed)


def matrix_d(fragment: np.ndarray) -> np.ndarray:
    # The axes are: 8 columns, half of the rows, column in a pair, warp, row, pair of columns.
    words = fragment.reshape(-1, 2, 2, fragment.shape[1] // 32, 8, 4).transpose(3, 1, 4, 0, 5, 2)
    return words.reshape(fragment.shape[1] // 2, -1)


def fragment_d(matrix: np.ndarray) -> np.ndarray:
    words = matrix.reshape(len(matrix) // 16, 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4)
    return words.reshape(-1, 2 * len(matrix))


def are_multipliable(result: str, a: str, b: str) -> bool:
    families = {"f32": (("f16",), ("bf16",), ("e4m3", "e5m2")), "s32": (("s8", "u8"),)}
    return any(a in family and b in family for family in families[result])


def multiply(
    a: np.ndarray, b: np.ndarray, c: np.ndarray, accumulator: Arithmetic, saturates: bool, *scales: np.ndarray
) -> np.ndarray:
    """The bits of c + a @ b.T, from the bits of c and any block scales of a and b."""
    if a.dtype.kind in "iu":
        exact = a.astype(np.int64) @ b.astype(np.int64).T + c.view(np.int32)
        return (exact.clip(-(2**31), 2**31 - 1) if saturates else exact).astype(np.uint32)
    a_scale, b_scale = scales or (None, None)
    d = emulate.mma(a, b, c.view(np.float32), a_scale=a_scale, b_scale=b_scale, accumulator=accumulator)
    return d.view(np.uint32)
