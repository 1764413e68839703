"""How one tensor is stored: an element type and, perhaps, a scale for each block."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from emulate.checks import integer, one_of
from emulate.formats.elements import Element, Table, element_named, table_values
from emulate.formats.ggml import BLOCK_TYPES, FLOAT_TYPES, TYPE_NAMES, BlockType

ROUNDINGS = ("nearest", "toward_zero", "stochastic")
SCALE_RULES = ("nearest", "up", "down")
_E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)


@dataclass(frozen=True)
class Format:
    """A number format. A value is its code times its block's scale, times the global scale if there is one.

    element: "eXmY", "intN", "bf16", "fp16", "fp32", "nf4", or a list of the values that the codes stand for.
        Or a type of GGUF files, such as "q4_k" or "gguf_f16", which takes no other option.
    block: the (rows, columns) that share a scale, or None for no scales. Blocks at a matrix's edge may be partial.
    scale: "float32" (the default where there is a block), "e8m0", or another float such as "e4m3" or "fp16".
    scale_rule: how the ideal scale is rounded to that type: "nearest", "down" or "up" (the default for "e8m0").
        Or a function from float32 blocks [n, elements] to their n scales.
    global_scale: "matrix" or "row", for one more scale, in float32, that brings the others into their type's range.
    rounding: "nearest" (ties to even), "toward_zero" or "stochastic", which alone uses `seed`.
    """

    element: Any
    _: KW_ONLY
    block: tuple[int, int] | None = None
    scale: str | None = None
    scale_rule: str | Callable[[np.ndarray], Any] | None = None
    global_scale: str | None = None
    rounding: str = "nearest"
    seed: int = 0

    def __post_init__(self) -> None:
        one_of("rounding", self.rounding, ROUNDINGS)
        seed = integer("seed", self.seed, 0, 2**64 - 1)
        self._settle("seed", seed if self.rounding == "stochastic" else 0)
        if self.gguf:
            if self.block is not None or self.rounding != "nearest":
                raise ValueError(f"element {self.element!r} is a GGUF type; it takes neither block nor rounding")
        elif isinstance(self.element, str):
            self._settle("element", self.element_type.name)
        else:
            self._settle("element", table_values(self.element))
        if self.block is not None:
            return self._check_scales()
        for name in ("scale", "scale_rule", "global_scale"):
            if (value := getattr(self, name)) is not None:
                raise ValueError(f"{name}={value!r} needs a block: the (rows, columns) that share one scale")

    def _settle(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _check_scales(self) -> None:
        if not isinstance(self.block, tuple | list) or len(self.block) != 2:
            raise TypeError(f"block is {self.block!r}; it must be (rows, columns), such as (1, 32)")
        self._settle("block", tuple(integer("a side of block", side, 1, 2**31) for side in self.block))
        if self.element_type.exponent_bits > 6 and not isinstance(self.element_type, Table):
            raise ValueError(f"element {self.element!r} cannot take scales: products of its codes overflow float32")
        self._settle("scale", _scale_name("float32" if self.scale is None else self.scale))
        if self.scale_rule is None:
            self._settle("scale_rule", self._default_rule)
        if not callable(self.scale_rule):
            one_of("scale_rule", self.scale_rule, SCALE_RULES, otherwise="a function")
        if self.global_scale is not None:
            one_of("global_scale", self.global_scale, ("matrix", "row"))
            if self.scale_type is None or self.scale_type.exponent_bits > 5:
                raise ValueError(f"global_scale is for scales of at most 5 exponent bits; {self.scale} needs none")
            if self.global_scale == "row" and self.block[0] != 1:
                raise ValueError(f"block {self.block} does not fit global_scale='row': it must have one row")

    @property
    def _default_rule(self) -> str:
        return "up" if self.scale == "e8m0" else "nearest"

    @property
    def gguf(self) -> bool:
        """Whether this is one of the types of GGUF files."""
        return isinstance(self.element, str) and self.element in TYPE_NAMES

    @property
    def block_type(self) -> BlockType | None:
        """A quantised GGUF type. Its data is a file's bytes, scales included."""
        return BLOCK_TYPES.get(self.element)

    @property
    def element_type(self) -> Element:
        return element_named(FLOAT_TYPES.get(self.element, "fp32") if self.gguf else self.element)

    @property
    def scale_type(self) -> Element | None:
        """None for no scales and for E8M0, which has no sign and no zero."""
        return None if self.scale in (None, "e8m0") else element_named(self.scale)

    @property
    def packed(self) -> bool:
        """Whether a byte holds two codes, the even column's in the low nibble."""
        return self.element == "e2m1"

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the stored codes."""
        return np.dtype(np.uint8) if self.packed or self.block_type else self.element_type.dtype

    @property
    def scale_dtype(self) -> Any:
        """The dtype of the scales; None if the format has none."""
        return _E8M0 if self.scale == "e8m0" else self.scale_type and self.scale_type.dtype

    def data_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the stored codes of a [..., rows, columns] tensor."""
        if kind := self.block_type:
            return (*shape[:-1], kind.count_blocks(shape[-1], kind.values, "columns") * kind.size)
        if self.packed and shape[-1] % 2:
            raise ValueError(f"there are {shape[-1]} columns; e2m1 goes two to a byte, so they must be even")
        return (*shape[:-1], shape[-1] // 2) if self.packed else shape

    def tensor_shape(self, data_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The inverse of `data_shape`."""
        if kind := self.block_type:
            return (*data_shape[:-1], kind.count_blocks(data_shape[-1], kind.size, "bytes") * kind.values)
        return (*data_shape[:-1], data_shape[-1] * 2) if self.packed else data_shape

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """The shape of the scales of a [..., rows, columns] tensor; None if the format has no scales."""
        if self.block is None:
            return None
        *matrices, rows, columns = shape
        return (*matrices, -(-rows // self.block[0]), -(-columns // self.block[1]))

    def global_scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        return None if self.global_scale is None else shape[: -1 if self.global_scale == "row" else -2]

    def stored_bits(self, shape: tuple[int, ...]) -> int:
        """What a tensor's codes and scales take, when packed without gaps."""
        if self.block_type:
            return 8 * math.prod(self.data_shape(shape))
        parts = [
            (shape, self.element_type.bits),
            (self.scale_shape(shape), self.scale_type.bits if self.scale_type else 8),
            (self.global_scale_shape(shape), 32),
        ]
        return sum(math.prod(sizes) * bits for sizes, bits in parts if sizes is not None)

    def __str__(self) -> str:
        return _PRESET_NAMES.get(self) or self.describe()

    def describe(self) -> str:
        text, notes = self.element if self.gguf else self.element_type.name, []
        if self.block is not None:
            text += f" with one {self.scale} scale per {self.block[0]}x{self.block[1]}"
            if callable(self.scale_rule):
                notes.append(f"scales by {getattr(self.scale_rule, '__name__', 'a function')}")
            elif self.scale_rule != self._default_rule:
                notes.append(f"scales rounded {'to nearest' if self.scale_rule == 'nearest' else self.scale_rule}")
        if self.global_scale is not None:
            text += f" and one float32 scale per {self.global_scale}"
        if self.rounding != "nearest":
            stochastic = self.rounding == "stochastic"
            notes.append(f"rounded stochastically, seed {self.seed}" if stochastic else "rounded toward zero")
        return f"{text} ({'; '.join(notes)})" if notes else text


def _scale_name(scale: Any) -> str:
    if scale == "e8m0":
        return scale
    try:
        element = element_named(scale) if isinstance(scale, str) else None
    except ValueError:
        element = None
    if element is None or not element.has_nan:
        raise ValueError(
            f"scale is {scale!r}; it must be 'float32', 'e8m0', 'bf16', 'fp16' or an 'eXmY' that has NaN, like 'e4m3'"
        )
    return "float32" if element.name == "fp32" else element.name


def _for_both(format: Format) -> dict[str, Format]:
    return {"weight": format, "activation": format}


_NVFP4 = Format("e2m1", block=(1, 16), scale="e4m3", global_scale="matrix")
PRESETS: dict[str, dict[str, Format]] = {
    "fp8_block": {"weight": Format("e4m3", block=(128, 128)), "activation": Format("e4m3", block=(1, 128))},
    "bf16": _for_both(Format("bf16")),
    "fp16": _for_both(Format("fp16")),
    "mxfp8": _for_both(Format("e4m3", block=(1, 32), scale="e8m0")),
    "mxfp4": _for_both(Format("e2m1", block=(1, 32), scale="e8m0")),
    "nvfp4": {"weight": _NVFP4, "activation": replace(_NVFP4, global_scale="row")},
}
_PRESET_NAMES = {format: name for name, roles in PRESETS.items() for format in roles.values()}
FORMAT_NAMES = (*PRESETS, *TYPE_NAMES)


def stored_forms(format: Format) -> list[Format]:
    """The formats that weights said to be in this one may have: MXFP8 also comes with a scale per 128."""
    coarser = [(1, 128), (128, 128)] if format == PRESETS["mxfp8"]["weight"] else []
    return [format, *(replace(format, block=block) for block in coarser)]


def resolve_format(format: str | Format, role: str = "weight") -> Format:
    """The Format that a name or a Format stands for, for weights or for activations."""
    one_of("role", role, ("weight", "activation"))
    if isinstance(format, str):
        one_of("format", format, FORMAT_NAMES, otherwise="a numoe.Format")
        if format in TYPE_NAMES:
            return Format(format if role == "weight" else "fp32")
        return PRESETS[format][role]
    if not isinstance(format, Format):
        raise TypeError(f"format is {format!r}; it must be a Format or one of {', '.join(map(repr, FORMAT_NAMES))}")
    if role == "activation" and format.gguf:
        raise ValueError(f"{format} does not fit activations: it is a type for weights, which meet float32 tokens")
    if role == "activation" and format.block is not None and format.block[0] != 1:
        raise ValueError(
            f"block {format.block} does not fit activations: tokens would share a scale; use (1, {format.block[1]})"
        )
    if role == "activation" and format.global_scale == "matrix":
        raise ValueError("global_scale='matrix' does not fit activations: tokens would share a scale; use 'row'")
    return format


def resolve_formats(format: Any) -> tuple[Format, Format, Format]:
    """Those of gate, up and down, from one format or three."""
    if not isinstance(format, tuple | list):
        format = [format] * 3
    if len(format) != 3:
        raise ValueError(f"format has {len(format)} entries; it must be one format, or those of gate, up and down")
    gate, up, down = map(resolve_format, format)
    return gate, up, down
