"""Codes and rounding boundaries, against ml_dtypes and gfloat."""

import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from emulate.formats import Format, resolve_format
from emulate.formats.quantizers import QuantizedArray, dequantize, pack, quantize, unpack
from emulate.recipe import Recipe
from emulate.reference import oracle
from tests.emulate.support import F32, assert_bits

NAMED = ["e4m3", "e5m2", "e3m2", "e2m3", "e2m1", "bf16", "fp16"]
MADE_UP = ["e3m4", "e2m2", "e3m0", "e4m0", "e7m0", "e1m2", "e2m5", "e6m5", "e8m1", "e4m11", "e8m10"]


def every_code(format):
    element = format.element_type
    codes = np.arange(1 << element.bits).astype(element.raw_dtype).view(element.dtype)[None]
    return QuantizedArray(pack(codes) if format.packed else codes, None, format)


def one_to_a_byte(encoded):
    return unpack(encoded.data) if encoded.format.packed else encoded.data


def boundaries(format):
    """Every finite value, every midpoint, and the float32 on each side of them."""
    values = dequantize(every_code(format), np.float64)
    values = np.unique(values[np.isfinite(values)])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, [-0.0]]).astype(F32)
    return np.concatenate([points, np.nextafter(points, F32(np.inf)), np.nextafter(points, F32(-np.inf))])[None]


@pytest.mark.parametrize("element", NAMED)
@np.errstate(invalid="ignore")
def test_named_elements_agree_with_ml_dtypes(element):
    format = Format(element)
    codes, x = every_code(format), boundaries(format)
    assert_bits(dequantize(codes), one_to_a_byte(codes).astype(F32))
    assert_bits(one_to_a_byte(quantize(x, format)), x.astype(format.element_type.dtype))
    assert format.element_type.largest == float(ml_dtypes.finfo(format.element_type.dtype).max)


def gfloat_info(gfloat, name):
    known = {"bf16": "bfloat16", "fp16": "binary16"}.get(name, f"ocp_{name}")
    if name in NAMED:
        return getattr(pytest.importorskip("gfloat.formats"), f"format_info_{known}")
    exponent, mantissa = map(int, name[1:].split("m"))
    ieee = 1 + exponent + mantissa >= 8 and mantissa > 0
    return gfloat.FormatInfo(
        name=name,
        k=1 + exponent + mantissa,
        precision=mantissa + 1,
        bias=2 ** (exponent - 1) - 1,
        has_nz=True,
        domain=gfloat.Domain.Extended if ieee else gfloat.Domain.Finite,
        num_high_nans=2**mantissa - 1 if ieee else 0,
        has_subnormals=True,
        is_signed=True,
        is_twos_complement=False,
    )


@pytest.mark.parametrize("element", NAMED + MADE_UP)
@np.errstate(all="ignore")
def test_floats_agree_with_gfloat(element):
    gfloat = pytest.importorskip("gfloat")
    info, codes = gfloat_info(gfloat, element), every_code(Format(element))
    expected = gfloat.decode_ndarray(info, np.arange(codes.shape[1]))[None]
    assert_bits(dequantize(codes, np.float64), expected)
    assert_bits(oracle.dequantize(codes), expected)
    x = np.append(boundaries(codes.format), F32([[3.4e38, -3.4e38, 1e-45, -1e-45]]), axis=1)
    for rounding, mode in (("nearest", gfloat.RoundMode.TiesToEven), ("toward_zero", gfloat.RoundMode.TowardZero)):
        rounded = dequantize(quantize(x, Format(element, rounding=rounding)), np.float64)
        assert_bits(rounded, gfloat.round_ndarray(info, x.astype(np.float64), mode, sat=True))


@pytest.mark.parametrize("bits", [2, 4, 8, 12])
@pytest.mark.parametrize(("rounding", "reference"), [("nearest", np.rint), ("toward_zero", np.trunc)])
def test_integers_are_symmetric(bits, rounding, reference):
    x, largest = np.arange(-(2**bits), 2**bits, 0.25, dtype=F32)[None], 2 ** (bits - 1) - 1
    codes = quantize(x, Format(f"int{bits}", rounding=rounding)).data
    assert codes.dtype.kind == "i"
    np.testing.assert_array_equal(codes, reference(x).clip(-largest, largest))


