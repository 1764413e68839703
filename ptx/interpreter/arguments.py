"""`interpret`: a launch whose arguments are NumPy arrays and Python numbers."""

import dataclasses
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ptx.interpreter.caveats import Run
from ptx.interpreter.launching import DEFAULT_MAX_STEPS, Shape, as_bytes, check_count, load_program, run_grid
from ptx.interpreter.memory import Region
from ptx.interpreter.syntax import Variable
from ptx.interpreter.tensor_maps import Tiled, encode_tensor_map
from ptx.interpreter.types import FLOATS
from ptx.tensor_map import TENSOR_MAP_BYTES

ARRAY_SPACING = 1 << 44  # Arrays lie far apart, so that no stray access falls into another.
ALLOCATION_ALIGNMENT = 256


class Span(NamedTuple):
    """A pointer into bytes, for an array that need not be dense. It is as misaligned as it is on the host."""

    data: np.ndarray
    offset: int = 0


def interpret(
    source: str,
    args: Sequence[Any],
    grid: Shape = (1, 1, 1),
    block: Shape = (128, 1, 1),
    shared_bytes: int = 0,
    *,
    seed: int = 0,
    max_steps: int = DEFAULT_MAX_STEPS,
    check_proxy_fences: bool = True,
) -> Run:
    """Runs the kernel in the PTX text `source` on the CPU. Arrays change in place.

    An array stands for a pointer, a number or bytes for itself, and `ptx.tiled(array, box)` for a tensor map.
    `seed` picks the order of blocks and warps. A block may take `max_steps` steps, each an instruction that some of
    its threads run together. Raises PTXError for text that it cannot run, and KernelFault at the first fault.
    `check_proxy_fences=False` accepts kernels that leave out `fence.proxy.async` or `tcgen05.fence`, as Triton's do.
    The result says which instructions the run met whose bits a GPU need not share.
    """
    if not isinstance(source, str):
        raise TypeError(f"source must be PTX text; got {type(source).__name__}")
    if not isinstance(args, (list, tuple)):
        raise TypeError(f"args must be a list or tuple; got {type(args).__name__}")
    named = [(f"argument {number}", value) for number, value in enumerate(args)]
    return run_named(source, named, grid, block, shared_bytes, Settings(seed, max_steps, check_proxy_fences))


class Settings(NamedTuple):
    seed: int
    max_steps: int
    check_proxy_fences: bool


def run_named(
    source: str, args: Sequence[tuple[str, Any]], grid: Shape, block: Shape, shared_bytes: int, settings: Settings
) -> Run:
    """Each argument comes with the name that reports call it by."""
    program = load_program(source)
    regions: list[Region] = []
    pairs = zip(args, check_count(program, len(args)), strict=True)
    params = [pack(name, value, parameter, regions) for (name, value), parameter in pairs]
    return run_grid(program, params, regions, grid, block, shared_bytes, *settings)


def allocate(name: str, array: np.ndarray | Span, regions: list[Region]) -> int:
    start = ARRAY_SPACING * (len(regions) + 1)
    if isinstance(array, Span):
        regions.append(Region(name, start + array.data.ctypes.data % ALLOCATION_ALIGNMENT, array.data))
        return regions[-1].address + array.offset
    try:
        regions.append(Region(name, start, as_bytes(array)))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return regions[-1].address


def pack(name: str, value: Any, parameter: Variable, regions: list[Region]) -> bytes:
    nbytes, is_float = parameter.nbytes or 0, parameter.type in FLOATS
    wanted = f"{name} is for a .{parameter.type} parameter of {nbytes} bytes"
    if isinstance(value, Tiled):
        encoded = encode_tensor_map(dataclasses.replace(value.map, address=allocate(name, value.array, regions)))
        if nbytes == TENSOR_MAP_BYTES:
            return encoded
        name, value = f"the tensor map of {name}", np.frombuffer(encoded, np.uint8)
    if isinstance(value, np.ndarray | Span):
        if nbytes != 8 or is_float:
            raise TypeError(f"{wanted}, which cannot hold a pointer")
        return allocate(name, value, regions).to_bytes(8, "little")
    if isinstance(value, bytes):
        if len(value) != nbytes:
            raise ValueError(f"{wanted}; got {len(value)} bytes")
        return value
    if isinstance(value, np.generic) and value.nbytes == nbytes and not is_float:
        return value.tobytes()
    if is_float and nbytes in (4, 8) and isinstance(value, (int, float, np.integer, np.floating)):
        with np.errstate(over="ignore"):
            return np.float32(value).tobytes() if nbytes == 4 else struct.pack("<d", value)
    if isinstance(value, (int, np.integer)) and not is_float:
        if not -(1 << 8 * nbytes) // 2 <= int(value) < 1 << 8 * nbytes:
            raise ValueError(f"{wanted}, which cannot hold {value}")
        return (int(value) % (1 << 8 * nbytes)).to_bytes(nbytes, "little")
    hint = "; pass np.float32 or np.float64 to give a float's bits" if isinstance(value, float) else ""
    raise TypeError(f"{wanted}; got {type(value).__name__}{hint}")
