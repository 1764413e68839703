"""`emulate.mma`: what a tensor core returns, bit for bit. `definition.mma` says the same slowly."""

from typing import Any

import ml_dtypes
import numpy as np

from emulate.accumulators import Accumulator, resolve_accumulator
from emulate.architectures import DEFAULT_ARCH, architecture_named
from emulate.formats.elements import element_of
from emulate.sums.gemm import BlockScales, Operand, multiply

NAN_BITS = 0x7FFFFFFF
_SCALE_TYPES = {np.dtype(ml_dtypes.float8_e8m0fnu): "e8m0", np.dtype(ml_dtypes.float8_e4m3fn): "e4m3"}


def mma(
    a: np.ndarray,
    b: np.ndarray,
    c: np.ndarray | None = None,
    *,
    arch: str = DEFAULT_ARCH,
    a_scale: np.ndarray | None = None,
    b_scale: np.ndarray | None = None,
    accumulator: str | Accumulator | None = None,
) -> np.ndarray:
    """c + a @ b.T as float32 [M, N], for a [M, K] and b [N, K] of ml_dtypes or NumPy floats.

    The arithmetic is that of the architecture's main instruction for these types, unless `accumulator` names another.
    A K longer than the instruction's is chained through c. `a_scale` [M, blocks] and `b_scale` [N, blocks], of E8M0
    or E4M3, cut K into equal blocks and pick a block-scaled instruction.
    """
    a_element, b_element = element_of(a, "a"), element_of(b, "b")
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1]:
        raise ValueError(f"a has shape {a.shape} and b has {b.shape}; they must be [M, K] and [N, K]")
    scaled = a_scale is not None or b_scale is not None
    architecture = architecture_named(arch)
    core = (architecture.block_scaled_core if scaled else architecture.tensor_core)(a_element.name, b_element.name)
    if accumulator is not None:
        core = resolve_accumulator(accumulator)
    if core is None:
        kind = "block-scaled tensor core" if scaled else "tensor core"
        raise ValueError(f"no {kind} of {arch} multiplies {a.dtype} by {b.dtype}; name an accumulator")
    if scaled != core.block_scaled:
        raise ValueError(f"the accumulator '{core}' {'takes no' if scaled else 'needs'} a_scale and b_scale")
    left = Operand(a, a_element, None, _block_scales("a_scale", a_scale, a, core) if scaled else None)
    right = Operand(b, b_element, None, _block_scales("b_scale", b_scale, b, core) if scaled else None)

    shape = (len(a), len(b))
    if c is not None and not (isinstance(c, np.ndarray) and c.dtype == np.float32):
        raise TypeError(f"c is of type {getattr(c, 'dtype', type(c).__name__)}; it must be a NumPy array of float32")
    if c is not None and c.shape != shape:
        raise ValueError(f"c has shape {c.shape}; it must be {shape}")
    d = np.zeros(shape, np.float32) if c is None else np.array(c, order="C")
    multiply([(left, right, d)], core)
    np.copyto(d.view(np.uint32), NAN_BITS, where=np.isnan(d))
    return d


def _block_scales(name: str, scales: Any, codes: np.ndarray, core: Accumulator) -> BlockScales:
    if not isinstance(scales, np.ndarray) or scales.dtype not in _SCALE_TYPES:
        came = f"has dtype {scales.dtype}" if isinstance(scales, np.ndarray) else f"is a {type(scales).__name__}"
        raise TypeError(f"{name} {came}; it must be a NumPy array of {' or '.join(map(str, _SCALE_TYPES))}")
    rows, depth = codes.shape
    if scales.ndim != 2 or len(scales) != rows or (depth and (not scales.shape[1] or depth % scales.shape[1])):
        raise ValueError(f"{name} has shape {scales.shape}; it must be [{rows}, blocks], where blocks divides {depth}")
    width = depth // scales.shape[1] if depth else core.scale_span
    if reason := core.scale_refusal(element_of(codes, name).name, _SCALE_TYPES[scales.dtype], width):
        raise ValueError(f"{name} does not fit: {reason}")
    values = np.abs(scales.astype(np.float32))  # The hardware ignores the sign bit of an E4M3 scale.
    return BlockScales(values.repeat(width // core.scale_span, axis=1), ml_dtypes.finfo(scales.dtype).minexp)
