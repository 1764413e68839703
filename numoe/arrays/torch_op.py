"""The torch op that runs any `Job`. Its inputs are every tensor that the results depend on, the weights included.

An op takes only tensors and plain values, so the rest of a call travels as text: a nest of tagged tuples.
"""

import ast
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import count
from operator import attrgetter
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode  # Torch has no public way to ask this.

from numoe.arrays.composites import Composite, Referable, referred_to
from numoe.arrays.torch_tensors import is_wrapper

Description = tuple[Any, ...]

_Tensor, _requires_grad = torch.Tensor, attrgetter("requires_grad")
_constants: dict[int, Any] = {}  # What text cannot hold. They stay for as long as a traced graph may ask for them.
_traced_numbers: dict[Any, int] = {}
_numbers = count()


class _ThisThread(threading.local):
    is_in_op = False  # Calls that a job makes are no concern of torch's.
    assemble: Callable[[list[torch.Tensor]], Any]  # Gives the last op's outputs the structure of its job's result.


_this_thread = _ThisThread()


def is_needed(arguments: Sequence[Any]) -> bool:
    # Torch has no public way to ask for a forward-mode pass, or for vmap and its kin.
    if _is_traced() or forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return not _this_thread.is_in_op
    with_gradients = torch.is_grad_enabled()
    for value in arguments:
        if isinstance(value, _Tensor):
            if (with_gradients and value.requires_grad) or (type(value) is not _Tensor and is_wrapper(value)):
                return not _this_thread.is_in_op
        elif with_gradients and isinstance(value, Composite) and any(map(_requires_grad, value.tensors)):
            return not _this_thread.is_in_op
    return False


def _is_traced() -> bool:
    return is_in_torch_dispatch_mode() or torch.jit.is_tracing()


