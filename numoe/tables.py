"""Tables as plain text."""

from collections.abc import Sequence

from tabulate import tabulate


def table_lines(rows: Sequence[Sequence[str]], *, left: Sequence[int] = (0,)) -> list[str]:
    """A line for each row, the heading being the first. Columns are flush right, but for those in `left`."""
    alignments = ["left" if column in left else "right" for column in range(len(rows[0]))]
    return tabulate(rows, tablefmt="plain", colalign=alignments, disable_numparse=True).splitlines()
