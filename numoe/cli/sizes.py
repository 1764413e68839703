"""The sizes that `numoe fuzz` may try, as they are typed: 128, or 1,7,64, or 1-512."""

import re
from itertools import pairwise

_WITH_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")


def parse_sizes(option: str, text: str, allowed: range) -> list[int]:
    """A range stands for its allowed sizes. A single size is returned as it is, for the fuzzer to check."""
    _refuse_thousands(option, text, allowed)
    sizes = []
    for part in text.split(","):
        if not (match := re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", part)):
            raise ValueError(f"{option} must look like 128, 1,7,64 or 1-512, not {text!r}")
        first, last = match.groups()
        found = [size for size in allowed if int(first) <= size <= int(last)] if last else [int(first)]
        if not found:
            raise ValueError(f"{option} has the range {part.strip()}, which holds no size that can be fuzzed")
        sizes += found
    return sizes


def _refuse_thousands(option: str, text: str, allowed: range) -> None:
    """A comma parts sizes, so 16,384 could be one size or two. Powers of two, as in 128,256, can only be a list."""
    for run in re.findall(r"\d+(?:,\d+)+", text):
        parts = run.split(",")
        for before, part in pairwise(parts):
            if len(part) > 1 and part.startswith("0"):
                raise ValueError(f"{option} is {text}, but commas part sizes; write {before}{part} without one")
        whole = int("".join(parts))
        if _WITH_THOUSANDS.fullmatch(run) and whole in allowed and any(int(part).bit_count() > 1 for part in parts):
            apart = " ".join(f"{option} {part}" for part in text.split(","))
            raise ValueError(
                f"{option} is {text}, which has two readings; write {text.replace(run, str(whole))}, or {apart}"
            )
