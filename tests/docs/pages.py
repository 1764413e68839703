"""The pages of the manual, and their blocks of code. CONTRIBUTING.md says what a block's first line may declare."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = sorted(path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    line: int  # The page's line that the code starts on.
    code: str
    output: str | None  # What the page says that it prints.

    @property
    def needs(self):
        match = re.match(r"# Needs: (.*)", self.code)
        return frozenset(match[1].split(", ") if match else ())

    @property
    def excerpt_of(self):
        match = re.match(r"# From (\S+)\n", self.code)
        return match and match[1]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def python_blocks(page):
    text, blocks = text_of(page), []
    for fence in FENCED.finditer(text):
        if fence[1] == "python":
            blocks.append(Block(text.count("\n", 0, fence.start(2)) + 1, fence[2], None))
        elif fence[1] == "output":
            blocks[-1] = blocks[-1]._replace(output=fence[2])
    return blocks
