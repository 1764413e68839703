"""The one way in for calls that may be given torch tensors: an op where torch must see the call, else directly."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from numoe.arrays.composites import Composite, Referable

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Fake = Callable[..., Any]


def like_first(first: Any, *arguments: Any, **options: Any) -> Any:
    return first.new_empty(first.shape)


class Job(Referable):
    """A function whose results are new arrays of its first argument's kind. The function only sees plain tensors.

    `fake` takes the same arguments, and makes an empty result for tensors that have only shapes. Without it, a compiled
    graph breaks at the call. A graph finds a job by its `name` in any process, and one without a name while it lives.
    """

    def __init__(self, body: Callable[..., Any], fake: Fake | None = like_first, name: str | None = None) -> None:
        super().__init__(handle=name)
        self.body = body
        self.fake = fake

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if needs_op(*arguments, *options.values()):
            import numoe.arrays.torch_op as torch_op

            return torch_op.call(self, arguments, options)
        return self.body(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return Job, (self.body, self.fake)  # A copy must outlive the original.


def entry_point(
    leading: str, fake: Fake | None = None
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Makes a public function a `Job`. Its results are of the kind of its parameter `leading`, which comes first or
    right after `self`. `fake` gets that argument first.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        position = function.__code__.co_varnames.index(leading)

        def swapped(first: Any, owner: Any, /, *arguments: Any, **options: Any) -> Result:
            return function(owner, first, *arguments, **options)

        job = Job(swapped if position else function, fake, f"{function.__module__}.{function.__qualname__}")

        @wraps(function)
        def enter(*arguments: Any, **options: Any) -> Result:
            if len(arguments) == position and leading in options:
                arguments = (*arguments, options.pop(leading))
            if len(arguments) > position and needs_op(arguments[position], *arguments, *options.values()):
                return job(arguments[position], *arguments[:position], *arguments[position + 1 :], **options)
            return function(*arguments, **options)

        return enter

    return decorate


def needs_op(first: Any, *others: Any) -> bool:
    """Whether gradients, tracing, compiling or subclasses are involved. The op costs a call 17 us or more."""
    if isinstance(first, Composite):
        if not first.tensors:
            return False
        first, others = first.tensors[0], (first, *others)
    elif not isinstance(first, getattr(sys.modules.get("torch"), "Tensor", ())):
        return False
    import numoe.arrays.torch_op as torch_op

    return torch_op.is_needed(first, others)


def derived_from(result: Any, source: Any) -> Any:
    """The result, known to autograd as computed from an array that was no argument of the call."""
    return _DERIVED(result, source) if needs_op(source) else result


_DERIVED = Job(lambda result, source: result.clone(), name="derived")
