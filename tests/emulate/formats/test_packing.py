import numpy as np
import pytest

from emulate.formats.elements import element_named
from emulate.formats.packing import pack, packed_values, unpack


@pytest.mark.parametrize(
    ("element", "codes", "data"),
    [
        ("int4", [-8, 7, -1, 0], [0x78, 0x0F]),
        ("uint4", [1, 15], [0xF1]),
        ("int2", [1, -2, -1, 0], [0b00_11_10_01]),
        ("uint1", [1, 1, 0, 1, 0, 0, 0, 0], [0b1011]),
    ],
)
def test_the_first_column_is_in_the_lowest_bits(element, codes, data):
    element = element_named(element)
    assert pack(np.array([codes], element.dtype), element.bits).tolist() == [data]
    assert unpack(np.uint8([data]), element).tolist() == packed_values(np.uint8([data]), element).tolist() == [codes]


@pytest.mark.parametrize("element", ["int2", "int4", "uint1", "uint2", "uint4", "e2m1", "e3m0", "nf4"])
def test_every_byte_survives_a_round_trip(element):
    element, data = element_named(element), np.arange(256, dtype=np.uint8).reshape(2, 4, 32)
    np.testing.assert_array_equal(pack(unpack(data, element), element.bits), data)
