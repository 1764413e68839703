"""The ways in which libraries store a matrix, told apart by what they append to its name."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from emulate.checks import one_of
from emulate.formats import Format, resolve_format
from emulate.formats.quantizers import Encoded
from numoe.checkpoints.files import FLOATS, Checkpoint, Config, Stored

_QUANT_METHODS = ("fp8", "modelopt", "compressed-tensors", "mxfp4")
_PLAIN = dict(zip(FLOATS, map(Format, ("bf16", "fp16", "fp32")), strict=True))


class Dialect(NamedTuple):
    format: str | None
    suffixes: tuple[str, ...]  # Of the codes, the scales and the global scale.
    divides: bool = False  # Whether the global scale does.
    grouped: bool = False  # Whether each block of codes has an axis of its own.


# The first whose tensors are all there counts.
_DIALECTS = (
    Dialect("nvfp4", ("", "_scale", "_scale_2")),  # ModelOpt
    Dialect("nvfp4", ("_packed", "_scale", "_global_scale"), divides=True),  # compressed-tensors
    Dialect("mxfp4", ("_packed", "_scale")),  # compressed-tensors
    Dialect("mxfp4", ("_blocks", "_scales"), grouped=True),  # gpt-oss
    Dialect("fp8_block", ("", "_scale_inv")),  # DeepSeek and transformers. Despite their name, the scales multiply.
    Dialect("fp8_block", ("", "_scale")),  # compressed-tensors
    Dialect(None, ("",)),
)
_DTYPES = {  # Of the codes and the scales.
    "fp8_block": (("F8_E4M3",), (*FLOATS, "F8_E8M0")),
    "nvfp4": (("U8",), ("F8_E4M3",)),
    "mxfp4": (("U8",), ("U8", "F8_E8M0")),
}


def check_quantization(config: Config) -> None:
    quantization = config.get("quantization_config") or {"quant_method": "fp8"}
    if not isinstance(quantization, dict):
        raise ValueError(f"quantization_config in config.json is {quantization!r}; it must be an object")
    # Some of ModelOpt's exports give only the algorithm.
    method = quantization.get("quant_method", "modelopt" if "quant_algo" in quantization else None)
    one_of("quant_method in config.json", method, _QUANT_METHODS)
    if quantization.get("transform_config"):
        raise ValueError("config.json has a transform_config; numoe does not rotate activations")
    if (block := quantization.get("weight_block_size")) not in (None, [128, 128]):
        raise ValueError(f"weight_block_size in config.json is {block}; it must be [128, 128]")


def dialect_of(name: str, names: Collection[str]) -> Dialect | None:
    return next((dialect for dialect in _DIALECTS if all(name + suffix in names for suffix in dialect.suffixes)), None)


class StoredMatrix(NamedTuple):
    """One matrix, or one for each expert, that has not been read yet."""

    format: Format
    dialect: Dialect
    tensors: tuple[Stored, ...]  # As the dialect's suffixes.
    transposed: bool = False

    def part(self, expert: int) -> "StoredMatrix":
        return self._replace(tensors=tuple(tensor.part(expert) for tensor in self.tensors))

    def read(self, checkpoint: Checkpoint) -> Encoded:
        codes, *scales = map(checkpoint.read, self.tensors)
        if not scales:
            return Encoded(codes.T if self.transposed else codes, None, self.format)
        dtype, outer = self.format.scale_dtype, None
        if scales[1:]:
            outer = scales[1].astype(np.float32).reshape(())
            outer = np.asarray(1 / outer) if self.dialect.divides else outer
        factors = scales[0].view(dtype) if scales[0].itemsize == dtype.itemsize else scales[0].astype(dtype)
        return Encoded(codes.reshape(len(codes), -1), factors, self.format, outer)


def find_matrix(
    checkpoint: Checkpoint, name: str, shape: tuple[int, ...], *, halves: bool = False, transposed: bool = False
) -> StoredMatrix:
    """`halves` says that it is gate and up together, and `transposed` that it is [in, out] unless quantised."""
    dialect = dialect_of(name, checkpoint.files) or _DIALECTS[-1]
    codes, *scales = tensors = tuple(checkpoint.find(name + suffix) for suffix in dialect.suffixes)
    *stack, rows, columns = shape
    if dialect.format is None:
        codes.checked(FLOATS, (*stack, columns, rows) if transposed else shape)
        return StoredMatrix(_PLAIN[codes.dtype], dialect, tensors, transposed)

    format, (code_dtypes, scale_dtypes) = resolve_format(dialect.format), _DTYPES[dialect.format]
    blocks = format.scale_shape(shape) or ()
    if halves:  # No block may straddle gate and up.
        blocks = (*stack, 2 * (format.scale_shape((rows // 2, columns)) or ())[0], blocks[-1])
    codes.checked(code_dtypes, (*blocks, 16) if dialect.grouped else format.data_shape(shape))
    try:
        # Where transformers saves experts apart, it drops the axes of length one.
        scales[0].checked(scale_dtypes, blocks, tuple(length for length in blocks if length > 1))
    except ValueError as error:
        raise ValueError(f"{error}: those of {format.describe()}, in each of gate, up and down") from None
    for outer in scales[1:]:
        outer.checked(FLOATS, *((*stack, *[1] * axes) for axes in range(3)))
    return StoredMatrix(format, dialect, (codes, scales[0]._replace(shape=blocks), *scales[1:]))
