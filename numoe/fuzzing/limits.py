"""Measures a kernel's limits, by probes that change one thing: where a failure begins, and how finely slots add."""

import numpy as np

from numoe.fuzzing.blueprint import Blueprint
from numoe.fuzzing.session import Session
from numoe.fuzzing.symptoms import Symptom

_LEAST_THRESHOLD = 512  # Tokens. Below that, a failure more likely comes with a second tile.
_FLOAT32_BITS, _COARSE_BITS = 24, 16
_HIDDEN = 128


def most_tokens_that_pass(session: Session, blueprint: Blueprint) -> int | None:
    """For a case that fails only with many tokens; all else stays as it is."""

    def passes(tokens: int) -> bool:
        return session.passes(blueprint.but(tokens=tokens))

    allowed = session.space.sizes["tokens"]
    if blueprint.tokens < _LEAST_THRESHOLD or blueprint.tokens not in allowed:
        return None
    failing = allowed.index(blueprint.tokens)
    passing = failing // 2
    if passing == failing or not all(passes(allowed[max(passing - step, 0)]) for step in range(3)):
        return None
    while failing - passing > 1:
        middle = (passing + failing) // 2
        passing, failing = (middle, failing) if passes(allowed[middle]) else (passing, middle)
    # A residue of a tile would fail below it too, and pass above it.
    neighbours = allowed[max(passing - 3, 0) : passing], allowed[failing : failing + 3]
    return allowed[passing] if all(map(passes, neighbours[0])) and not any(map(passes, neighbours[1])) else None


def remark_on_slot_sums(session: Session) -> None:
    """Token j adds 2^-j of an output to that output and to its negative, so what comes back is what the sum kept."""
    wanted = Blueprint(_FLOAT32_BITS, 3, 3, _HIDDEN, _HIDDEN, "balanced", extras=frozenset({"cancelling_slots"}))
    blueprint = session.space.fit(wanted)
    if blueprint.extras != wanted.extras or (blueprint.num_experts, blueprint.top_k) != (3, 3):
        return
    case, rows = session.build(blueprint), min(blueprint.tokens, _FLOAT32_BITS)
    weights = np.ones((blueprint.tokens, 3), np.float32)
    weights[:rows, 0] = 2.0 ** -np.arange(rows)
    case = case.with_arrays(weights=weights, ids=np.tile(np.arange(3, dtype=np.int32), (blueprint.tokens, 1)))
    seen = session.perform(case)
    if isinstance(seen, Symptom) or case.judge(seen):
        return
    expected = case.expected["y"][:rows]
    errors = np.linalg.norm(seen["y"][:rows].astype(np.float64) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    if (lost := np.flatnonzero(errors > 0.75)).size and lost[0] < _COARSE_BITS:
        remark = f"A token's slots are added with about {lost[0]} bits of precision; float32 has {_FLOAT32_BITS}."
        session.remarks.setdefault("slots", remark)
