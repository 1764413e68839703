"""Records that are known while a kernel is compiled. This file needs no CUDA extra."""


class Static:
    """A base for frozen dataclasses whose fields and properties a kernel reads as constants.

    Numba drops an untaken branch only if its condition is a plain variable, so bind such a condition outside kernels.
    """
