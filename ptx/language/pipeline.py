"""From Python functions to LLVM IR, by those of Numba's passes that the language needs.

A kernel has dozens of small device functions, so what Numba spends on each function is most of the time to compile it.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType
from typing import Any

from numba.cuda import compiler, types, utils
from numba.cuda.codegen import ExternalCodeLibrary
from numba.cuda.core import ir_utils, typed_passes, untyped_passes
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.core.compiler_machinery import PassManager, register_pass
from numba.cuda.cudadrv import nvvm
from numba.cuda.descriptor import cuda_target
from numba.cuda.flags import CUDAFlags

from ptx.language.line_records import LowerWithLines
from ptx.language.operator_typing import RememberingContext

_FOR_ARRAYS_AND_REPORTS = typed_passes.NopythonRewrites, typed_passes.AnnotateTypes
_FOR_WITH_BLOCKS = untyped_passes.IRProcessing, untyped_passes.WithLifting
_FOR_REFERENCE_COUNTS = (typed_passes.IRLegalization,)  # It adds a `del` for every value, which doubles the statements.
_FOR_INNER_FUNCTIONS = untyped_passes.InlineClosureLikes, untyped_passes.MakeFunctionToJitFunction


class DeviceFunction(ExternalCodeLibrary):
    """Compiled for some types of arguments. Its IR is printed once, however many functions and kernels call it."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        with _compiling():
            compiled = _compile(function, arguments, inline=True)
            super().__init__(compiled.library.codegen, compiled.library.name)
            self._description, self.signature = compiled.fndesc, compiled.signature
            for defined in compiled.library._module.functions:
                if not defined.is_declaration:
                    defined.linkage = "linkonce_odr"  # So that it leaves the PTX once it is inlined.
            self.texts = _texts(compiled.library)

    def finalize(self) -> None:
        self._finalized = True

    def emit_call(self, context: Any, builder: Any, values: Sequence[Any]) -> Any:
        context.add_linking_libs([self])
        return context.call_internal(builder, self._description, self.signature, values)


def kernel_ir(function: Callable[..., None], arguments: Sequence[Any], threads: int, blocks_per_sm: int) -> list[str]:
    """The text of the kernel's module, and of each module that it needs."""
    with _compiling():
        compiled = _compile(function, arguments, inline=False)
        if compiled.signature.return_type != types.void:
            raise TypeError(f"{function.__name__} returns a value; a kernel must have void return type")
        kernel = compiled.library.get_function(compiled.fndesc.llvm_func_name)
        compiler.kernel_fixup(kernel, debug=False)
        nvvm.set_launch_bounds(kernel, (threads, blocks_per_sm))
        return _texts(compiled.library)


@contextmanager
def _compiling() -> Iterator[None]:
    """Garbage is collected between functions, and only the young. Python would walk the whole heap again and again."""
    with global_compiler_lock:
        thresholds = gc.get_threshold()
        try:
            gc.set_threshold(0)
            if gc.isenabled():
                gc.collect(0)
            yield
        finally:
            gc.set_threshold(*thresholds)


def _texts(library: Any) -> list[str]:
    """Each module once. Numba would hand NVVM a copy for each chain of calls that reaches it."""
    texts = [str(library._module)]
    for callee in library._linking_libraries:
        texts += callee.texts if isinstance(callee, DeviceFunction) else _texts(callee)
    return list(dict.fromkeys(texts))


def _compile(function: Callable[..., Any], arguments: Sequence[Any], inline: bool) -> Any:
    flags = CUDAFlags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.debuginfo = flags.dbg_directives_only = True
    flags.error_model, flags.forceinline = "numpy", inline
    flags.compute_capability = (8, 0)  # The IR is the same for every target.
    typing = RememberingContext()
    target = cuda_target.target_context.subtarget(typing_context=typing)
    with utils.numba_target_override():
        compiled = compiler.compile_extra(typing, target, function, arguments, None, flags, {}, None, _Compiler)
    compiled.library.finalize()
    return compiled


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.BaseNativeLowering):
    _name = "ptx_language_lowering"
    lowering_class = LowerWithLines

    def run_pass(self, state: Any) -> Any:
        ir_utils.enforce_no_dels(state.func_ir)  # A deleted variable would read as zero.
        return super().run_pass(state)


class _Passes(PassManager):
    def _runPass(self, index: int, step: Any, state: Any) -> None:
        """Without the timers, events and checks around each pass."""
        step.analysis = self._analysis
        step.run_pass(state)


class _Compiler(compiler.CUDACompiler):
    def define_pipelines(self) -> list[PassManager]:
        has_inner_functions = any(isinstance(constant, CodeType) for constant in self.state.func_id.code.co_consts)
        needless = _FOR_ARRAYS_AND_REPORTS + _FOR_WITH_BLOCKS + _FOR_REFERENCE_COUNTS
        needless += () if has_inner_functions else _FOR_INNER_FUNCTIONS
        (standard,) = super().define_pipelines()
        passes = _Passes(standard.pipeline_name)
        for step, description in standard.passes:
            if step not in needless:
                passes.add_pass(_Lowering if step is compiler.CUDANativeLowering else step, description)
        passes.finalize()
        return [passes]
