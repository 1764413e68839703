"""The formats that have names. A new one is one entry of PRESETS."""

from dataclasses import replace
from typing import Any, NamedTuple

from emulate.checks import one_of
from emulate.formats.format import Format, name_format
from emulate.formats.ggml import TYPE_NAMES


class Preset(NamedTuple):
    """What a name stands for in each role."""

    weight: Format
    activation: Format = Format("bf16")  # The default suits weights that are decoded to bf16.
    coarser_blocks: tuple[tuple[int, int], ...] = ()  # Others that checkpoints store the weights' scales in.
    other_scales: tuple[str, ...] = ()  # Other types that checkpoints store them in.

    @property
    def stored_forms(self) -> list[Format]:
        coarser = (replace(self.weight, block=block) for block in self.coarser_blocks)
        return [self.weight, *coarser, *(replace(self.weight, scale=scale) for scale in self.other_scales)]


_MXFP8 = Format("e4m3", block=(1, 32), scale="e8m0")
_MXFP4 = Format("e2m1", block=(1, 32), scale="e8m0")
_NVFP4 = Format("e2m1", block=(1, 16), scale="e4m3", global_scale="matrix")
_FP8_CHANNEL = Format("e4m3", global_scale="row")
_INT4 = Format("int4", block=(1, 128), scale="bf16", packed=True, full_range=True)
_UINT4 = Format("uint4", block=(1, 128), scale="bf16", packed=True)

PRESETS = {
    "fp8_block": Preset(Format("e4m3", block=(128, 128)), Format("e4m3", block=(1, 128))),
    "bf16": Preset(Format("bf16"), Format("bf16")),
    "fp16": Preset(Format("fp16"), Format("fp16")),
    "mxfp8": Preset(_MXFP8, _MXFP8, coarser_blocks=((1, 128), (128, 128))),
    "mxfp4": Preset(_MXFP4, _MXFP4),
    "nvfp4": Preset(_NVFP4, replace(_NVFP4, global_scale="row")),
    "fp8_channel": Preset(_FP8_CHANNEL, _FP8_CHANNEL),
    "int4_g32": Preset(replace(_INT4, block=(1, 32)), other_scales=("fp16",)),
    "int4_g128": Preset(_INT4, other_scales=("fp16",)),
    "uint4_g32": Preset(replace(_UINT4, block=(1, 32)), other_scales=("fp16",)),
    "uint4_g128": Preset(_UINT4, other_scales=("fp16",)),
}
FORMAT_NAMES = (*PRESETS, *TYPE_NAMES)

for _name, _preset in PRESETS.items():
    name_format(_preset.weight, _name)
for _name, _preset in PRESETS.items():
    name_format(_preset.activation, _name)

# The presets with activations of their own. Any other's name would stand for a format that it does not suggest.
ACTIVATION_NAMES = tuple(name for name, preset in PRESETS.items() if str(preset.activation) == name)


def stored_forms(format: Format) -> list[Format]:
    """The formats that weights said to be in this one may have. MXFP8 also comes with a scale per 128, for one."""
    return next((preset.stored_forms for preset in PRESETS.values() if preset.weight == format), [format])


def needs_no_quantizing(stored: Format, wanted: Format) -> bool:
    """Whether quantising anew could only lose: an INT4 preset takes fp16 scales as well as its own."""
    return stored in stored_forms(wanted) and stored.block == wanted.block


def resolve_format(format: str | Format, role: str = "weight") -> Format:
    """The Format that a name or a Format stands for, for weights or for activations."""
    one_of("role", role, ("weight", "activation"))
    if isinstance(format, str):
        one_of("format", format, FORMAT_NAMES, otherwise="a numoe.Format")
        if format in TYPE_NAMES:
            return Format(format if role == "weight" else "fp32")
        return PRESETS[format].weight if role == "weight" else PRESETS[format].activation
    if not isinstance(format, Format):
        raise TypeError(f"format is {format!r}; it must be a Format or one of {', '.join(map(repr, FORMAT_NAMES))}")
    if role == "activation":
        _check_fits_activations(format)
    return format


def _check_fits_activations(format: Format) -> None:
    if format.gguf:
        raise ValueError(f"{format} does not fit activations: it is a type for weights, which meet float32 tokens")
    if format.decode_to is not None:
        raise ValueError(f"decode_to={format.decode_to!r} does not fit activations: only weights are decoded")
    if not format.element_type.signed:
        raise ValueError(f"element {format.element!r} does not fit activations: they need signed codes")
    if format.block is not None and format.block[0] != 1:
        raise ValueError(
            f"block {format.block} does not fit activations: tokens would share a scale; use (1, {format.block[1]})"
        )
    if format.global_scale == "matrix":
        raise ValueError("global_scale='matrix' does not fit activations: tokens would share a scale; use 'row'")


def resolve_formats(format: Any) -> tuple[Format, Format, Format]:
    """Those of gate, up and down, from one format or three."""
    if not isinstance(format, tuple | list):
        format = [format] * 3
    if len(format) != 3:
        raise ValueError(f"format has {len(format)} entries; it must be one format, or those of gate, up and down")
    gate, up, down = map(resolve_format, format)
    return gate, up, down
