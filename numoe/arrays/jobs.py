"""The one way in for calls that may be given torch tensors: an op where torch must see the call, else directly."""

import sys
from collections.abc import Callable, Sequence
from functools import cache, wraps
from importlib import import_module
from inspect import signature
from typing import Any, ParamSpec, TypeVar

from numoe.arrays.composites import Composite, Referable, constructed

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Fake = Callable[..., Any]


def like_first(first: Any, *arguments: Any, **options: Any) -> Any:
    return first.new_empty(first.shape)


class Job(Referable):
    """A function whose results are new arrays of its first argument's kind. The function only sees plain tensors.

    `fake` takes the same arguments, and makes an empty result for tensors that have only shapes. Without it, a compiled
    graph breaks at the call. A graph finds a job by its `name` in any process, and one without a name while it lives.

    A job carries gradients in one of two ways, and else refuses them. `training` is called in its place where any are
    wanted, and is made of torch's ops and other jobs. Or it has a `backward`, and its body and its fake return the
    result, followed by tensors to keep. That takes the result's gradient, those, `Destinations`, and the arguments.
    """

    def __init__(
        self,
        body: Callable[..., Any],
        fake: Fake | None = like_first,
        name: str | None = None,
        *,
        training: Callable[..., Any] | None = None,
        backward: Callable[..., None] | None = None,
    ) -> None:
        super().__init__(handle=name)
        self.body, self.fake, self.training, self.backward = body, fake, training, backward

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self.backward is not None or needs_op(arguments[0], (*arguments, *options.values())):
            import numoe.arrays.torch_op as torch_op

            return torch_op.call(self, arguments, options)
        return self.body(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return constructed, (Job, (self.body, self.fake), {"training": self.training})  # It must outlive the original.


def entry_point(
    leading: str, fake: Fake | None = None, training: Callable[..., Any] | None = None
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Makes a public function a `Job`. Its results are of the kind of its parameter `leading`, which comes first or
    right after `self`. `fake` and `training` get that argument first.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        parameters = list(signature(function).parameters)
        position = parameters.index(leading)

        def swapped(first: Any, owner: Any, /, *arguments: Any, **options: Any) -> Result:
            return function(owner, first, *arguments, **options)

        job = Job(
            swapped if position else function, fake, f"{function.__module__}.{function.__qualname__}", training=training
        )

        @wraps(function)
        def enter(*arguments: Any, **options: Any) -> Result:
            if len(arguments) <= position:
                if leading not in options:
                    return function(*arguments, **options)  # For Python's own error.
                arguments = (*arguments, options.pop(leading))
            if needs_op(arguments[position], (*arguments, *options.values()) if options else arguments):
                if "dtype" in parameters and options.get("dtype") is None:  # The op never sees `out`.
                    options["dtype"] = getattr(options.get("out"), "dtype", None)
                return job(arguments[position], *arguments[:position], *arguments[position + 1 :], **options)
            return function(*arguments, **options)

        return enter

    return decorate


def needs_op(leading: Any, arguments: Sequence[Any]) -> bool:
    """Whether gradients, tracing, compiling or subclasses are involved. The op costs a call 17 us or more."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    if not isinstance(leading, torch.Tensor) and not (isinstance(leading, Composite) and leading.tensors):
        return False
    return torch.compiler.is_dynamo_compiling() or _torch_op().is_needed(arguments)


@cache
def _torch_op() -> Any:
    return import_module("numoe.arrays.torch_op")


def derived_from(result: Any, source: Any) -> Any:
    """The result, known to autograd as computed from an array that was no argument of the call."""
    return _DERIVED(result, source) if needs_op(source, (source,)) else result


_DERIVED = Job(lambda result, source: result.clone(), name="a routing function's use in this call")
