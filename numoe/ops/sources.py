"""Which of the project's files can go into a kernel: the module that builds it, and all that this imports."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

_PACKAGES = {name: Path(__file__).parents[2] / name for name in ("emulate", "numoe", "ptx")}
_EMULATOR = _PACKAGES["emulate"]
_EMULATED_SUMS = _EMULATOR / "sums"
# Parsing the files would delay a first call by a tenth of a second. A test holds this pattern to Python's own parser.
_IMPORT = re.compile(r"^ *(?:from ([\w.]+) import (\([^)]*\)|.*)|import ([\w.]+))", re.MULTILINE)


def import_closure(files: Iterable[Path]) -> set[Path]:
    """The files, and all of the project that they import by name, in any number of steps."""
    closure: set[Path] = set()
    pending = set(files)
    while pending:
        closure |= pending
        pending = {found for file in pending for found in imported_files(file) if _can_reach_kernel(file, found)}
        pending -= closure
    return closure


def _can_reach_kernel(importer: Path, imported: Path) -> bool:
    """Kernels take constants and formulas from the emulator. What that does with its own sums stays on the host."""
    return imported.parent != _EMULATED_SUMS or not importer.is_relative_to(_EMULATOR)


@cache
def imported_files(file: Path) -> frozenset[Path]:
    """Those of the project. A package's own file counts only where a name is taken from it."""
    return frozenset(filter(None, _imports(re.sub("#.*", "", file.read_text(encoding="utf-8")))))


def _imports(text: str) -> Iterator[Path | None]:
    for parent, names, module in _IMPORT.findall(text):
        if module:
            yield _file_of(module)
        elif (file := _file_of(parent)) and file.name == "__init__.py":
            for name in re.findall(r"(\w+)(?: as \w+)?", names):
                yield _file_of(f"{parent}.{name}") or file
        else:
            yield file


@cache
def _file_of(module: str) -> Path | None:
    package, *parts = module.split(".")
    if package not in _PACKAGES:
        return None
    path = _PACKAGES[package].joinpath(*parts)
    return next((file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()), None)
