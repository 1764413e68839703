"""From a Python function to PTX and a cubin. Neither step needs a GPU."""

import inspect
import re
import typing
from collections.abc import Callable, Iterator
from typing import Any

from numba import cuda
from numba.cuda import types

from ptx.device import Kernel, Pointer, Stride, is_hopper_or_later
from ptx.runtime.assembler import assemble
from ptx.tensor_map import TENSOR_MAP_BYTES, TensorMap

_SCALARS = {int: types.int32, float: types.float32, Pointer: types.int64, Stride: types.int64, TensorMap: types.int64}


def compile_kernel(
    function: Callable[..., None], *, threads: int, arch: str = "sm_90", name: str | None = None, resident: int = 1
) -> Kernel:
    """Compiles for blocks of `threads`, with few enough registers that a multiprocessor holds `resident` of them.

    Parameters are annotated `int`, `float`, `Pointer`, `Stride`, `TensorMap`, or a NamedTuple of those.
    """
    name = name or function.__name__
    annotations = _annotations(function)
    major, minor = divmod(int(arch.removeprefix("sm_")), 10)
    text, _ = cuda.compile(
        function,
        tuple(map(_numba_type, annotations)),
        device=False,
        abi="numba",
        cc=(major, minor, "a") if is_hopper_or_later(arch) else (major, minor),
        lineinfo=True,
        debug=False,  # Left out, these two would follow environment variables that the cache's key lacks.
        opt=True,
        launch_bounds=(threads, resident),
    )
    text = text.replace(re.findall(r"\.entry (\w+)", text)[0], name)
    text = re.sub(r"^\.common .*NumbaEnv.*\n", "", text, flags=re.MULTILINE)  # Unused, but loading would allocate them.
    if not is_hopper_or_later(arch):
        text = re.sub(r"griddepcontrol\.\w+;", "", text)
    for index, annotation in enumerate(_flattened(annotations)):
        if annotation is TensorMap:
            text = _pass_by_value(text, f"{name}_param_{index}")
    return Kernel(name, text, assemble(text, arch), threads)


def _annotations(owner: Any) -> list[Any]:
    hints = typing.get_type_hints(owner)
    names = list(inspect.signature(owner).parameters)
    for name in names:
        if hints.get(name) not in _SCALARS and not hasattr(hints.get(name), "_fields"):
            raise TypeError(
                f"{name} of {owner.__name__} is annotated {hints.get(name, 'with nothing')}; "
                "it must be int, float, Pointer, Stride, TensorMap or a NamedTuple of those"
            )
    return [hints[name] for name in names]


def _flattened(annotations: list[Any]) -> Iterator[Any]:
    for annotation in annotations:
        yield from [annotation] if annotation in _SCALARS else _flattened(_annotations(annotation))


def _numba_type(annotation: Any) -> Any:
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    return types.BaseTuple.from_types([_numba_type(field) for field in _annotations(annotation)], annotation)


def _pass_by_value(text: str, parameter: str) -> str:
    """Numba has no tensor-map parameter. This turns one that holds a map's address into one that holds the map."""
    text = re.sub(rf"\.param \.[bu]64 {parameter}\b", f".param .align 64 .b8 {parameter}[{TENSOR_MAP_BYTES}]", text)
    return re.sub(
        rf"ld\.param\S*64\s+(%\w+), \[{parameter}\];", rf"mov.b64 \1, {parameter};\n\tcvta.param.u64 \1, \1;", text
    )
