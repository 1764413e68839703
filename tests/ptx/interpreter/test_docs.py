"""The manual's table of instructions and its example."""

import re
import runpy
from pathlib import Path

import pytest

from ptx.interpreter.decoder import DECODERS
from ptx.interpreter.errors import Kind

ROOT = Path(__file__).parents[3]
MANUAL = (ROOT / "docs" / "reference" / "interpreter.md").read_text(encoding="utf-8")


def test_the_manual_lists_each_opcode_and_each_kind_of_report():
    rows = [line.split("|") for line in MANUAL.partition("## Instructions")[2].splitlines()]
    assert {opcode for row in rows if len(row) > 2 for opcode in re.findall("`(.*?)`", row[2])} == set(DECODERS)
    assert all(f"| `{kind}` |" in MANUAL for kind in Kind)


def test_the_example_prints_the_manuals_report(capsys):
    pytest.importorskip("numba_cuda")
    runpy.run_path(str(ROOT / "docs" / "examples" / "break_a_kernel.py"))
    printed = capsys.readouterr().out
    assert "[127. 126. 125. 124.]" in printed
    assert re.findall("^used before its wait.*", MANUAL, re.MULTILINE)[0] in printed
    assert "no barrier follows" in printed
    assert re.search(r"break_a_kernel\.py:\d+: value = load_shared_float", printed)
