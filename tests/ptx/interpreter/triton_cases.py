"""Compiles Triton's kernels without a GPU, runs them in the interpreter, and checks the bits of their results."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

import emulate
import ptx
from tests.ptx.interpreter import triton_kernels

DTYPES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "i8": np.int8,
    "u8": np.uint8,
    "i32": np.int32,
    "fp32": np.float32,
}
NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}
SCALED_ELEMENTS = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "e2m1": ml_dtypes.float4_e2m1fn}


class Launch(NamedTuple):
    """A compiled kernel with its arrays."""

    kernel: triton.compiler.CompiledKernel
    arrays: list
    sizes: tuple = ()

    @property
    def source(self):
        return self.kernel.asm["ptx"]

    def run(self, grid, **options):
        metadata, arguments = self.kernel.metadata, self.arrays
        if metadata.tensordesc_meta:
            pairs = zip(self.arrays, metadata.tensordesc_meta, strict=True)
            arguments = [each for pair in pairs for each in descriptor_arguments(*pair)]
        # Triton has no proxy fence after cp.async or tcgen05.alloc, and no tcgen05.fence at all. Tests show both.
        options.setdefault("check_proxy_fences", "cp.async.c" not in self.source and "tcgen05" not in self.source)
        block = 32 * metadata.num_warps
        ptx.interpret(self.source, [*arguments, *self.sizes, 0, 0], grid, block, metadata.shared, **options)


def descriptor_arguments(array, layout):
    """As Triton's launcher passes a descriptor: the map, then the array's shape and strides."""
    *outer, row = layout["block_size"]
    padded, swizzle = layout["fp4_padded"], (0, 32, 64, 128)[layout["swizzle"]]
    map = ptx.tiled(array, (*outer, row // (1 + padded)), swizzle=swizzle, padded_fp4=padded)
    return [map, *array.shape, *(stride // array.itemsize for stride in array.strides)]


def compile_for(target, function, arrays, boxes, sizes, constants, warps, stages=1):
    """With boxes, the arrays are passed as tensor descriptors."""
    types = [f"*{NAMES[array.dtype]}" for array in arrays]
    if boxes:
        types = [f"tensordesc<{type_[1:]}{list(box)}>" for type_, box in zip(types, boxes, strict=True)]
    types += ["i32"] * len(sizes) + ["constexpr"] * len(constants)
    aligned = [*range(0 if boxes else len(arrays)), *range(len(arrays) + 1, len(arrays) + len(sizes))]  # All but m.
    source = (GluonASTSource if function.is_gluon() else ASTSource)(
        function,
        dict(zip(function.arg_names, types, strict=True)),
        dict(zip(function.arg_names[-len(constants) :], constants, strict=True)),
        {(position,): [["tt.divisibility", 16]] for position in aligned},
    )
    kernel = triton.compile(source, GPUTarget("cuda", target, 32), {"num_warps": warps, "num_stages": stages})
    return Launch(kernel, arrays, sizes)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


def describe(case):
    flags = [name for name, value in case._asdict().items() if value is True]
    values = [each for value in case if not isinstance(value, bool) for each in np.ravel(value)]
    return "-".join(map(str, [type(case).__name__, *values, *flags]))


class Dot(NamedTuple):
    target: int
    element: str
    tile: tuple[int, int, int]
    warps: int
    stages: int
    k_tiles: float
    tma: bool = False
    b_is_kn: bool = False
    relu: bool = False
    specialised: bool = False

    def check(self, **options):
        bm, bn, bk = self.tile
        m, n, k = bm + 11, bn + 16, int(self.k_tiles * bk) // 16 * 16  # Each axis ends in a partial tile.
        rng = np.random.default_rng(0)
        a, b = (rng.standard_normal((rows, k)) * 20 for rows in (m, n))
        if self.element.startswith("fp8") and bm < 64 and self.target in (90, 100):
            # Triton widens these to FP16 and reorders K, so only sums that are exact in any order can be foretold.
            a, b = (np.rint(each / 20) for each in (a, b))
        a, b = (each.astype(DTYPES[self.element]) for each in (a, b))
        c = np.zeros((m, n), np.int32 if self.element == "i8" else np.float32)
        boxes = [(bm, bk), (bk, bn) if self.b_is_kn else (bn, bk), (bm, bn)]
        constants = (*self.tile, self.b_is_kn, self.relu, tl.int32 if self.element == "i8" else tl.float32)
        launch = compile_for(
            self.target,
            triton_kernels.with_tma if self.tma else triton_kernels.with_loads,
            [a, b.T.copy() if self.b_is_kn else b, c],
            self.tma and boxes,
            (m, n, k),
            (*constants, self.specialised),
            self.warps,
            self.stages,
        )
        assert ("cp.async.bulk.tensor" in launch.source) == self.tma
        assert ("brx.idx" in launch.source) == self.specialised
        launch.run((2, triton.cdiv(n, bn)), seed=bm + bk, **options)
        assert_same_bits(c, self.expected(np.maximum(a, 0).astype(a.dtype) if self.relu else a, b))

    def expected(self, a, b):
        if a.dtype == np.int8:
            return a.astype(np.int32) @ b.astype(np.int32).T
        return emulate.mma(a, b, arch=f"sm_{self.target}", accumulator="fma" if a.dtype == np.float32 else None)


def as_stored(elements):
    codes = elements.view(np.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4 if elements.dtype == ml_dtypes.float4_e2m1fn else elements


def in_atoms(scales):
    """The layout of `triton_kernels.scales_of_tile`."""
    atoms = scales.reshape(len(scales) // 128, 4, 32, -1, 4).transpose(0, 3, 2, 1, 4)
    return np.ascontiguousarray(atoms).reshape(1, len(atoms), -1, 2, 256)


class ScaledDot(NamedTuple):
    target: int
    a: str
    b: str
    group: int  # 32 for E8M0 scales, 16 for E4M3.
    tile: tuple[int, int, int]
    warps: int
    stages: int
    k_tiles: int
    tma: bool = False
    specialised: bool = False

    @property
    def is_widened(self):
        """Whether Triton turns the operands into BF16, which lets us foretell only sums that are exact."""
        return self.target == 120 and self.a != self.b

    def operand(self, rng, element, rows, k):
        values, exponents = rng.standard_normal((rows, k)) * 3, rng.uniform(-5, 5, (rows, k // self.group))
        if self.is_widened:
            values, exponents = np.rint(values), exponents / 4
        scale_type = ml_dtypes.float8_e8m0fnu if self.group == 32 else ml_dtypes.float8_e4m3fn
        return values.astype(SCALED_ELEMENTS[element]), np.exp2(exponents).astype(scale_type)

    def check(self, **options):
        bm, bn, bk = self.tile
        m, n, k = bm, 2 * bn, self.k_tiles * bk
        rng = np.random.default_rng(0)
        (a, a_scales), (b, b_scales) = self.operand(rng, self.a, m, k), self.operand(rng, self.b, n, k)
        elements, c = [as_stored(a), as_stored(b)], np.zeros((m, n), np.float32)
        scales = [each.view(np.uint8) if self.group == 32 else each for each in (a_scales, b_scales)]
        boxes = [(rows, each.shape[1] // self.k_tiles) for rows, each in zip((bm, bn), elements, strict=True)]
        boxes += [(1, rows // 128, bk // self.group // 4, 2, 256) for rows in (bm, bn)] + [(bm, bn)]
        launch = compile_for(
            self.target,
            triton_kernels.scaled_with_tma if self.tma else triton_kernels.scaled_with_loads,
            [*elements, *(map(in_atoms, scales) if self.tma else scales), c],
            self.tma and boxes,
            (m, n, k),
            (*self.tile, self.a, self.b, self.group, self.specialised),
            self.warps,
            self.stages,
        )
        assert (".block_scale" in launch.source) != self.is_widened
        assert ("brx.idx" in launch.source) == self.specialised
        launch.run((1, 2), seed=bn + bk, **options)
        assert_same_bits(c, emulate.mma(a, b, arch=f"sm_{self.target}", a_scale=a_scales, b_scale=b_scales))


class RoundTrip(NamedTuple):
    shape: tuple[int, int]
    warps: int
    into: str
    out_of: str
    target: int = 100

    def check(self, **options):
        x = np.arange(np.prod(self.shape), dtype=np.float32)
        constants = (*self.shape, self.into, self.out_of)
        launch = compile_for(
            self.target, triton_kernels.through_tensor_memory, [x, np.zeros_like(x)], None, (), constants, self.warps
        )
        assert f"tcgen05.ld.sync.aligned.{self.out_of}" in launch.source
        assert ("tcgen05.cp" if self.into == "cp" else f"tcgen05.st.sync.aligned.{self.into}") in launch.source
        launch.run(1, **options)
        assert_same_bits(launch.arrays[1], x)
