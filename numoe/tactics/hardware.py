"""What the tile model knows of the GPUs with each mainloop. Times are microseconds, and rates are per microsecond."""

from dataclasses import dataclass, replace

from ptx.device import Device
from ptx.targets import target_named


@dataclass(frozen=True)
class Costs:
    """The constants that `tests/numoe/tactics/fit_model.py` fits."""

    call: float  # Whatever every tactic pays once.
    sort: float
    tile: float  # Starting a tile.
    store: float  # One sum's way out of the epilogue.
    drain: float  # What a GEMM's last tile adds, for each time that it fills its shared memory.
    memory_rate: float  # Bytes between memory and L2.
    load_rate: float  # Bytes from L2 into one multiprocessor.
    softness: float  # Limits that are about equal add up as a norm of this order.


@dataclass(frozen=True)
class Hardware:
    card: str
    multiprocessors: int
    costs: Costs
    product_rate: float  # A multiprocessor's nominal multiplications of 8-bit elements; half that for 16 bits.
    fitted_formats: tuple[str, ...] = ()  # For any other, the costs are only estimates.
    sums_in: str = "registers"
    sum_bytes: int = 244 * 1024  # The register file, less the 24 registers that each of 128 loading threads keeps.
    decode_rate: float = 71e3  # Weights that a multiprocessor decodes from MXFP4 to bf16.
    lone_decoding: float = 1.9  # So many warps that decode keep a multiprocessor busy.
    decoded_row: float = 0.056  # What each row of a decoding tile costs whether it is used or not, in used rows.
    by_warp: float = 1.4  # How much longer a product takes by `mma.sync` than by `wgmma`.
    idle_launch: float = 3  # What a GEMM that finds no tile adds.
    skips_empty_rows: bool = False  # Whether a warpgroup whose rows of a tile are all empty does no work.


_H100 = Costs(
    call=10,
    sort=2.9,
    tile=1.11,
    store=5.94e-5,
    drain=0.393,
    memory_rate=3.27e6,
    load_rate=6e4,
    softness=3.11,
)

_BY_MAINLOOP = {
    "wgmma": Hardware("H100 80GB HBM3", 132, _H100, 7.5e6, fitted_formats=("fp8_block", "bf16"), skips_empty_rows=True),
    # Nothing below was measured. These are the H100's costs, with the memory's rate scaled by the nominal ones.
    "tcgen05": Hardware(
        "B200",
        148,
        replace(_H100, memory_rate=2.3 * _H100.memory_rate),
        product_rate=15e6,
        sums_in="tensor memory",
        sum_bytes=256 * 1024,
    ),
    "mma_sync": Hardware("RTX PRO 6000", 188, replace(_H100, memory_rate=0.53 * _H100.memory_rate), product_rate=2.7e6),
}
_BEFORE_HOPPER = Hardware("A100", 108, replace(_H100, memory_rate=0.6 * _H100.memory_rate), product_rate=2.9e6)


# The time that each family's decoder takes, beside MXFP4's, which stands for any that is not listed.
DECODE_COSTS = {"int4": 0.88, "e2m1_to_e4m3": 0.98, "e4m3": 1.5, "integer": 1.8, "table": 1.6, "bf16": 0.3}


def typical_hardware(arch: str) -> Hardware:
    target = target_named(arch)
    return _BY_MAINLOOP[target.mainloop] if target.has_tma else _BEFORE_HOPPER


def hardware_of(device: Device) -> Hardware:
    return replace(typical_hardware(device.arch), multiprocessors=device.multiprocessors)
