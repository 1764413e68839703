import numpy as np
import pytest

from emulate.formats import Format, resolve_format
from emulate.formats.quantizers import SMALLEST_SCALE, QuantizedArray, dequantize, quantize
from emulate.reference import oracle
from emulate.reference.bounds import quantize_bound
from tests.emulate.support import E4M3, F32, WEIGHT_FORMATS, assert_bits, normal

FP8 = resolve_format("fp8_block", "activation")
MX = Format("e4m3", block=(1, 32), scale="e8m0")
INT4 = Format("int4", block=(1, 32))
NOISY = Format("e3m2", block=(1, 32), scale="e8m0", rounding="stochastic")
SCALED = [FP8, MX, INT4, NOISY, Format("e2m1", block=(1, 24), rounding="toward_zero"), Format("e3m4", block=(1, 2**31))]


@pytest.mark.parametrize("block", [(128, 128), (1, 128), (3, 50)])
def test_float32_scales_block_by_block(block):
    x = normal(0, 2, 192, 1440) * np.exp2(normal(1, 2, 192, 1) * 4)  # Partial blocks, and more than one band.
    data, scales = quantize(x, Format("e4m3", block=block))[:2]
    for expert, row, column in np.ndindex(scales.shape):
        where = expert, slice(row * block[0], (row + 1) * block[0]), slice(column * block[1], (column + 1) * block[1])
        scale = np.abs(x[where]).max() / F32(448)
        assert scales[expert, row, column] == scale
        assert data[where].tobytes() == (x[where] * (F32(1) / scale)).astype(E4M3).tobytes()


@pytest.mark.parametrize("format", SCALED, ids=str)
def test_a_zero_block_has_zero_codes_and_a_finite_scale(format):
    encoded = quantize(np.zeros((2, 160), F32), format)
    assert not encoded.data.view(np.uint8).any()
    assert (encoded.scales.astype(F32) == (SMALLEST_SCALE if format.scale == "float32" else 2.0**-127)).all()


@pytest.mark.parametrize("format", [*SCALED, Format("fp16"), Format("bf16"), Format("int8")], ids=str)
def test_finite_input_of_any_size_stays_finite_and_within_its_bound(format):
    x = (np.clip(normal(0, 277, 160), -1.99, 1.99) * np.exp2(np.arange(-149.0, 128))[:, None]).astype(F32)
    values, size = dequantize(quantize(x, format), np.float64), np.abs(x).astype(np.float64)
    assert (np.abs(values - x) <= quantize_bound(size, format)).all()


@pytest.mark.parametrize("format", SCALED, ids=str)
@pytest.mark.parametrize("special", [np.nan, -np.inf])
def test_a_special_value_shows_in_its_block_and_spares_other_rows(format, special):
    x = normal(0, 3, 256)
    clean = dequantize(quantize(x, format))
    x[1, 5] = special
    values = dequantize(quantize(x, format))
    assert not np.isfinite(values[1, :24]).any()
    assert_bits(values[::2], clean[::2])


def test_nan_has_one_code():
    assert (quantize(F32([[-np.nan, 1]]), FP8).data.view(np.uint8) == 0x7F).all()


@pytest.mark.parametrize(("name", "largest"), [("fp16", 65504), ("bf16", 255 * 2.0**120)])
def test_16_bit_formats_saturate_but_keep_special_values(name, largest):
    values = dequantize(quantize(F32([[3.4e38, -3.4e38, np.inf, -np.inf, np.nan]]), resolve_format(name)))
    assert_bits(values, F32([[largest, -largest, np.inf, -np.inf, np.nan]]))


@pytest.mark.parametrize(("largest", "scale", "value"), [(560, 2, 576), (448, 1, 448), (449, 2, 448), (224, 0.5, 224)])
def test_an_e8m0_scale_is_rounded_up_before_the_codes_are_made(largest, scale, value):
    encoded = quantize(F32([[largest]]), MX)
    assert (encoded.scales.astype(F32).item(), dequantize(encoded).item()) == (scale, value)


def test_e8m0_code_zero_is_not_zero():
    encoded = QuantizedArray(np.ones((2, 1), E4M3), np.array([[0], [255]], np.uint8), MX)
    for values in (dequantize(encoded, np.float64), oracle.dequantize(encoded)):
        assert_bits(values, np.array([[2.0**-127], [np.nan]]))


@pytest.mark.parametrize("format", [*SCALED, resolve_format("fp8_block")], ids=str)
def test_strided_input_and_the_oracle_agree(format):
    x = normal(0, 160, 130, 2).T
    encoded = quantize(x, format)
    assert_bits(dequantize(encoded, np.float64), oracle.dequantize(quantize(x.copy(), format)))
    assert_bits(dequantize(encoded), oracle.dequantize(encoded).astype(F32))


