"""Experiments show what a user can do, so they use only public names."""

import ast
from importlib import import_module
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "experiments"
PACKAGES = ("numoe", "emulate", "ptx")


def dotted_names(source):
    """All that a script imports or reaches through a chain of attributes."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node).partition("(")[0]


def is_public(name):
    """Whether each step from a package is in its `__all__`. Only packages are imported, so torch is not needed."""
    package, *path = name.split(".")
    for part in path:
        if part not in import_module(package).__all__:
            return False
        package = f"{package}.{part}"
        if not (FOLDER.parent / package.replace(".", "/")).is_dir():
            break
    return not any(part.startswith("_") for part in path)


def private_names(source):
    names = set(dotted_names(source))
    patching = {name for name in names if name.startswith("unittest.mock")}
    return patching | {name for name in names if name.partition(".")[0] in PACKAGES and not is_public(name)}


@pytest.mark.parametrize("script", sorted(FOLDER.rglob("*.py")), ids=lambda path: path.name)
def test_an_experiment_uses_only_public_names(script):
    assert not private_names(script.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "source",
    ["import numoe.engine", "from numoe.bench import graphs", "ptx.device.Pointer", "from unittest import mock"],
)
def test_a_private_name_is_found(source):
    assert private_names(source)
