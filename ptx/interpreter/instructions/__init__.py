"""The instructions, a family to a file. Importing a family registers its decoders."""

from ptx.interpreter.instructions import (  # noqa: F401
    approximations,
    atomics,
    barriers,
    bits,
    bulk_copies,
    comparisons,
    control,
    conversions,
    copies,
    fences,
    floats,
    integers,
    matrices,
    mbarriers,
    mma,
    moves,
    tcgen05,
    tcgen05_mma,
    warps,
    wgmma,
)
