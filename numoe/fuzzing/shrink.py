"""Makes a failing scenario as small as it will go.

Hypothesis's own shrinker needs a test that answers the same each time, which a kernel with a memory does not.
"""

import contextlib
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from numoe.fuzzing.blueprint import ROUTINGS, Space
from numoe.fuzzing.session import Scenario
from numoe.fuzzing.symptoms import Symptom

# A crash costs a new process and a hang the whole timeout, so they get fewer tries.
_TRIES = {"crashed": 10, "hung": 2}
_USUAL_TRIES = 200
_MOST_ELEMENTS = 2**24  # In all tries together, so that a large case is shrunk less far and not for longer.
_SMALLEST = {"tokens": 1, "num_experts": 1, "top_k": 1, "hidden": 32, "width": 32}


def _error_type(symptom: Symptom) -> str:
    return symptom.evidence.partition(":")[0].split()[-1]


def same_fault(first: Symptom, second: Symptom | None) -> bool:
    if second is None or first.kind != second.kind:
        return False
    return first.kind != "raised" or _error_type(first) == _error_type(second)


class _Spent(Exception):
    pass


class Shrinker:
    """`scenario` and `symptom` always hold the smallest failure so far."""

    def __init__(
        self, scenario: Scenario, symptom: Symptom, space: Space, test: Callable[[Scenario], Symptom | None]
    ) -> None:
        self.scenario, self.symptom = scenario, symptom
        self._space, self._test = space, test
        self._tried, self._elements = {scenario}, 0
        self._failures_left = _TRIES.get(symptom.kind, _USUAL_TRIES)

    def _adopt(self, candidate: Scenario) -> bool:
        if candidate in self._tried:
            return False
        self._tried.add(candidate)
        self._elements += sum(blueprint.elements for blueprint in (candidate.blueprint, *candidate.history))
        if self._failures_left <= 0 or len(self._tried) > _USUAL_TRIES or self._elements > _MOST_ELEMENTS:
            raise _Spent
        symptom = self._test(candidate)
        self._failures_left -= symptom is not None
        if symptom is None or not same_fault(self.symptom, symptom):
            return False
        self.scenario, self.symptom = candidate, symptom
        return True

    def _change(self, **changes: Any) -> bool:
        """Changes the case, and all but the token counts of the calls before it."""
        shared = {name: value for name, value in changes.items() if name != "tokens"}
        blueprint = self._space.fit(self.scenario.blueprint.but(**changes))
        history = tuple(self._space.fit(earlier.but(**shared)) for earlier in self.scenario.history)
        grown = blueprint.tokens > self.scenario.blueprint.tokens
        return not grown and self._adopt(self.scenario._replace(blueprint=blueprint, history=history))

    def _change_history(self, tokens: int) -> bool:
        history = tuple(self._space.fit(earlier.but(tokens=tokens)) for earlier in self.scenario.history)
        return self._adopt(self.scenario._replace(history=history))

    def _lower(self, name: str, current: int, change: Callable[..., bool]) -> None:
        """Tries the first few sizes, since failures are not monotonic, and then bisects."""
        sizes = self._space.sizes[name]
        low, high = bisect_left(sizes, _SMALLEST[name]), bisect_left(sizes, current)
        for index in range(low, min(low + 3, high)):
            if change(**{name: sizes[index]}):
                return
        low += 3
        while low < high:
            middle = (low + high) // 2
            if change(**{name: sizes[middle]}):
                high = middle
            else:
                low = middle + 1

    def run(self) -> None:
        with contextlib.suppress(_Spent):
            self._shrink()

    def _shrink(self) -> None:
        self._change(**_SMALLEST | {"tokens": min(self.scenario.blueprint.tokens, 1)})
        before = None
        while before != self.scenario:
            before = self.scenario
            self._change(extras=frozenset())
            for extra in sorted(self.scenario.blueprint.extras):
                self._change(extras=self.scenario.blueprint.extras - {extra})
            self._change(values="exact")  # Its numbers are the easiest to read.
            for routing in ROUTINGS[: min(ROUTINGS.index(self.scenario.blueprint.routing), 2)]:
                if self._change(routing=routing):
                    break
            for name in ("hidden", "width", "num_experts", "top_k", "tokens"):
                self._lower(name, getattr(self.scenario.blueprint, name), self._change)
            if self.scenario.history:
                self._lower("tokens", max(earlier.tokens for earlier in self.scenario.history), self._change_history)
