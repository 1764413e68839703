"""From a first failure to a finding: does it need earlier calls, how small does it go, and what is it?"""

from collections.abc import Callable, Sequence

from numoe.fuzzing.blueprint import Blueprint
from numoe.fuzzing.diagnosis import diagnose
from numoe.fuzzing.features import UNKNOWN
from numoe.fuzzing.runner import Interrupted
from numoe.fuzzing.session import Scenario, Session, differ
from numoe.fuzzing.shrink import Shrinker, same_fault
from numoe.fuzzing.symptoms import Symptom

_CONFIRMATIONS = 3
_MOST_HISTORY_BYTES = 2**27


class Investigation:
    """`scenario`, `symptom` and `pitfall` always hold the best account so far, so it may be interrupted at any step."""

    def __init__(self, session: Session, scenario: Scenario, symptom: Symptom, passed: Sequence[Scenario]) -> None:
        self._session, self._passed = session, passed
        self._first = scenario
        self._earlier = tuple(session.log[: -1 - len(session.calls_before(scenario))])
        self.scenario, self.symptom, self.pitfall = scenario, symptom, UNKNOWN
        self.unchecked: list[str] = []
        self._confirmed = False

    def run(self, announce: Callable[[], None]) -> None:
        try:
            announce()
            if self.symptom.fatal:
                self._after_death()
            else:
                self._in_living_process()
                self._confirm_afresh()
        except (Interrupted, KeyboardInterrupt) as interruption:
            reason = interruption if isinstance(interruption, Interrupted) else "it was interrupted"
            self.unchecked.append(f"The finding was not fully shrunk, named and confirmed: {reason}.")

    def _take(self, scenario: Scenario, symptom: Symptom | None) -> bool:
        if symptom is None or not same_fault(self.symptom, symptom):
            return False
        self.scenario, self.symptom = scenario, symptom
        return True

    def _shrink(self, test: Callable[[Scenario], Symptom | None]) -> None:
        shrinker = Shrinker(self.scenario, self.symptom, self._session.space, test)
        try:
            shrinker.run()
        finally:
            self.scenario, self.symptom = shrinker.scenario, shrinker.symptom

    def _shrink_and_name(self) -> None:
        session, plain = self._session, self.scenario._replace(check="call")
        if plain != self.scenario:
            self._take(plain, session.attempt(plain))
        self._shrink(session.attempt)
        self.pitfall = diagnose(session, self.scenario, self.symptom)

    def _after_death(self) -> None:
        """The kernel has a fresh process already."""
        if self._take(self.scenario, self._session.attempt(self.scenario)):
            self._shrink_and_name()
        else:
            self._find_history_afresh()

    def _in_living_process(self) -> None:
        session, scenario, first = self._session, self.scenario, self.symptom
        if self._used_earlier_weights():
            return
        if first.kind == "unrepeatable":
            return self._shrink_and_name()
        larger = self._larger(scenario.blueprint)
        session.wipe(*[larger] * (first.kind == "wrong_values"))
        alone = session.attempt(scenario)
        if not same_fault(first, alone):
            return self._shrink_with_history(larger)
        assert alone is not None
        # Wrong either way. If it is wrong in another way after another call, it remembers something besides values.
        after = session.attempt(scenario._replace(history=(larger,))) if first.kind == "wrong_values" else first
        if after is None or self._answers_differ(first, alone) or self._answers_differ(alone, after):
            again = session.attempt(scenario._replace(history=(larger,)))
            if after is None or again is None or not self._answers_differ(after, again):
                return self._keep_history()
        if any(session.attempt(earlier) for earlier in dict.fromkeys([*self._passed[:1], *self._passed[-1:]])):
            return self._keep_history()
        self._shrink_and_name()

    @staticmethod
    def _answers_differ(first: Symptom, second: Symptom) -> bool:
        return first.seen.keys() == second.seen.keys() and differ(dict(first.seen), dict(second.seen))

    def _larger(self, blueprint: Blueprint) -> Blueprint:
        tokens = max(2 * blueprint.tokens, 300 + blueprint.tokens)
        return self._session.space.fit(blueprint.but(tokens=tokens, batch=blueprint.batch + 1))

    def _used_earlier_weights(self) -> bool:
        """Whether the wrong answer is the right one for the experts of an earlier call."""
        session, blueprint = self._session, self.scenario.blueprint
        if self.symptom.kind != "wrong_values" or session.target.target != "experts" or self.scenario.check != "call":
            return False
        case = session.build(blueprint)
        batch = {name: case.arrays[name] for name in case.batch_arrays}
        alike = [earlier for earlier in self._earlier if earlier.weight_shape == blueprint.weight_shape]
        for earlier in dict.fromkeys(alike[:1] + alike[-1:]):
            if session.build(earlier).with_arrays(**batch).judge(dict(self.symptom.seen)) is None:
                self.scenario, self.pitfall = self.scenario._replace(history=(earlier,)), "stale_weights"
                return True
        return False

    def _only_after_history(self, scenario: Scenario) -> Symptom | None:
        """The scenario's failure, if it passes on a wiped kernel. Leftovers of other calls then play no part."""
        session = self._session
        session.wipe(*scenario.history)
        if session.attempt(scenario._replace(history=())):
            return None
        session.wipe()
        return session.attempt(scenario)

    def _shrink_with_history(self, larger: Blueprint) -> None:
        largest = sorted(self._earlier, key=lambda earlier: earlier.elements)
        for earlier in dict.fromkeys([larger, *self._earlier[-1:], *largest[-2:]]):
            scenario = self.scenario._replace(history=(earlier,))
            if all(self._take(scenario, self._only_after_history(scenario)) for _ in range(_CONFIRMATIONS)):
                break
        else:
            return self._keep_history()
        # Zeros in the earlier call cure it, so it is that call's values that reach the result.
        self.pitfall = "stale_padding" if self.symptom.kind == "wrong_values" else UNKNOWN
        if self.scenario.check != "call":
            plain = self.scenario._replace(check="call")
            self._take(plain, self._only_after_history(plain))
        try:
            self._shrink(self._only_after_history)
        finally:
            self._grow_workspace_first()

    def _grow_workspace_first(self) -> None:
        """In a fresh process the last call might grow the workspace, which clears it."""
        (earlier,), blueprint = self.scenario.history, self.scenario.blueprint
        covers = earlier.but(tokens=blueprint.tokens, batch=blueprint.batch) == blueprint and not blueprint.extras
        if not (covers and earlier.tokens >= blueprint.tokens and blueprint.routing == "balanced"):
            self.scenario = self.scenario._replace(history=(blueprint.but(blank=True), earlier))

    def _keep_history(self) -> None:
        """The kernel's memory cannot be wiped, so nothing can be shrunk here: keep what led to the failure."""
        session, blueprint = self._session, self._first.blueprint
        self.scenario = self._first._replace(history=self._affordable(self._earlier))
        if self._first.check == "capture" and session.passes(blueprint):
            self.pitfall = "capture"
        elif self.symptom.kind == "wrong_values" and session.target.target == "experts":
            case = session.build(blueprint)
            silent = case.with_arrays(x=session.build(blueprint.but(blank=True)).arrays["x"])
            loud = session.examine(silent, history=[session.build(self._larger(blueprint))])
            self.pitfall = "stale_padding" if loud and loud.kind == "wrong_values" and self._passed else UNKNOWN
        if not session.runner.restart():
            self.unchecked.append(
                "The failure depends on earlier calls or on chance, and could not be shrunk in this process; "
                "isolate=True can start afresh."
            )
        else:
            self._find_history_afresh()
            self._confirmed = True

    def _affordable(self, history: tuple[Blueprint, ...]) -> tuple[Blueprint, ...]:
        """The latest calls that fit in a file of reasonable size."""
        total = 0
        for index in reversed(range(len(history))):
            total += sum(array.nbytes for array in self._session.build(history[index]).arrays.values())
            if total > _MOST_HISTORY_BYTES:
                return history[index + 1 :]
        return history

    def _confirm_afresh(self) -> None:
        if self._confirmed or not self._session.runner.restart():
            return
        if not self._take(self.scenario, self._session.attempt(self.scenario)):
            self.pitfall = UNKNOWN if not self.scenario.history else self.pitfall
            self._find_history_afresh()

    def _find_history_afresh(self) -> None:
        """Tries the first failure after ever longer histories, each in a new process."""
        earlier, session = self._earlier, self._session
        whole = self._affordable(earlier)
        for history in dict.fromkeys([(), (self._larger(self._first.blueprint),), earlier[-1:], earlier[:1], whole]):
            session.runner.restart()
            scenario = self._first._replace(history=history)
            if self._take(scenario, session.attempt(scenario)):
                return
        self.unchecked.append("The failure did not come back in a fresh process; it may depend on chance.")
