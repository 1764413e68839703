"""Lowering to LLVM IR that records source lines, and nothing else.

Numba describes every variable and type along with the lines. That takes a third of its lowering, and in a large kernel
NVVM can fail on those records with "Symbol name with unsupported characters".
"""

from functools import cache
from typing import Any

from llvmlite import ir
from numba.cuda.debuginfo import CUDADIBuilder
from numba.cuda.descriptor import cuda_target
from numba.cuda.lowering import CUDALower


class _Lines(CUDADIBuilder):
    def initialize(self) -> None:
        super().initialize()
        self._add_location = cache(self._di_location)  # Finding it again in the module would hash its whole scope.

    def mark_variable(self, *_: Any, **__: Any) -> None:
        pass

    update_variable = mark_variable

    def _di_subroutine_type(self, *_: Any) -> ir.DIValue:
        return self.module.add_debug_info("DISubroutineType", {"types": [None]})


class LowerWithLines(CUDALower):
    def init(self) -> None:
        super().init()
        self.debuginfo = _Lines(self.module, self.func_ir.loc.filename, self.context, directives_only=True)
        # Numba asks for each variable's size, and LLVM parses a module for each answer. The context is this one's own.
        self.context.get_abi_sizeof = _size_of

    def _compute_def_location(self) -> Any:
        """The decorator's line will do. Numba parses the function's source to find the next."""
        return self.func_ir.loc


@cache
def _size_of(kind: ir.Type) -> int:
    return cuda_target.target_context.get_abi_sizeof(kind)
