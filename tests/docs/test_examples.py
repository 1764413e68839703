"""Every Python block of every page runs, or is skipped for a need that it states."""

import doctest
import sys
import textwrap
from types import ModuleType

import pytest

from numoe.testing import faults
from tests.docs.pages import FENCED, PAGES, python_blocks, text_of
from tests.docs.stand_ins import GGUF_FILE, GRANITE, save_gguf, save_granite

MODULES = {"torch": "torch", "transformers": "transformers", "triton": "triton", "cuda-extra": "numba_cuda"}
NEEDS = {*MODULES, "gpu", "hub", "gguf-file"}
ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def examples(page):
    return [block for block in python_blocks(page) if not block.excerpt_of]


def runs():
    """One for each set of needs on a page. It has the blocks that need no more, so one that omits a need fails."""
    for page in PAGES:
        for needs in dict.fromkeys(block.needs for block in examples(page)):
            marks = [pytest.mark.gpu] if "gpu" in needs else []
            yield pytest.param(page, needs, marks=marks, id="-".join([page, *sorted(needs)]))


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return save_granite(tmp_path_factory.mktemp("granite"))


def provide(needs, request, monkeypatch, folder):
    """Skips the test if a need cannot be met. Returns the paths that stand in for the names of models."""
    assert needs <= NEEDS
    modules = {need: pytest.importorskip(MODULES[need]) for need in sorted(needs & MODULES.keys())}
    if torch := modules.get("torch"):
        for name, value in ONE_RANK.items():  # As torchrun sets them.
            monkeypatch.setenv(name, value)
        compile = torch.compile  # Inductor would need a C++ compiler.
        monkeypatch.setattr(torch, "compile", lambda model, **options: compile(model, **options, backend="aot_eager"))
    stand_ins = {GRANITE: request.getfixturevalue("granite")} if "hub" in needs else {}
    return stand_ins | ({GGUF_FILE: save_gguf(folder)} if "gguf-file" in needs else {})


@pytest.mark.parametrize(("page", "needs"), list(runs()))
def test_the_examples_run(page, needs, request, monkeypatch, tmp_path, capsys):
    stand_ins = provide(needs, request, monkeypatch, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(faults, "stale_padding", faults.stale_padding.fresh())  # Other tests have used its workspace.
    module = ModuleType("example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for block in examples(page):
        if not block.needs <= needs:
            continue
        code = block.code
        for name, path in stand_ins.items():
            code = code.replace(name, path.as_posix())
        assert GRANITE not in code, f"{page}:{block.line} would download a model; it needs the hub"
        file = tmp_path / f"line_{block.line}.py"  # Kernels are cached by their source file.
        file.write_text("\n" * (block.line - 1) + code, encoding="utf-8")
        capsys.readouterr()
        exec(compile(file.read_text(encoding="utf-8"), file, "exec"), vars(module))
        if block.output is not None:
            printed = capsys.readouterr().out
            assert doctest.OutputChecker().check_output(block.output, printed, doctest.ELLIPSIS), printed
    for name, value in vars(module).items():
        if name.startswith("test_"):
            value()


@pytest.mark.parametrize("page", PAGES)
def test_no_block_escapes_by_its_language(page):
    assert {fence[1] for fence in FENCED.finditer(text_of(page))} <= {"python", "output", "sh", "text", "json", "diff"}


def test_excerpts_match_their_source():
    excerpts = [(page, block) for page in PAGES for block in python_blocks(page) if block.excerpt_of]
    assert excerpts
    for page, block in excerpts:
        source, code = text_of(block.excerpt_of), block.code.partition("\n")[2]
        assert any(textwrap.indent(code, " " * depth) in source for depth in range(0, 24, 4)), f"{page}:{block.line}"
