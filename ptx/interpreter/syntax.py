"""A kernel as the parser hands it on, and its statements once they are decoded."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ptx.interpreter.errors import PTXError


@dataclass(frozen=True)
class Literal:
    value: int | float
    hex_float: str | None = None  # "f32" or "f64" where `value` holds a float's bits, as in 0f3F800000.


@dataclass(frozen=True)
class Name:
    text: str
    offset: int = 0
    negated: bool = False


@dataclass(frozen=True)
class Vector:
    """`{a, b, c}`"""

    items: tuple["Operand", ...]


@dataclass(frozen=True)
class Pair:
    """`value|predicate`"""

    first: Name
    second: Name


@dataclass(frozen=True)
class Address:
    """`[base + offset]`, or `[map, {x, y}]` for a tensor."""

    base: Name | Literal
    coordinates: Vector | None = None


Operand = Literal | Name | Vector | Pair | Address


@dataclass(eq=False)
class Register:
    name: str
    type: str


@dataclass(eq=False)
class Variable:
    name: str
    line: int
    space: str
    type: str
    alignment: int
    nbytes: int | None  # None for an array of unknown size: the dynamic shared memory.
    initializer: tuple[Literal, ...] = ()


@dataclass(frozen=True)
class Label:
    pc: int


@dataclass(frozen=True)
class BranchTargets:
    labels: tuple[Name, ...]


Symbol = Register | Variable | Label | BranchTargets

NUMBERED = re.compile(r"(.*?)(0|[1-9]\d{0,9})")


@dataclass
class Scope:
    parent: "Scope | None" = None
    symbols: dict[str, Symbol] = field(default_factory=dict)
    families: dict[str, tuple[str, int]] = field(default_factory=dict)  # `.reg .b32 %r<9>` is "%r": ("b32", 9).

    def declare(self, name: str, symbol: Symbol, line: int) -> None:
        if name in self.symbols:
            raise PTXError(line, f"{name} is defined twice")
        self.symbols[name] = symbol

    def find(self, name: str) -> Symbol | None:
        scope: Scope | None = self
        while scope:
            if name in scope.symbols:
                return scope.symbols[name]
            if scope.families and (numbered := NUMBERED.fullmatch(name)):
                type_, count = scope.families.get(numbered[1], ("", 0))
                if int(numbered[2]) < count:
                    return scope.symbols.setdefault(name, Register(name, type_))
            scope = scope.parent
        return None


@dataclass(frozen=True)
class Statement:
    line: int
    opcode: str  # With all its modifiers.
    operands: tuple[Operand, ...]
    guard: Name | None
    scope: Scope
    origins: tuple[tuple[int, int], ...]  # File number and line in the source language: innermost, then its callers.


@dataclass(frozen=True, slots=True)
class Step:
    """A decoded statement. Its two functions take a block and some of its lanes."""

    statement: Statement
    guard: Callable[..., np.ndarray] | None
    run: Callable[..., int | None]
    sources: frozenset[Register]
    destinations: frozenset[Register]


@dataclass
class ParsedKernel:
    name: str = ""
    line: int = 1
    target: str = ""
    parameters: list[Variable] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    directives: dict[str, tuple[int, ...]] = field(default_factory=dict)  # Such as "reqntid": (128,).
    files: dict[int, str] = field(default_factory=dict)

    @property
    def arch(self) -> str:
        """The target without its suffix: sm_90 for sm_90a."""
        return self.target.rstrip("af")
