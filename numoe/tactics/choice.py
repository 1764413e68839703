"""Which tiles a call runs with: the forced ones, else the tuned ones, else those that the model finds fastest."""

from numoe.tactics.hardware import hardware_of
from numoe.tactics.model import Problem, fastest
from numoe.tactics.tiles import Tactic
from numoe.tactics.tuning import tuned_tactics
from ptx.device import Device

_NO_WIDE_TILES = (
    "its tiles need the experts of each weight a multiple of 32 rows apart, the same for gate and up, and these are not"
)
_NOT_PACKED = "it reads packed weights, and these are in training and are not packed"


def usable_tactics(problem: Problem) -> dict[str, Tactic]:
    def is_usable(tactic: Tactic) -> bool:
        if problem.needs_scratch:
            return tactic.decodes_first
        config = tactic.config
        return problem.wide or config.shape.swap_ab or problem.kernels.spec.decoded or config.loader != "tma"

    return {name: tactic for name, tactic in problem.kernels.tactics.items() if is_usable(tactic)}


def choose(device: Device, problem: Problem, forced: str | None, source: str) -> Tactic:
    """`source` identifies the kernels' code, as timings of other code say nothing."""
    usable = usable_tactics(problem)
    if forced in usable:
        return usable[forced]
    if forced is not None:
        kernels = problem.kernels
        reason = _NOT_PACKED if problem.needs_scratch else _NO_WIDE_TILES
        if forced not in kernels.tactics:
            reason = f"it has no kernel for {kernels.name} on {kernels.arch}"
        raise ValueError(f"tactic {forced!r} cannot run: {reason}. These can: {', '.join(map(repr, usable))}")
    winners = tuned_tactics(device, problem, source)
    tuned = [tactic for name, tactic in usable.items() if name in winners]
    by_default = [tactic for tactic in usable.values() if tactic.by_default]
    return fastest(hardware_of(device), problem, *(tuned or by_default or usable.values()))
