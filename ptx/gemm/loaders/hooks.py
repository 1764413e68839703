"""What the frame asks of a loader. In all of these, `byte` is where a stage starts in K, in bytes of a token."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

from ptx.gemm.arguments import Operands, Tokens
from ptx.gemm.pipeline import Stage
from ptx.gemm.scheduler import Tile
from ptx.language import device_function


class LoadWeights(Protocol):
    def __call__(self, stage: Stage, tile: Tile, operands: Any) -> Stage:
        """The weight warp announces the tile in each of its stages, and fills in the weights."""


class LoadTokens(Hashable, Protocol):
    def __call__(self, stage: Stage, tile: Tile, operands: Any, thread: int) -> Stage:
        """The token warps fill in the tokens, and arrive once a thread. What a tile lacks is zeros."""


class WeightLoader(NamedTuple):
    operands: type  # How the kernel takes its operands.
    arrivals: int  # That the weight warp makes on a stage.
    prefetch: Callable[[Any], None]
    load: LoadWeights
    announce_end: Callable[[Stage, Tile], None]  # In an empty stage, with all its arrivals.


@device_function
def prefetch_nothing(operands: Operands) -> None:
    pass  # For a loader that has no tensor map.


class FindScales(Protocol):
    def __call__(self, tile: Tile, tokens: Tokens, thread: int) -> Any:
        """Runs once for a tile."""


class PutScales(Protocol):
    def __call__(self, found: Any, stage: Stage, byte: int, tile: Tile, tokens: Tokens, thread: int) -> None: ...


class ScaleLoader(NamedTuple):
    """Scales that the token warps bring along. `put` gets the result of `find`."""

    find: FindScales
    put: PutScales
