"""The lessons as Jupyter notebooks."""

import pytest

from numoe.cli import main
from numoe.cli.pitfalls import FOLDER

pytest.importorskip("jupytext")
nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")

LESSONS = [script.stem for script in sorted(FOLDER.glob("[0-9]*.py"))]
IN_CI = "3_stale_padding"  # It has classes, whose source a notebook cannot give.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebooks")
    assert main(["pitfalls", "--copy", str(folder), "--notebooks"]) == 0
    return folder


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name != IN_CI)) for name in LESSONS])
def test_a_notebook_runs_and_shows_its_picture(folder, name):
    notebook = nbformat.read(folder / f"{name}.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert notebook.cells[0].cell_type == "markdown" and len(notebook.cells) > 5
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 1
    assert not list(folder.glob("*.png"))


def test_a_second_copy_keeps_them_and_finds_them_unchanged(folder, capsys):
    assert main(["pitfalls", "--copy", str(folder), "--notebooks"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == len(LESSONS) + 2 and all(line.startswith("kept") and "differs" not in line for line in lines)
    assert main(["pitfalls", "--notebooks"]) == 2
