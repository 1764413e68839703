"""A record of the instruction forms and descriptor modes that launches use, to compare one kernel's with another's."""

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ptx.interpreter.block import Block
from ptx.interpreter.lanes import Lanes
from ptx.interpreter.program import DecodedKernel
from ptx.interpreter.syntax import Step

Usage = dict[str, set[str]]  # For each opcode that ran, with its modifiers: the modes that its operands picked.
_usage: ContextVar[Usage | None] = ContextVar("usage", default=None)


@contextmanager
def recording() -> Iterator[Usage]:
    usage: Usage = {}
    token = _usage.set(usage)
    try:
        yield usage
    finally:
        _usage.reset(token)


def note(block: Block, *modes: str) -> None:
    """The current instruction has used these modes."""
    if (usage := _usage.get()) is not None:
        usage.setdefault(block.program.steps[block.pc].statement.opcode, set()).update(modes)


def watched(program: DecodedKernel) -> DecodedKernel:
    """While a record is kept, a copy of the program whose steps note that they ran."""
    if _usage.get() is None:
        return program
    twin = copy.copy(program)
    twin.steps = [_noting(step) for step in program.steps]
    return twin


def _noting(step: Step) -> Step:
    def run(block: Block, lanes: Lanes) -> int | None:
        note(block)
        return step.run(block, lanes)

    return dataclasses.replace(step, run=run)
