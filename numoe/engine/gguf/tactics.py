"""Which of the two ways a batch takes, and in what blocks. No choice here changes a bit of the result."""

from emulate.checks import one_of
from emulate.formats.ggml import FLOAT_TYPES
from numoe.arrays.tensor import Encoded
from numoe.engine.protocol import GGUF_TACTICS, REQUEST_LISTS
from numoe.ops.fma.operands import Team

# The shapes of the blocks, from timings on an H100. `experiments/gguf_blocks.py` compares them with others.
GATE_AND_UP = Team(warps=8, resident=4)
DOWN = Team(warps=16, resident=2, ahead=True)
GATE_AND_UP_LISTS = Team(warps=4, resident=2, tiles=2, tokens=8)
PLAIN_LISTS = Team(warps=4, resident=2, tiles=4, tokens=8)

# A little above where the two ways met on that card.
_LEAST_REQUESTS = 2, 1  # For each expert, of a quantised type and of a float one.
_LEAST_ROWS = 1000  # For each multiprocessor, weighted by the two products' depths.


def gate_and_up_team(*names: str) -> Team:
    """Strips of float32 need more registers."""
    return GATE_AND_UP._replace(resident=2) if "gguf_f32" in names else GATE_AND_UP


def down_team(name: str) -> Team:
    """Float types leave no registers for a second strip, and wait for memory anyway."""
    return DOWN._replace(ahead=DOWN.ahead and name not in FLOAT_TYPES)


def distance(name: str) -> int:
    """See `Sizes`. More in flight only lengthens the queues."""
    return 1 if name in FLOAT_TYPES else 2


def check(forced: str | None) -> None:
    if forced is not None:
        one_of("tactic, for GGUF types,", forced, GGUF_TACTICS)


def takes_lists(gate: Encoded, slots: int, multiprocessors: int, forced: str | None) -> bool:
    """Lists pay once experts have several requests, and there is work for enough warps: each goes through all of K."""
    check(forced)
    if forced is not None:
        return forced == REQUEST_LISTS
    experts, width, hidden = gate.shape
    requests = _LEAST_REQUESTS[gate.format.block_type is None]
    return slots >= requests * experts and slots * width * hidden >= _LEAST_ROWS * multiprocessors * (width + hidden)
