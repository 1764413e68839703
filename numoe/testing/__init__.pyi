from . import faults as faults
from . import strategies as strategies
from .assertions import check as check
from .assertions import replay as replay
from .bits import assert_same_bits as assert_same_bits
from .synthetic import synthetic_layer as synthetic_layer
from .synthetic import synthetic_tokens as synthetic_tokens
