"""What numoe imports, and what a type checker sees of it. `lint-imports` checks the layers, by pyproject.toml."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Reading other libraries' types would take mypy a minute.
ONLY_OUR_TYPES = """
[mypy]
follow_imports = skip
[mypy-numoe.*,emulate.*,ptx.*]
follow_imports = silent
"""


def test_running_a_layer_imports_no_library_of_the_tools():
    script = """
import sys
import numoe.cli
assert numoe.cli.main(["run", "--backend", "emulate", "--tokens", "1"]) == 0
print([name for name in ("matplotlib", "hypothesis", "cloudpickle", "torch") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).splitlines()[-1] == "[]"


def test_a_users_type_checker_sees_the_public_classes(tmp_path):
    pytest.importorskip("mypy")
    names = ["MoELayer", "Experts", "Format", "Routing"]
    uses = "".join(f"def use_{name}(given: numoe.{name}) -> int: return given\n" for name in names)
    (tmp_path / "program.py").write_text(f"import numoe\n{uses}")
    (tmp_path / "mypy.ini").write_text(ONLY_OUR_TYPES)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}  # mypy reads packages there as installed ones, by py.typed.
    command = [sys.executable, "-m", "mypy", "program.py"]
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert re.findall(r'Incompatible return value type \(got "(\w+)"', output) == names, output