@pytest.mark.parametrize("shape", [(0, 128), (0, 4, 128), (2, 0)])
def test_empty_tensors(shape):
    encoded = quantize(np.zeros(shape, F32), FP8)
    assert (dequantize(encoded).shape, encoded.scales.shape) == (shape, FP8.scale_shape(shape))


def test_stochastic_rounding_is_unbiased_over_seeds():
    x = F32([[0.1, -0.3, 1.2, 2.9, -5.5, 4.0]])
    draws = np.array([dequantize(quantize(x, Format("e2m1", rounding="stochastic", seed=s)))[0] for s in range(2000)])
    assert [sorted(set(column)) for column in draws.T] == [[0, 0.5], [-0.5, 0], [1, 1.5], [2, 3], [-6, -4], [4]]
    assert (np.abs(draws.mean(axis=0) - x[0]) <= 4 * draws.std(axis=0) / len(draws) ** 0.5).all()


def test_stochastic_rounding_differs_between_columns_and_between_unequal_rows():
    x = np.full((2, 4000), 0.25, F32)
    x[1, 0] = 1
    codes = quantize(x, Format("int4", rounding="stochastic")).data
    assert abs(codes[0].mean() - 0.25) < 0.03
    assert abs((codes[0] & codes[1]).mean() - 0.25**2) < 0.02


def test_stochastic_rounding_gives_a_row_the_same_bits_alone_and_in_a_batch():
    x = normal(0, 5, 96)
    assert_bits(quantize(x[3:4], NOISY).data, quantize(x, NOISY).data[3:4])


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
def test_the_oracle_reads_every_weight_format_alike_and_near_its_input(name):
    x, format = normal(0, 2, 130, 160), WEIGHT_FORMATS[name]
    encoded = quantize(x, format)
    values = dequantize(encoded, np.float64)
    assert_bits(values, oracle.dequantize(encoded))
    element = format.element_type
    useful_bits = min(element.bits - 1, element.mantissa_bits + 1)
    assert np.linalg.norm(values - x) < 2.0**-useful_bits * np.linalg.norm(x)


def test_a_full_range_uses_all_16_codes():
    encoded = quantize(F32([[-15, 15, -1, 3, 14]]), Format("int4", block=(1, 8), full_range=True))
    assert (encoded.scales.item(), encoded.data.tolist()) == (2, [[-8, 7, 0, 2, 7]])


@pytest.mark.parametrize(
    ("x", "scale", "zero_point", "codes"),
    [
        ([-6, 0, 1, 24], 2, 3, [0, 3, 3, 15]),
        ([8, 16, 24, 30], 2, 0, [4, 8, 12, 15]),  # The range always takes in zero.
        ([-30, -4, -4, -2], 2, 15, [0, 13, 13, 14]),
        ([0, 0, 0, 0], SMALLEST_SCALE, 0, [0, 0, 0, 0]),
    ],
)
def test_a_zero_point_lets_the_codes_span_the_blocks_range(x, scale, zero_point, codes):
    encoded = quantize(F32([x]), Format("uint4", block=(1, 4)))
    assert (encoded.scales.item(), encoded.zero_points.item(), encoded.data.tolist()) == (scale, zero_point, [codes])
    assert dequantize(encoded).tolist() == [[(code - zero_point) * scale for code in codes]]


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_a_special_value_shows_beside_a_zero_point(special):
    values = dequantize(quantize(F32([[special, 1, -3, 12]]), Format("uint4", block=(1, 2), scale="bf16")))
    assert not np.isfinite(values[0, :2]).any() and values[0, 2:].tolist() == [-3, 12]


def test_a_global_scale_without_a_block_is_a_scale_for_each_row():
    x = normal(0, 2, 3, 160) * np.exp2(normal(1, 2, 3, 1) * 9)
    encoded, scales = quantize(x, Format("e4m3", global_scale="row")), np.abs(x).max(axis=2) / F32(448)
    assert encoded.scales is None
    assert_bits(encoded.global_scale, scales)
    assert_bits(encoded.data, (x * (1 / scales[..., None])).astype(E4M3))


@pytest.mark.parametrize("read", [dequantize, oracle.dequantize])
def test_codes_without_their_zero_points_are_refused(read):
    with pytest.raises(ValueError, match="without its zero points"):
        read(quantize(normal(0, 1, 32), Format("uint4", block=(1, 32)))._replace(zero_points=None))