def test_fp32_keeps_every_bit():
    x = np.random.default_rng(0).integers(0, 2**32, (4, 1000), np.uint32).view(F32)
    assert_bits(quantize(x, Format("fp32")).data, x)


def test_e4m3_is_not_read_as_fnuz():
    codes = np.array([[0x80, 0x38]], np.uint8).view(Format("e4m3").dtype)
    assert_bits(dequantize(QuantizedArray(codes, None, Format("e4m3"))), F32([[-0.0, 1]]))


def test_presets():
    assert resolve_format("fp8_block") == Format(element="e4m3", block=[128, 128], scale="float32")
    assert resolve_format("fp8_block", "activation").block == (1, 128)
    assert resolve_format("fp8_block").scale_shape((3, 192, 2880)) == (3, 2, 23)
    assert [str(resolve_format(name)) for name in ("fp8_block", "bf16", "fp16")] == ["fp8_block", "bf16", "fp16"]
    assert len({Format("e8m7"), Format("bf16", seed=3), resolve_format("bf16")}) == 1
    assert str(Format("int4", block=(1, 32))) == "int4 with one float32 scale per 1x32"


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"element": "nf5"}, ValueError, "unknown"),
        ({"element": 8}, TypeError, "element is 8"),
        ({"element": "e9m2"}, ValueError, "at most 8 exponent"),
        ({"element": "e0m3"}, ValueError, "'int4'"),
        ({"element": "e8m0"}, ValueError, "scale type"),
        ({"element": "int1"}, ValueError, "2 to 24 bits"),
        ({"block": 32}, TypeError, "rows, columns"),
        ({"block": (1, 0)}, ValueError, "a side of block is 0"),
        ({"block": (1, 32.0)}, TypeError, "integer"),
        ({"scale": "e8m0"}, ValueError, "needs a block"),
        ({"block": (1, 32), "scale": "int8"}, ValueError, "scale is 'int8'"),
        ({"element": "bf16", "block": (1, 32)}, ValueError, "overflow"),
        ({"rounding": "up"}, ValueError, "rounding is 'up'"),
        ({"seed": -1}, ValueError, "seed is -1"),
        ({"packed": True}, ValueError, "1, 2 or 4 bits"),
        ({"element": "int4", "packed": "False"}, TypeError, "packed is 'False'"),
        ({"element": "int4", "full_range": "False"}, TypeError, "full_range is 'False'"),
        ({"element": "uint4", "block": (1, 32), "zero_point": "False"}, TypeError, "zero_point is 'False'"),
        ({"full_range": True}, ValueError, "full_range is for 'intN'"),
        ({"block": (1, 32), "zero_point": True}, ValueError, "unsigned codes"),
        ({"element": "fp16", "decode_to": "bf16"}, ValueError, "at most 8 bits"),
    ],
)
def test_impossible_formats_are_named(fields, error, message):
    with pytest.raises(error, match=message):
        Format(**{"element": "e4m3", **fields})


def test_bad_names_and_roles():
    with pytest.raises(ValueError, match="'fp8_block', 'bf16'"):
        resolve_format("fp8")
    with pytest.raises(ValueError, match="role is 'token'"):
        resolve_format("bf16", "token")
    with pytest.raises(ValueError, match="tokens would share a scale"):
        resolve_format(resolve_format("fp8_block"), "activation")


def test_formats_that_the_first_release_pickled_get_the_later_fields():
    assert pickle.loads(Path(__file__).with_name("formats_v1.pickle").read_bytes()) == [
        *map(resolve_format, ("fp8_block", "mxfp4", "nvfp4", "q4_k")),
        Format("int4", block=(1, 32), scale="fp16"),
        Format([-1, 0.5, 1], rounding="stochastic", seed=3),
        Recipe(activations="mxfp4"),
    ]
