"""What the driver says of a GPU."""

from typing import NamedTuple


class Gpu(NamedTuple):
    ordinal: int
    name: str
    arch: str
    multiprocessors: int
    shared_bytes: int = 48 * 1024  # The most that a block can have.
