"""Scale types and rules, global scales and value tables, against gfloat and plain statements."""

import ml_dtypes
import numpy as np
import pytest

from emulate.formats import Format, resolve_format
from emulate.formats.quantizers import QuantizedArray, dequantize, quantize, scale_values, unpack
from emulate.reference import oracle
from emulate.reference.bounds import quantize_bound
from tests.emulate.formats.test_format import boundaries, gfloat_info
from tests.emulate.support import E4M3, F32, assert_bits, normal

NVFP4 = resolve_format("nvfp4", "activation")
TABLE = [0.5, -2, 0, 4, 1]
MADE_UP = [
    NVFP4,
    resolve_format("mxfp4"),
    Format("e2m1", block=(1, 32), scale="e8m0", scale_rule="down"),
    Format("e4m3", block=(1, 32), scale="e8m0", scale_rule="nearest"),
    Format("int4", block=(1, 48), scale="fp16"),
    Format("int8", block=(1, 16), scale="e4m3", scale_rule="down", global_scale="row"),
    Format("e3m2", block=(1, 16), scale="e5m3", scale_rule="up"),
    Format("nf4", block=(1, 64), scale="bf16"),
    Format(TABLE, block=(1, 8), rounding="stochastic"),
]


def rows_of_any_size(columns=160):
    spread = normal(0, 40, columns) * np.exp2(normal(1, 40, columns // 16) * 4).repeat(16, axis=1)
    return (spread * np.exp2(np.linspace(-135, 100, 40))[:, None]).astype(F32)


@pytest.mark.parametrize("format", MADE_UP, ids=str)
def test_values_are_within_their_bound_and_the_oracle_reads_them_alike(format):
    x = rows_of_any_size()
    encoded = quantize(x, format)
    values = dequantize(encoded, np.float64)
    assert (np.abs(values - x) <= quantize_bound(np.abs(x).astype(float), format)).all()
    assert_bits(oracle.dequantize(encoded), values)
    assert_bits(dequantize(quantize(x[7:8], format), np.float64), values[7:8])


@pytest.mark.parametrize("format", MADE_UP, ids=str)
def test_zeros_stay_zeros_and_special_values_show(format):
    x = np.zeros((3, 64), F32)
    x[1, 3], x[2, 3] = np.nan, -np.inf
    values = dequantize(quantize(x, format))
    assert not values[0].any() and not np.isfinite(values[1:, :8]).any()


@pytest.mark.parametrize(("name", "element"), [("mxfp8", "e4m3"), ("mxfp4", "e2m1"), ("nvfp4", "e2m1")])
def test_presets_round_every_boundary_as_gfloat_does(name, element):
    gfloat = pytest.importorskip("gfloat")
    format, info = resolve_format(name), gfloat_info(gfloat, element)
    points = boundaries(Format(element))[0]
    points = points[(np.abs(points) <= info.max) & ((points == 0) | (np.abs(points) > 1e-30))]
    for scale in (2.0**-60, 1.0, 2.0**40):
        x = np.zeros((len(points), 32), F32)
        x[:, 0], x[:, 1] = info.max * scale, points * scale
        x[:, 16] = 448 * x[:, 0] if name == "nvfp4" else 0  # These two columns pin the scales to powers of two.
        assert_bits(
            dequantize(quantize(x, format))[:, 1] / F32(scale),
            gfloat.round_ndarray(info, points.astype(float)).astype(F32),
        )


@pytest.mark.parametrize("scale", ["e8m0", "e4m3"])
def test_every_scale_code_is_gfloats(scale):
    gfloat = pytest.importorskip("gfloat")
    info = getattr(pytest.importorskip("gfloat.formats"), f"format_info_ocp_{scale}")
    expected = np.array([gfloat.decode_float(info, code).fval for code in range(256)], F32)
    assert_bits(scale_values(np.arange(256, dtype=np.uint8), Format("e2m1", block=(1, 16), scale=scale)), expected)


@pytest.mark.parametrize(
    ("rule", "mode"), [("nearest", "TiesToEven"), ("up", "TowardPositive"), ("down", "TowardZero")]
)
def test_e4m3_scales_round_every_boundary_as_gfloat_does(rule, mode):
    gfloat = pytest.importorskip("gfloat")
    points = boundaries(Format("e4m3"))[0]
    points = points[points >= 2.0**-9]
    scales = quantize(points[:, None], Format("int2", block=(1, 1), scale="e4m3", scale_rule=rule)).scales
    expected = gfloat.round_ndarray(gfloat_info(gfloat, "e4m3"), points.astype(float), gfloat.RoundMode[mode], sat=True)
    assert_bits(scales[:, 0].astype(float), expected)


@pytest.mark.parametrize("element", ["e4m3", "e2m1"])
def test_rounding_the_scale_down_is_ocps_rule(element):
    gfloat, formats = pytest.importorskip("gfloat"), pytest.importorskip("gfloat.formats")
    info = getattr(formats, {"e4m3": "format_info_mxfp8_e4m3", "e2m1": "format_info_mxfp4_e2m1"}[element])
    x = rows_of_any_size(32)[6:]
    expected = [gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in x.astype(float)]
    ours = dequantize(quantize(x, Format(element, block=(1, 32), scale="e8m0", scale_rule="down")), np.float64)
    np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize(
    ("rule", "expected"), [("up", [1, 2, 2, 2]), ("nearest", [1, 1, 2, 2]), ("down", [1, 1, 1, 1])]
)
def test_e8m0_rules(rule, expected):
    scales = quantize(
        F32([[1], [1.4], [1.5], [1.99]]), Format("int2", block=(1, 1), scale="e8m0", scale_rule=rule)
    ).scales
    assert scales.astype(F32).ravel().tolist() == expected


@pytest.mark.parametrize("role", ["weight", "activation"])
def test_nvfp4_is_as_documented(role):
    x = np.stack([rows_of_any_size()[20:24], normal(2, 4, 160)])
    encoded, largest = quantize(x, resolve_format("nvfp4", role)), np.abs(x).reshape(2, 4, 10, 16).max(axis=3)
    outer = largest.max(axis=2 if role == "activation" else (1, 2), keepdims=True) / F32(2688)
    scales = np.maximum(largest / (6 * outer), 2.0**-9).astype(E4M3)
    codes = (x * (1 / (scales.astype(F32) * outer)).repeat(16, axis=2)).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
    assert_bits(encoded.global_scale, outer.squeeze())
    assert_bits(encoded.scales, scales)
    assert_bits(unpack(encoded.data), codes)


def test_fp4_makes_nan_its_largest_value_as_the_hardware_does():
    assert quantize(F32([[-np.nan, 1]]), resolve_format("mxfp4")).data.item() == 0x77


@pytest.mark.parametrize("element", ["e2m1", "int8", "uint4", "nf4"])
def test_nan_is_refused_where_it_would_become_a_number(element):
    with pytest.raises(ValueError, match="a value is NaN"):
        quantize(F32([[np.nan, 1]]), Format(element))


def test_a_rule_that_looks_across_blocks_cannot_make_tokens_affect_each_other():
    format = Format("int8", block=(1, 32), scale_rule=lambda blocks: np.full(len(blocks), np.abs(blocks).max() / 127))
    x = normal(0, 3, 64) * F32([[1], [1000], [1]])
    assert_bits(dequantize(quantize(x, format))[:1], dequantize(quantize(x[:1], format)))


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [("nearest", [-2, -2, 0, 0, 1, 1, 4, 4]), ("toward_zero", [-2, 0, 0, 0, 0.5, 1, 1, 4])],
)
def test_a_table_rounds_between_its_values(rounding, expected):
    encoded = quantize(F32([[-9, -1, -0.9, 0.2, 0.9, 1, 2.5, np.inf]]), Format(TABLE, rounding=rounding))
    if rounding == "nearest":  # Ties go to the value of even rank: -2 of -2 and 0, and 4 of 1 and 4.
        assert encoded.data.tolist() == [[TABLE.index(value) for value in expected]]
    assert dequantize(encoded).tolist() == [expected]


def test_a_table_of_a_floats_values_is_that_float():
    values, x = (
        dequantize(QuantizedArray(np.arange(32, dtype=np.uint8)[None], None, Format("e2m2")))[0],
        normal(0, 8, 256),
    )
    ours, theirs = (dequantize(quantize(x, Format(element, block=(2, 32)))) for element in (values, "e2m2"))
    np.testing.assert_array_equal(ours, theirs)


def test_stochastic_rounding_to_a_table_is_unbiased():
    x = F32([[-1.5, 0.1, 0.75, 3]])
    mean = np.mean([dequantize(quantize(x, Format(TABLE, rounding="stochastic", seed=s))) for s in range(2000)], axis=0)
    assert (np.abs(mean - x) < 4 * np.array([1, 0.25, 0.25, 1.5]) / 2000**0.5).all()


def test_a_rule_sees_each_block_alone_partial_ones_too():
    def signed_peak(blocks):
        return blocks[np.arange(len(blocks)), np.abs(blocks).argmax(axis=1)] / -7

    x = normal(0, 5, 70)
    encoded = quantize(x, Format("int4", block=(2, 32), scale="fp16", scale_rule=signed_peak))
    for row, column in np.ndindex(3, 3):
        block = x[2 * row : 2 * row + 2, 32 * column : 32 * column + 32]
        assert encoded.scales[row, column] == np.float16(signed_peak(block.reshape(1, -1))[0])
    assert np.abs(dequantize(encoded) - x).max() < np.abs(x).max() / 13
    assert str(encoded.format) == "int4 with one fp16 scale per 2x32 (scales by signed_peak)"


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (np.max, r"shape \[\] for blocks of shape \[2, 32\]"),
        (lambda blocks: blocks[:, 0] * np.nan, "NaN or infinity for a finite block"),
        (lambda blocks: -blocks[:, 0], "e8m0 has no sign"),
    ],
)
def test_a_bad_rule_is_named(rule, message):
    with pytest.raises(ValueError, match=message):
        quantize(np.ones((2, 64), F32), Format("int4", block=(1, 32), scale="e8m0", scale_rule=rule))


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"element": [1]}, ValueError, "1 values"),
        ({"element": [0, np.nan]}, ValueError, "impossible table"),
        ({"element": [0, 0]}, ValueError, "impossible table"),
        ({"element": ["a", "b"]}, TypeError, "a list of numbers"),
        ({"scale": "e2m1"}, ValueError, "scale is 'e2m1'"),
        ({"scale_rule": "floor"}, ValueError, "scale_rule is 'floor'"),
        ({"block": None, "scale_rule": "up"}, ValueError, "needs a block"),
        ({"global_scale": "matrix"}, ValueError, "float32 needs none"),
        ({"scale": "e4m3", "global_scale": True}, ValueError, "global_scale is True"),
        ({"block": (2, 16), "scale": "e4m3", "global_scale": "row"}, ValueError, "must have one row"),
    ],
)
def test_impossible_formats_are_named(fields, error, message):
    with pytest.raises(error, match=message):
        Format(**{"element": "int4", "block": (1, 16), **fields})
