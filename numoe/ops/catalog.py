"""The GEMMs, compiled at first use and kept on disk."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from emulate.activations import Resolved
from emulate.formats import Format, resolve_format
from emulate.recipe import Recipe, resolve_recipe
from numoe.ops.compiled import kernel_source
from numoe.ops.swiglu_epilogue import can_fuse, swiglu_epilogue
from ptx.blackwell import sm100, sm120
from ptx.blackwell.tiling import Sm100Tiling, Sm120Tiling
from ptx.device import Kernel
from ptx.gemm import epilogues
from ptx.gemm.tiling import Tiling
from ptx.hopper import gemm as hopper
from ptx.hopper.tiling import HopperTiling
from ptx.language import Operation
from ptx.runtime.cache import cached_kernel
from ptx.runtime.compiler import compile_kernel


def _kept(build: Callable[..., Kernel]) -> Callable[..., Kernel]:
    @cache
    @wraps(build)
    def kernel(*options: Any) -> Kernel:
        return cached_kernel(f"{kernel_source()} {build.__name__} {options}", lambda: build(*options))

    return kernel


def _result_dtype(dtype: str) -> str:
    return "float16" if dtype == "float16" else "bfloat16"


def _compile_gemm(name: str, tiling: Tiling, dtype: str, epilogue: Operation, segment_bytes: int = 0) -> Kernel:
    """`dtype` is that of the tokens' codes."""
    if isinstance(tiling, Sm100Tiling):
        function = sm100.grouped_gemm(tiling, epilogue, segment_bytes)
    elif isinstance(tiling, Sm120Tiling):
        function = sm120.grouped_gemm(tiling, epilogue, segment_bytes)
    else:
        assert isinstance(tiling, HopperTiling)
        function = hopper.grouped_gemm(tiling, dtype, epilogue, segment_bytes)
    return compile_kernel(function, threads=tiling.threads, arch=tiling.arch, name=name, blocks_per_sm=tiling.resident)


@_kept
def gemm(tiling: Tiling, dtype: str) -> Kernel:
    rounded = _result_dtype(dtype)
    epilogue = epilogues.store_narrow(rounded) if tiling.swapped else epilogues.store_wide(tiling, rounded)
    return _compile_gemm(f"gemm_{tiling.rows}x{tiling.columns}", tiling, dtype, epilogue)


@_kept
def gemm_swiglu(tiling: Tiling, dtype: str, hidden: Format, activation: Resolved) -> Kernel:
    epilogue = swiglu_epilogue(tiling, _result_dtype(dtype), hidden, activation)
    return _compile_gemm(f"gemm_swiglu_{tiling.rows}x{tiling.columns}", tiling, dtype, epilogue)


def gemms_of(arch: str, format: str, tiling: Tiling, recipe: Recipe | None = None) -> list[Kernel]:
    """Those that SwiGLU experts in a preset format take."""
    tokens = resolve_recipe(recipe, resolve_format(format), arch).activations
    fused = [gemm_swiglu(tiling, tokens.dtype.name, tokens, "silu")] if can_fuse(tiling, tokens) else []
    return [gemm(tiling, tokens.dtype.name), *fused]


@_kept
def router_gemm(tiling: Tiling, dtype: str, segment_bytes: int) -> Kernel:
    return _compile_gemm("router_gemm", tiling, dtype, epilogues.store_segment, segment_bytes)
