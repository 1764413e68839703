"""How a preset's matrices are written into a checkpoint, and how its config declares them."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from emulate.formats import resolve_format
from emulate.formats.packing import pack
from emulate.formats.quantizers import QuantizedArray

Tensors = dict[str, np.ndarray]  # By what they append to the matrix's name.

_OUTSIDE_THE_EXPERTS = r"re:(?!.*\.experts(\.|$))"


class Encoding(NamedTuple):
    tensors: Callable[[QuantizedArray], Tensors]
    declare: Callable[[Sequence[str]], dict[str, Any]]  # The quantization_config, given the modules left as they are.


def _block_fp8(matrix: QuantizedArray) -> Tensors:
    assert matrix.scales is not None
    return {"": matrix.data, "_scale_inv": matrix.scales}


def _fp8_by_row(matrix: QuantizedArray) -> Tensors:
    assert matrix.global_scale is not None
    return {"": matrix.data, "_scale": matrix.global_scale[:, None]}


def _microscaled(matrix: QuantizedArray) -> Tensors:
    assert matrix.scales is not None
    return {"_packed" if matrix.format.packed else "": matrix.data, "_scale": matrix.scales.view(np.uint8)}


def _int4(matrix: QuantizedArray) -> Tensors:
    """The inverse of `integer_dialects.compressed`."""
    assert matrix.scales is not None
    tensors = {"_scale": matrix.scales, "_shape": np.array(matrix.shape, np.int64)}
    if matrix.zero_points is None:
        return tensors | {"_packed": (matrix.data ^ np.uint8(0x88)).view(np.int32)}
    return tensors | {"_packed": matrix.data.view(np.int32), "_zero_point": pack(matrix.zero_points.T).view(np.int32).T}


def _declare_block_fp8(others: Sequence[str]) -> dict[str, Any]:
    fields = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return fields | {"modules_to_not_convert": list(others)}


def _declare_compressed(preset: str, layout: str, others: Sequence[str]) -> dict[str, Any]:
    format = resolve_format(preset)
    is_integer = format.element_type.is_integer
    numbers: dict[str, Any] = {"num_bits": format.element_type.bits, "type": "int" if is_integer else "float"}
    numbers["symmetric"] = not format.zero_point
    weights, inputs = numbers | {"strategy": "channel"}, numbers | {"strategy": "token", "dynamic": True}
    if format.block is not None:
        groups: dict[str, Any] = {"strategy": "group", "group_size": format.block[1]}
        groups |= {} if is_integer else {"scale_dtype": "torch.uint8"}
        weights, inputs = weights | groups, inputs | groups
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None if is_integer else inputs}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": f"{layout}-quantized",
        "config_groups": {"group_0": group},
        # A pattern, since a model's modules need not be named as its tensors are.
        "ignore": [_OUTSIDE_THE_EXPERTS, *(f"re:{re.escape(name)}" for name in others if name.endswith(".experts"))],
    }


def _compressed(preset: str, tensors: Callable[[QuantizedArray], Tensors], layout: str) -> dict[str, Encoding]:
    return {preset: Encoding(tensors, partial(_declare_compressed, preset, layout))}


ENCODINGS = {
    "fp8_block": Encoding(_block_fp8, _declare_block_fp8),
    **_compressed("fp8_channel", _fp8_by_row, "float"),
    **_compressed("mxfp8", _microscaled, "mxfp8"),
    **_compressed("mxfp4", _microscaled, "mxfp4-pack"),
    **_compressed("int4_g32", _int4, "pack"),
    **_compressed("int4_g128", _int4, "pack"),
    **_compressed("uint4_g32", _int4, "pack"),
    **_compressed("uint4_g128", _int4, "pack"),
}
