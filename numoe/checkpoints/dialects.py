"""The ways in which libraries store a matrix, told apart by what they append to its name."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from emulate.formats import Format, resolve_format
from emulate.formats.quantizers import QuantizedArray
from emulate.integers import ceil_div
from numoe.checkpoints.declarations import Declarations
from numoe.checkpoints.files import FLOATS, Checkpoint, Stored, dtype_name

_PLAIN = dict(zip(FLOATS, map(Format, ("bf16", "fp16", "fp32")), strict=True))


class Dialect(NamedTuple):
    format: str | None
    suffixes: tuple[str, ...]  # Of the codes, the scales and the global scale.
    divides: bool = False  # Whether the global scale does.
    grouped: bool = False  # Whether each block of codes has an axis of its own.


_MODELOPT = Dialect("nvfp4", ("", "_scale", "_scale_2"))
# The first whose tensors are all there counts.
_DIALECTS = (
    _MODELOPT,
    Dialect("nvfp4", ("_packed", "_scale", "_global_scale"), divides=True),  # compressed-tensors
    Dialect("mxfp4", ("_packed", "_scale")),  # compressed-tensors
    Dialect("mxfp4", ("_blocks", "_scales"), grouped=True),  # gpt-oss
    Dialect("fp8_block", ("", "_scale_inv")),  # DeepSeek and transformers. Despite their name, the scales multiply.
    Dialect("fp8_block", ("", "_scale")),  # compressed-tensors
    Dialect(None, ("",)),
)


def dialect_of(name: str, names: Collection[str]) -> Dialect | None:
    return next((dialect for dialect in _DIALECTS if all(name + suffix in names for suffix in dialect.suffixes)), None)


class FileMatrix(NamedTuple):
    """One matrix, or one for each expert, that has not been read yet."""

    format: Format
    dialect: Dialect
    tensors: tuple[Stored, ...]  # As the dialect's suffixes.
    transposed: bool = False
    needs_bf16_activations: bool = False

    def part(self, expert: int) -> "FileMatrix":
        return self._replace(tensors=tuple(tensor.part(expert) for tensor in self.tensors))

    def read(self, checkpoint: Checkpoint) -> QuantizedArray:
        codes, *scales = map(checkpoint.read, self.tensors)
        if not scales:
            return QuantizedArray(codes.T if self.transposed else codes, None, self.format)
        dtype, outer = self.format.scale_dtype, None
        if scales[1:]:
            outer = scales[1].astype(np.float32).reshape(())
            outer = np.asarray(1 / outer) if self.dialect.divides else outer
        factors = scales[0].view(dtype) if scales[0].itemsize == dtype.itemsize else scales[0].astype(dtype)
        return QuantizedArray(codes.reshape(len(codes), -1), factors, self.format, outer)


def find_matrix(
    checkpoint: Checkpoint,
    declarations: Declarations,
    name: str,
    shape: tuple[int, ...],
    *,
    halves: bool = False,
    transposed: bool = False,
) -> FileMatrix:
    """`halves` says that it is gate and up together, and `transposed` that it is [in, out] unless quantised."""
    dialect = dialect_of(name, checkpoint.files) or _DIALECTS[-1]
    codes, *scales = tensors = tuple(checkpoint.find(name + suffix) for suffix in dialect.suffixes)
    *stack, rows, columns = shape
    if dialect.format is None:
        codes.checked(FLOATS, (*stack, columns, rows) if transposed else shape)
        return FileMatrix(_PLAIN[codes.dtype], dialect, tensors, transposed)

    declared = declarations.of(name, resolve_format(dialect.format), by_modelopt=dialect is _MODELOPT)
    format = declared.format
    blocks = format.scale_shape(shape) or ()
    if halves:  # No block may straddle gate and up.
        blocks = (*stack, 2 * (format.scale_shape((rows // 2, columns)) or ())[0], blocks[-1])
    codes.checked((dtype_name(format.dtype),), (*blocks, 16) if dialect.grouped else format.data_shape(shape))
    try:
        # Where transformers saves experts apart, it drops the axes of length one.
        scales[0].checked(_scale_dtypes(format), blocks, tuple(length for length in blocks if length > 1))
    except ValueError as error:
        raise ValueError(f"{error}: those of {format.describe()}, in each of gate, up and down") from None
    if halves:
        check_halves_apart(name, format, rows // 2, blocks[-2])
    for outer in scales[1:]:
        outer.checked(FLOATS, *((*stack, *[1] * axes) for axes in range(3)))
    tensors = codes, scales[0]._replace(shape=blocks), *scales[1:]
    return FileMatrix(format, dialect, tensors, needs_bf16_activations=declared.needs_bf16_activations)


def check_halves_apart(name: str, format: Format, width: int, scale_rows: int) -> None:
    """Refuses a fused gate and up whose scales fit blocks that run on from one half into the other.

    At some widths, blocks that start anew in each half give as many rows, and no checkpoint says which it has.
    """
    assert format.block is not None
    if width % format.block[0] and scale_rows == ceil_div(2 * width, format.block[0]):
        raise ValueError(
            f"{name} has {scale_rows} rows of scales for gate and up, each of {width} rows, so a block of "
            f"{format.block[0]} rows may straddle them; numoe reads such experts only with gate and up stored apart"
        )


def _scale_dtypes(format: Format) -> tuple[str, ...]:
    """Float32 scales may be stored in any narrower type, and E8M0 ones as bytes."""
    if format.scale == "float32":
        return (*FLOATS, "F8_E8M0")
    return ("U8", "F8_E8M0") if format.scale == "e8m0" else (dtype_name(format.scale_dtype),)
