"""What each architecture's hardware offers a kernel. Its arithmetic is in `emulate.architectures`."""

from dataclasses import dataclass, replace

from emulate.checks import one_of

_KIB = 1024


@dataclass(frozen=True, kw_only=True)
class Target:
    """One architecture. An alias is another's record under a new name."""

    name: str
    shared_bytes: int  # The most that a block can have.
    mainloop: str = "mma_sync"  # Of its tensor-core GEMMs: "wgmma", "tcgen05" or "mma_sync".
    ran_on_silicon: bool = False  # Whether those GEMMs have been checked on such a GPU.
    specific: bool = False  # Whether code is built for it alone, as "sm_90a" is, with instructions that others lack.
    dependent_launch: bool = False  # Whether a kernel may start before the previous one ends.
    tma_destination: str | None = None  # The state space that TMA's copies name; None without TMA.
    converts_fp8: bool = False  # Whether `cvt` takes and gives E4M3.
    multiplies_bf16_pairs: bool = False  # Whether `mul` takes `.bf16x2`, as `fma` does everywhere.
    converts_fp4: bool = False  # Whether `cvt` rounds to E2M1 and E8M0.
    pads_fp4: bool = False  # Whether TMA and `ldmatrix` can give each FP4 element a byte.
    has_float_pairs: bool = False  # Arithmetic on `.f32x2`.
    has_wgmma: bool = False
    has_tcgen05: bool = False
    has_mma_kinds: bool = False  # `mma.sync` with a `.kind::`: FP6, FP4 and block scales.
    small_tensor_map_bytes: int = 0  # A tensor map over fewer bytes needs NVIDIA's workaround for stray accesses.

    @property
    def capability(self) -> tuple[int, int]:
        return divmod(int(self.name.removeprefix("sm_")), 10)

    @property
    def assembler_name(self) -> str:
        return self.name + "a" * self.specific

    @property
    def has_tma(self) -> bool:
        return self.tma_destination is not None


_AMPERE = Target(name="sm_80", shared_bytes=163 * _KIB)
_HOPPER = Target(
    name="sm_90",
    shared_bytes=227 * _KIB,
    mainloop="wgmma",
    ran_on_silicon=True,
    specific=True,
    dependent_launch=True,
    tma_destination="shared::cluster",
    converts_fp8=True,
    multiplies_bf16_pairs=True,
    has_wgmma=True,
)
_BLACKWELL = replace(
    _HOPPER,
    name="sm_100",
    mainloop="tcgen05",
    ran_on_silicon=False,
    converts_fp4=True,
    pads_fp4=True,
    has_float_pairs=True,
    has_wgmma=False,
    has_tcgen05=True,
    small_tensor_map_bytes=128 * _KIB,
)
_BLACKWELL_RTX = replace(
    _BLACKWELL,
    name="sm_120",
    shared_bytes=99 * _KIB,
    mainloop="mma_sync",
    tma_destination="shared::cta",  # It takes padded FP4 only under the block's own name.
    has_tcgen05=False,
    has_mma_kinds=True,
)

TARGETS = {
    target.name: target
    for target in (
        _AMPERE,
        replace(_AMPERE, name="sm_86", shared_bytes=99 * _KIB),
        replace(_AMPERE, name="sm_87"),
        replace(_AMPERE, name="sm_89", shared_bytes=99 * _KIB, converts_fp8=True),
        _HOPPER,
        _BLACKWELL,
        replace(_BLACKWELL, name="sm_103"),
        replace(_BLACKWELL, name="sm_110"),
        _BLACKWELL_RTX,
        replace(_BLACKWELL_RTX, name="sm_121"),
    )
}


def target_named(arch: str) -> Target:
    one_of("arch", arch, TARGETS)
    return TARGETS[arch]
