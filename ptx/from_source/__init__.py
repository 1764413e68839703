"""Runs anyone's Triton or Numba-CUDA kernel in the interpreter, from its Python source."""

from ptx.from_source.launcher import on_cpu

__all__ = ["on_cpu"]
