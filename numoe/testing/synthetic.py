"""Seeded layers and tokens with the same bits on every platform.

NumPy's distributions may change between versions and call the platform's libm. So values come from SHAKE-128
through integer sums and exact scaling, and are rounded once.
"""

import hashlib
import math
from typing import Any

import numpy as np

from emulate.formats import Format
from emulate.routing import Routing
from numoe.arrays.tensor import BFLOAT16
from numoe.experts import Experts
from numoe.layer import MoELayer

_VALUES_AT_ONCE = 1 << 20
_TERMS = 3  # A sum of three uniform numbers in [-1, 1] has variance 1 and is close to normal.


def normal(shape: tuple[int, ...], seed: int, name: str, *, exponent: int = 0, dtype: Any = BFLOAT16) -> np.ndarray:
    """Nearly normal values with deviation 2**exponent. A longer array starts with a shorter one's values."""
    values = np.empty(math.prod(shape), dtype)
    for start in range(0, values.size, _VALUES_AT_ONCE):
        count = min(_VALUES_AT_ONCE, values.size - start)
        stream = hashlib.shake_128(f"{seed} {name} {start}".encode()).digest(2 * _TERMS * count)
        terms = np.frombuffer(stream, "<i2").astype(np.float32)
        sums = sum(terms[term::_TERMS] for term in range(_TERMS))
        values[start : start + count] = sums * np.float32(math.ldexp(1, exponent - 15))
    return values.reshape(shape)


def synthetic_tokens(tokens: int, hidden: int, *, seed: int = 0, dtype: Any = BFLOAT16) -> np.ndarray:
    return normal((tokens, hidden), seed, "tokens", dtype=dtype)


def synthetic_layer(
    format: str | Format = "fp8_block",
    *,
    experts: int = 16,
    hidden: int = 512,
    width: int = 256,
    routing: Routing | None = None,
    biased: bool = False,
    seed: int = 0,
) -> MoELayer:
    """A layer in host memory whose logits, gates and ups have a deviation near 1 for `synthetic_tokens`.

    By default each token takes 4 experts by softmax. `biased` adds a selection bias.
    """

    def weights(name: str, *shape: int) -> np.ndarray:
        return normal(shape, seed, name, exponent=-(shape[-1].bit_length() // 2))

    gate, up = weights("gate", experts, width, hidden), weights("up", experts, width, hidden)
    down = weights("down", experts, hidden, width)
    return MoELayer(
        weights("router", experts, hidden),
        routing or Routing(top_k=min(4, experts)),
        Experts.from_dense(gate, up, down, format=format, backend="emulate"),
        selection_bias=normal((experts,), seed, "bias", exponent=-4, dtype=np.float32) if biased else None,
    )
