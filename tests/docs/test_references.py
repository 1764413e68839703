"""What the pages point to exists, and what users can name is on a page."""

import re
from importlib import import_module

import pytest

from numoe.cli import main
from tests.docs.pages import FENCED, PAGES, ROOT, text_of

PATH = re.compile(r"(?<![\w./-])(?:numoe|emulate|ptx|experiments|tests|docs|\.ci)/[\w./-]*(?<!\.)")
COMMANDS = ["run", "bench", "tiles", "tune", "fuzz", "pitfalls", "selftest"]
PACKAGES = ["numoe", "numoe.bench", "numoe.compat", "numoe.integrations", "numoe.parallel", "numoe.testing", "ptx"]


def prose(page):
    return FENCED.sub("", text_of(page))


def links(page):
    """The file and the anchor of each."""
    for target in re.findall(r"\]\(([^)]+)\)", re.sub("`[^`]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        yield ((ROOT / page).parent / path if path else ROOT / page).resolve(), anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings_of_the_repository(page):
    for file, anchor in links(page):
        assert file.is_file() and file.is_relative_to(ROOT.resolve()), file
        assert not anchor or anchor in anchors(file), f"{file}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_the_paths_that_a_page_names_exist(page):
    modules = re.findall(r"python -m (tests[\w.]+)", text_of(page))
    paths = [*PATH.findall(text_of(page)), *(module.replace(".", "/") + ".py" for module in modules)]
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_pages_that_the_source_names_exist():
    files = [file for folder in ("numoe", "emulate", "ptx", "experiments") for file in (ROOT / folder).rglob("*.py")]
    named = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", text_of(file))}
    assert named - set(PAGES) == set()


def test_the_readme_leads_to_every_page():
    assert {(ROOT / page).resolve() for page in PAGES if page != "README.md"} <= dict(links("README.md")).keys()


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_is_documented(package):
    manual = "".join(text_of(page) for page in PAGES if page.startswith("docs/"))
    assert [name for name in import_module(package).__all__ if f"{package}.{name}" not in manual] == []


def test_every_call_on_the_api_page_needs_only_import_numoe():
    named = set(re.findall(r"numoe\.([a-zA-Z]\w*)", text_of("docs/reference/api.md")))
    assert named <= set(import_module("numoe").__all__)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_is_in_its_commands_section(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    options = re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.MULTILINE)
    section = text_of("docs/reference/cli.md").partition(f"\n## numoe {command}\n")[2].partition("\n## ")[0]
    assert options and [option for option in options if f"`{option}`" not in section] == []
