"""Counting in whole blocks."""


def ceil_div(size: int, block: int) -> int:
    """How many blocks cover a size."""
    return -(-size // block)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
