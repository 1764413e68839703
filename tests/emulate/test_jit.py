"""The compile cache and the threads."""

import pkgutil
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import pytest

import emulate
from emulate import jit
from tests.emulate.support import E4M3, assert_bits, normal

PROBE = """
from emulate.jit import compiled
from emulate.other import value

@compiled
def probe():
    return value()
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A package with the real jit.py, and a compiled function whose helper is in another file."""
    folder = tmp_path / "emulate"
    folder.mkdir()
    shutil.copy(jit.__file__, folder)
    (folder / "__init__.py").touch()
    (folder / "probe.py").write_text(PROBE)
    write_helper(folder, 1)
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    return folder


def write_helper(folder, value):
    (folder / "other.py").write_text(f"from emulate.jit import helper\nvalue = helper(lambda: {value})\n")


def probe(folder, before="", after=""):
    """The probe's result in a new process, and whether it came from the cache."""
    script = f"{before}\nfrom emulate.probe import probe\n{after}\nprint(probe(), len(probe.stats.cache_hits))"
    result = subprocess.run([sys.executable, "-B", "-c", script], cwd=folder.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return tuple(map(int, result.stdout.split()))


@pytest.mark.slow
def test_a_damaged_cache_or_an_edited_helper_costs_one_recompile(package):
    assert probe(package) == (1, 0)
    for pattern in ("*.nbc", "*.nbi"):
        (path,) = (package / "__pycache__").glob(pattern)
        path.write_bytes(path.read_bytes()[:100])
        assert probe(package) == (1, 0)
    assert probe(package) == (1, 1)
    write_helper(package, 2)
    assert probe(package) == (2, 0)


def test_editing_the_oracle_recompiles_nothing(package):
    assert probe(package) == (1, 0)
    (package / "reference").mkdir()
    (package / "reference" / "oracle.py").write_text("# A comment.")
    assert probe(package) == (1, 1)


def test_an_unwritable_cache_costs_a_recompile(package):
    # A file in a folder's place stops every user, root included.
    block = "import shutil; shutil.rmtree('emulate/__pycache__'); open('emulate/__pycache__', 'w').close()"
    assert probe(package, after=block) == (1, 0)
    no_user_cache = "from numba.misc.appdirs import AppDirs; AppDirs.user_cache_dir = 'emulate/__pycache__'"
    assert probe(package, before=no_user_cache) == (1, 0)


def test_large_work_is_spread_over_threads(monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 3)
    barrier, arrivals = threading.Barrier(3, timeout=30), []
    jit.run_jobs([lambda: arrivals.append(barrier.wait())] * 3, work=10**9)
    assert sorted(arrivals) == [0, 1, 2]


def test_several_python_threads_may_call_at_once():
    operands = [(normal(seed, 300, 256, dtype=E4M3), normal(seed + 9, 300, 256, dtype=E4M3)) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda pair: emulate.mma(*pair), operands))
    for result, pair in zip(results, operands, strict=True):
        assert_bits(result, emulate.mma(*pair))


def test_emulate_imports_nothing_else_of_the_project():
    modules = ", ".join(module.name for module in pkgutil.walk_packages(emulate.__path__, "emulate."))
    script = f"import sys, {modules}; print(sorted({{'numoe', 'ptx', 'numba.cuda', 'torch'}} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=Path(jit.__file__).parents[1]).strip() == b"[]"