def call(job: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    has_fake = job.fake is not None
    if torch.compiler.is_dynamo_compiling() and not (has_fake and all(map(_is_plain, (*arguments, *options.values())))):
        return torch.compiler.disable(job)(*arguments, **options)
    out = options.pop("out", None)
    tensors: list[torch.Tensor] = []
    constants: list[int] = []
    try:
        description = _describe((job, arguments, options), tensors, constants)
        outputs = _run(repr(description), tensors)
        result = outputs[0] if has_fake else _this_thread.assemble(outputs)
    finally:
        for number in constants:
            del _constants[number]
    return result if out is None else _copy_out(out, result)


def _copy_out(out: Any, result: torch.Tensor) -> torch.Tensor:
    if not isinstance(out, _Tensor):
        raise TypeError(f"out is a {type(out).__name__}; it must be a torch tensor, for torch to follow this call")
    if out.dtype != result.dtype:
        raise TypeError(f"out has dtype {out.dtype}; it must be {result.dtype}")
    if out.shape != result.shape or out.device != result.device:
        raise ValueError(
            f"out has shape {list(out.shape)} on {out.device}; it must be {list(result.shape)} on {result.device}"
        )
    if out.requires_grad and out.is_leaf:
        raise ValueError("out requires a gradient and is a leaf; it must be a tensor that may be overwritten")
    return out.copy_(result)


def _is_literal(value: Any) -> bool:
    return value is None or type(value) in (bool, int, str)


def _is_plain(value: Any) -> bool:
    """Whether a compiled graph can hold its description."""
    return isinstance(value, (_Tensor, Referable)) or _is_literal(value)


def _describe(value: Any, tensors: list[torch.Tensor], constants: list[int]) -> Description:
    """Adds its tensors to `tensors`, and to `constants` the numbers that are only good for this call."""
    if isinstance(value, _Tensor):
        tensors.append(value)
        return ("tensor",)
    if isinstance(value, Referable):
        tensors.extend(value.tensors)
        return "referable", value.handle, len(value.tensors)
    if isinstance(value, Composite):
        return "composite", _describe(value.taken_apart(), tensors, constants)
    if _is_literal(value):
        return "literal", value
    if type(value) is tuple:
        return "tuple", *[_describe(part, tensors, constants) for part in value]
    if type(value) is dict:
        return "dict", _describe(tuple(value.items()), tensors, constants)
    return "constant", _number_of(value, constants)


def _number_of(value: Any, temporary: list[int]) -> int:
    number = next(_numbers)
    if not _is_traced():
        temporary.append(number)
    else:
        try:
            number = _traced_numbers.setdefault((type(value), value), number)
        except TypeError:
            number = _traced_numbers.setdefault(id(value), number)
    _constants[number] = value
    return number


def _assemble(description: Description, tensors: Iterator[torch.Tensor], fake: bool = False) -> Any:
    match description:
        case ("tensor",):
            return next(tensors)
        case ("referable", handle, length):
            own = [next(tensors) for _ in range(length)]
            return referred_to(handle) if fake else referred_to(handle).over(own)
        case ("composite", parts):
            make, arguments = _assemble(parts, tensors, fake)
            return make(*arguments)
        case ("tuple", *parts):
            return tuple(_assemble(part, tensors, fake) for part in parts)
        case ("dict", items):
            return dict(_assemble(items, tensors, fake))
        case ("constant", number):
            return _constants[number]
    return description[1]


_parse = lru_cache(maxsize=1024)(ast.literal_eval)


@torch.library.custom_op("numoe::run", mutates_args=())
def _run(description: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    job, arguments, options = _assemble(_parse(description), iter(tensors))
    _this_thread.is_in_op = True
    try:
        result = job.body(*arguments, **options)
    finally:
        _this_thread.is_in_op = False
    if job.fake is not None:
        return [result]
    outputs: list[torch.Tensor] = []
    temporary: list[int] = []
    shape = _describe(result, outputs, temporary)

    def assemble(outputs: list[torch.Tensor]) -> Any:
        try:
            return _assemble(shape, iter(outputs))
        finally:
            while temporary:
                del _constants[temporary.pop()]

    _this_thread.assemble = assemble
    return outputs


@_run.register_fake
def _(description: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    job, arguments, options = _assemble(_parse(description), iter(tensors), fake=True)
    if job.fake is None:
        raise NotImplementedError(f"{job.handle} needs tensors with values; trace it with real ones")
    return [job.fake(*arguments, **options)]


@_run.register_vmap
def _(batch: Any, axes: Any, description: str, tensors: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[int]]:
    def sample(index: int) -> list[torch.Tensor]:
        return [x if axis is None else x.select(axis, index) for x, axis in zip(tensors, axes[1], strict=True)]

    results = [_run(description, sample(index)) for index in range(batch.batch_size)]
    return [torch.stack(parts) for parts in zip(*results, strict=True)], [0] * len(results[0])


def _remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    ctx.kinds = [(list(x.shape), x.dtype, x.device) if x.requires_grad else None for x in inputs[1]]


def _refuse_backward(ctx: Any, gradients: list[torch.Tensor | None]) -> tuple[None, list[torch.Tensor | None]]:
    gradient = next(each for each in gradients if each is not None)
    return None, [kind and _no_gradient(gradient, *kind) for kind in ctx.kinds]


def _refuse_tangents(autograd_kernel: Any, keys: Any, description: str, tensors: list[torch.Tensor]) -> Any:
    """Torch would give the results a tangent of zero. As a kernel, this is in graphs and at each level of a jvp."""
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise RuntimeError("numoe computes no gradients, and this forward-mode pass goes through one of its calls")
    return autograd_kernel.call_boxed(keys, description, tensors)


_run.register_autograd(_refuse_backward, setup_context=_remember_inputs)
_library = torch.library.Library("numoe", "IMPL")
for _key in ("AutogradCPU", "AutogradCUDA"):
    _kernel = partial(_refuse_tangents, torch.library.get_kernel("numoe::run", _key))
    _library.impl("run", _kernel, _key, with_keyset=True)


# An op of its own, because torch.compile traces the backward pass even if nobody runs it.
@torch.library.custom_op("numoe::no_gradient", mutates_args=())
def _no_gradient(gradient: torch.Tensor, shape: list[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    raise RuntimeError(
        "numoe computes no gradients, and this backward pass goes through one of its calls; "
        "train with another implementation of the experts, or detach their output"
    )


@_no_gradient.register_fake
def _(gradient: torch.Tensor, shape: list[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return gradient.new_empty(shape, dtype=dtype, device=device)
