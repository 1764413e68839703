"""Runs PTX on a CPU, and reports what a GPU would get wrong in silence. See docs/reference/interpreter.md."""

from ptx.interpreter.arguments import interpret
from ptx.interpreter.errors import KernelFault, PTXError
from ptx.interpreter.launching import launch
from ptx.interpreter.tensor_maps import Tiled, encode_tensor_map, tiled

__all__ = ["KernelFault", "PTXError", "Tiled", "encode_tensor_map", "interpret", "launch", "tiled"]
