from fractions import Fraction

import numpy as np
import pytest

from emulate.formats import Format
from emulate.formats.decoding import decode_to_bf16
from emulate.formats.quantizers import QuantizedArray, quantize
from emulate.reference import oracle
from tests.emulate.support import F32, WEIGHT_FORMATS, assert_bits, nearest_float, normal

BLOCK_SCALED = [name for name, format in WEIGHT_FORMATS.items() if format.block and not format.global_scale]


@pytest.mark.parametrize("name", BLOCK_SCALED)
@pytest.mark.parametrize("size", [2.0**-130, 2.0**-20, 1])
def test_a_weight_is_its_exact_value_rounded_once_to_bf16(name, size):
    matrix = quantize(normal(0, 5, 160) * F32(size), WEIGHT_FORMATS[name])
    expected = [[nearest_float(Fraction(value), 7, -126) for value in row] for row in oracle.dequantize(matrix)[1:4]]
    np.testing.assert_array_equal(decode_to_bf16(matrix, 1, 4), expected)


def test_a_product_is_its_float32_value_rounded_to_bf16():
    scale = F32((1 + 11 * 2.0**-8) / 7)
    assert F32(7) * scale == 1 + 11 * 2.0**-8 > 7 * float(scale)
    matrix = QuantizedArray(np.int8([[7]]), F32([[scale]]), Format("int4", block=(1, 1)))
    assert_bits(decode_to_bf16(matrix, 0, 1), F32([[1 + 12 * 2.0**-8]]))


def test_a_weight_beyond_bf16_is_infinite():
    matrix = QuantizedArray(np.int8([[1, -1]]), F32([[3.4e38]]), Format("int4", block=(1, 2)))
    assert_bits(decode_to_bf16(matrix, 0, 1), F32([[np.inf, -np.inf]]))
