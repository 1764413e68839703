"""CI's two runs of pytest cover every test once."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
RECORD = "open('ran', 'a').write('{} ')"
FILES = {
    "conftest.py": "from tests.conftest import pytest_configure",
    "test_module.py": f"import pytest\npytest.importorskip('extra')\ndef test_module(): {RECORD.format('module')}",
    "test_mixed.py": f"""
import importlib.util, pytest
def test_plain(): {RECORD.format("plain")}
def test_body(): pytest.importorskip("extra"); {RECORD.format("body")}
if importlib.util.find_spec("extra"):
    def test_hidden(): {RECORD.format("hidden")}
""",
}


def test_the_second_run_takes_just_the_tests_that_needed_an_extra(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    environment = os.environ | {"NUMOE_PASSED_TESTS": str(tmp_path / "passed.json"), "PYTHONPATH": str(ROOT)}

    def run(*options):
        (tmp_path / "ran").write_text("")
        subprocess.run([sys.executable, "-m", "pytest", "-q", *options], cwd=tmp_path, env=environment, check=True)
        return sorted((tmp_path / "ran").read_text().split())

    assert run("-n", "1") == ["plain"]
    (tmp_path / "extra.py").touch()
    assert run("-n", "1") == ["body", "hidden", "module"]
