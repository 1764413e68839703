"""Each architecture's tensor-core arithmetic. What else its hardware offers a kernel is in `ptx.targets`."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from emulate.accumulators import ACCUMULATORS, F8F6F4, FP8, Accumulator
from emulate.checks import one_of


class TensorCore(NamedTuple):
    """How products are summed when both operands' elements are among `elements`."""

    elements: frozenset[str]
    accumulator: Accumulator


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """One architecture. An alias is another's record under a new name. In each tuple, the first core that fits counts.

    cores: those of its main instruction, which GEMMs use.
    scaled_cores: the same, for operands whose block scales the instruction applies.
    mma_sync_cores: those of `mma.sync` without block scales, if that is not the main instruction.
    """

    name: str
    cores: tuple[TensorCore, ...]
    scaled_cores: tuple[TensorCore, ...] = ()
    mma_sync_cores: tuple[TensorCore, ...] | None = None

    def tensor_core(self, a: str, b: str) -> Accumulator | None:
        """The arithmetic that multiplies two element types; None if no tensor core does."""
        return _first_to_fit(self.cores, a, b)

    def block_scaled_core(self, a: str, b: str) -> Accumulator | None:
        return _first_to_fit(self.scaled_cores, a, b)

    def mma_sync(self, a: str, b: str) -> Accumulator | None:
        return _first_to_fit(self.mma_sync_cores or self.cores, a, b)


def _first_to_fit(cores: tuple[TensorCore, ...], a: str, b: str) -> Accumulator | None:
    return next((core.accumulator for core in cores if {a, b} <= core.elements), None)


def _sixteen_bits(accumulator: str) -> tuple[TensorCore, ...]:
    return tuple(TensorCore(frozenset({element}), ACCUMULATORS[accumulator]) for element in ("bf16", "fp16"))


_AMPERE = Architecture(name="sm_80", cores=_sixteen_bits("f16_sm80"))
_ADA = Architecture(name="sm_89", cores=(*_AMPERE.cores, TensorCore(FP8, ACCUMULATORS["mma_fp8_sm89"])))
_HOPPER = Architecture(
    name="sm_90",
    cores=(*_sixteen_bits("f16"), TensorCore(FP8, ACCUMULATORS["wgmma_fp8"])),
    mma_sync_cores=(*_sixteen_bits("f16"), TensorCore(FP8, ACCUMULATORS["mma_fp8_sm90"])),
)
_BLACKWELL = Architecture(
    name="sm_100",
    cores=(*_sixteen_bits("f16"), TensorCore(F8F6F4, ACCUMULATORS["f8f6f4"])),
    scaled_cores=(TensorCore(frozenset({"e2m1"}), ACCUMULATORS["mxf4"]), TensorCore(F8F6F4, ACCUMULATORS["mxf8f6f4"])),
    mma_sync_cores=_HOPPER.mma_sync_cores,
)
_BLACKWELL_RTX = replace(_BLACKWELL, name="sm_120", mma_sync_cores=None)

ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        _AMPERE,
        replace(_AMPERE, name="sm_86"),
        replace(_AMPERE, name="sm_87"),
        _ADA,
        _HOPPER,
        _BLACKWELL,
        replace(_BLACKWELL, name="sm_103"),
        replace(_BLACKWELL, name="sm_110"),
        _BLACKWELL_RTX,
        replace(_BLACKWELL_RTX, name="sm_121"),
    )
}
DEFAULT_ARCH = _HOPPER.name


def architecture_named(arch: str) -> Architecture:
    one_of("arch", arch, ARCHITECTURES)
    return ARCHITECTURES[arch]
