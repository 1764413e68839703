"""Which tiles a call runs with: the forced ones, else the tuned ones, else those that the model finds fastest."""

from emulate.accumulators import ARCHITECTURES
from emulate.checks import one_of
from emulate.formats import PRESETS, Format, resolve_format
from numoe.engine.protocol import GGUF_TACTICS
from numoe.tactics.hardware import hardware_of
from numoe.tactics.model import Problem, fastest
from numoe.tactics.tactic import Tactic, tactics_for
from ptx.device import Device

__all__ = ["names"]

_NO_WIDE_TILES = (
    "its tiles need the experts of each weight a multiple of 32 rows apart, the same for gate and up, and these are not"
)


def names(arch: str | None = None, format: str | Format | None = None) -> tuple[str, ...]:
    """What `tactic=` takes on an architecture, for weights in a format. None stands for any but GGUF's types."""
    if format is not None and resolve_format(format).gguf:
        return GGUF_TACTICS
    if arch is not None:
        one_of("arch", arch, ARCHITECTURES)
    architectures = ARCHITECTURES if arch is None else [arch]
    formats = PRESETS if format is None else [str(resolve_format(format))]
    return tuple({name: None for arch in architectures for preset in formats for name in tactics_for(arch, preset)})


def candidates(arch: str, format: str) -> dict[str, Tactic]:
    if tactics := tactics_for(arch, format):
        return tactics
    raise ValueError(f"no kernel takes weights in {format} on {arch}")


def choose(device: Device, problem: Problem, forced: str | None) -> Tactic:
    built = candidates(device.arch, problem.format)
    usable = {name: tactic for name, tactic in built.items() if problem.wide or tactic.tiling.swapped}
    if forced in usable:
        return usable[forced]
    if forced is not None:
        reason = _NO_WIDE_TILES if forced in built else f"it has no kernel for {problem.format} on {device.arch}"
        raise ValueError(f"tactic {forced!r} cannot run: {reason}. These can: {', '.join(map(repr, usable))}")

    from numoe.tactics.tuning import tuned_tactics  # Only here, so that `names` needs no CUDA extra.

    winners = tuned_tactics(device, problem)
    tuned = [tactic for name, tactic in usable.items() if name in winners]
    return fastest(hardware_of(device), problem, *(tuned or usable.values()))
