"""Users' activations: what is traced, how accurate it is, and that kernels follow it bit for bit."""

import math
import random
import re
from functools import partial
from math import exp

import numba
import numpy as np
import pytest

import numoe
from emulate.activations import Untraced, apply_activation, resolve_activation
from emulate.reference import oracle
from numoe.testing import assert_same_bits
from numoe.testing.synthetic import normal
from tests.numoe.api.support import BF16, relative_error, small_layer, tokens

F32 = np.float32
LIMIT = 3.0


def clamped(gate, up):
    gate = min(gate, LIMIT)
    return gate / (1 + exp(-gate)) * max(-LIMIT, min(up, LIMIT))


def gelu(gate, up):
    return 0.5 * gate * (1 + math.erf(gate / math.sqrt(2))) * up


@numba.njit
def _inner(x):
    return np.float32(math.sqrt(2 / math.pi)) * (x + 0.044715 * x**3)


def gelu_by_tanh(gate, up):
    return 0.5 * gate * (1 + np.tanh(_inner(gate))) * up


def branching(gate, up, leak=0.125):
    if gate < 0 and not up >= 1:
        return leak * gate
    for _ in range(2):
        up = up / 2 if abs(up) > 2 else up
    return math.sqrt(abs(gate)) * up + ((gate > 1) & (up != 0)) - (gate == up) * (1 + up**2) ** -2


FUNCTIONS = [clamped, gelu, gelu_by_tanh, branching, lambda gate, up: np.maximum(gate, 0) ** 2, lambda gate, up: up]
every_function = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
SPECIAL = F32([0, -0.0, 1, -1, 0.5, 2, 3, 7, -7, 87, -87, 88, -90, 1e-40, 3e38, -3e38, np.inf, -np.inf, np.nan])


def operands():
    """Every pair of special values, and ordinary ones, up to a length of 1024."""
    return [
        np.append(grid, normal((1024 - grid.size,), 0, name, exponent=1, dtype=F32))
        for name, grid in zip("gu", np.meshgrid(SPECIAL, SPECIAL), strict=True)
    ]


@every_function
def test_the_formula_is_the_function(function):
    gate, up = (values[400:] for values in operands())
    expected = np.array([function(*pair) for pair in zip(gate.tolist(), up.tolist(), strict=True)])
    formula = resolve_activation(function)
    assert not isinstance(formula, Untraced)
    np.testing.assert_allclose(oracle.activate(gate, up, formula), expected, rtol=1e-12, atol=1e-14)
    np.testing.assert_allclose(apply_activation(formula, gate, up), expected, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize(("function", "limit"), [(math.exp, 5e-7), (math.tanh, 5e-7), (math.erf, 1e-6)])
def test_relative_errors_are_as_documented(function, limit):
    x = np.concatenate([np.linspace(-87, 87, 20_000), np.linspace(-4, 4, 20_000), np.geomspace(1e-30, 1, 2000)])
    x = x.astype(F32)
    result = apply_activation(resolve_activation(lambda gate, up: function(gate)), x, x)
    assert np.abs(result / np.vectorize(function)(x.astype(float)) - 1).max() < limit


def test_a_partial_and_a_negated_condition():
    formula = resolve_activation(partial(lambda gate, up, limit: ~(gate > limit) * math.sqrt(up), limit=1))
    assert_same_bits(apply_activation(formula, F32([1, 2]), F32([9, 9])), F32([3, 0]))


@pytest.mark.parametrize(
    "function",
    [
        lambda gate, up: np.clip(gate, -1, 2),
        lambda gate, up: np.clip(gate, None, 2) * np.clip(up, -1, None),
        lambda gate, up: np.clip(gate, a_min=-1, a_max=up),
        lambda gate, up: np.clip(gate, -1, a_max=None),
    ],
)
def test_clip_means_what_it_does_in_numpy(function):
    gate, up = F32([-3, 0.5, 3, 3]), F32([1, -3, -3, 3])
    assert_same_bits(apply_activation(resolve_activation(function), gate, up), function(gate, up))


def test_each_operation_rounds_to_float32():
    formula = resolve_activation(lambda gate, up: (gate + 1e-10) - gate + 0.1 * up)
    assert_same_bits(apply_activation(formula, F32([1, 1]), F32([0, 3])), F32([0, F32(0.1) * F32(3)]))
    formula = resolve_activation(lambda gate, up: max(gate, up))
    assert_same_bits(apply_activation(formula, F32([0, -0.0, 1]), F32([-0.0, 0, np.nan])), F32([0, 0, np.nan]))


def with_activation(activation, format="fp8_block"):
    layer = small_layer(format)
    experts = numoe.Experts(layer.experts.gate, layer.experts.up, layer.experts.down, activation=activation)
    return numoe.MoELayer(layer.router_weight, layer.routing, experts)


def test_an_edit_gives_another_key_and_leaves_older_experts_alone(monkeypatch):
    x, before = tokens(4), with_activation(clamped)
    y, key = before(x, backend="emulate"), repr(resolve_activation(clamped))
    assert repr(resolve_activation(clamped)) == key
    monkeypatch.setitem(globals(), "LIMIT", 0.5)
    assert repr(resolve_activation(clamped)) != key
    assert (with_activation(clamped)(x, backend="emulate") != y).any()
    assert_same_bits(before(x, backend="emulate"), y)


def test_a_compiled_function_also_reads_its_globals_when_the_experts_are_made(monkeypatch):
    def wavy(gate, up):
        return math.cos(gate) * LIMIT

    before, zero = resolve_activation(wavy), F32([0])
    monkeypatch.setitem(globals(), "LIMIT", 0.5)
    for activation, expected in ((before, 3), (resolve_activation(wavy), 0.5)):
        assert_same_bits(apply_activation(activation, zero, zero), F32([expected]))
        assert_same_bits(oracle.activate(zero, zero, activation), np.float64([expected]))


def test_a_compiled_function_may_have_defaults_and_be_a_partial():
    function = partial(lambda a, gate, up, b=2, *, c: a * math.cos(gate) + b * up + c, 100, c=0.5)
    assert_same_bits(apply_activation(resolve_activation(function), F32([0]), F32([3])), F32([106.5]))


def halving(gate, up):
    while gate > 1:
        gate /= 2
    return gate * up


@pytest.mark.parametrize(
    ("function", "obstacle"),
    [
        (lambda gate, up: math.sin(gate) * up, "sin()"),
        (lambda gate, up: np.log1p(np.exp(gate)) * up, "log1p()"),
        (lambda gate, up: gate % 2 * up, "the operator %"),
        (lambda gate, up: abs(gate) ** 1.5, "** 1.5"),
        (lambda gate, up: gate + random.random() * 1e-30, "a value that changes from call to call"),
        (halving, "a loop whose length depends on gate or up"),
    ],
)
def test_what_cannot_be_exact_is_emulated_and_kernels_name_it(function, obstacle):
    layer, x = with_activation(function, "bf16"), tokens(4)
    assert relative_error(layer(x, backend="emulate"), layer.oracle(x)) < 0.2  # Two of them have steps.
    pytest.importorskip("numba_cuda")
    with pytest.raises(ValueError, match=re.escape(obstacle)):
        layer(x, backend="interpret")


@pytest.mark.parametrize("function", [lambda gate: gate, lambda gate, up: "silu", lambda gate, up: gate.sigmoid()])
def test_a_function_that_does_not_compile_is_named(function):
    with pytest.raises(
        TypeError, match=r"activation <lambda> must be a function of \(gate, up\) that Numba can compile"
    ):
        with_activation(function)


@pytest.mark.parametrize("activation", ["gpt_oss", *FUNCTIONS], ids=lambda f: getattr(f, "__name__", f))
def test_the_device_function_has_the_emulators_float32_bits(activation):
    pytest.importorskip("numba_cuda")
    import ptx
    from numoe.ops.formulas import activation_function
    from ptx.device import Pointer
    from ptx.instructions.memory import load_float, store_float_if
    from ptx.instructions.threads import thread_index
    from ptx.runtime.compiler import compile_kernel

    formula = resolve_activation(activation)
    function = activation_function(formula)

    def kernel(gate: Pointer, up: Pointer, out: Pointer) -> None:
        offset = 4 * thread_index()
        store_float_if(out + offset, function(load_float(gate + offset), load_float(up + offset)), True)

    (gate, up), out = operands(), np.zeros(1024, F32)
    source = compile_kernel(kernel, threads=1024).ptx
    assert not re.search(r"approx|\b(add|sub|mul|div)\.f32|f64", source)
    ptx.interpret(source, [gate, up, out], block=1024)
    assert_same_bits(out, np.array(apply_activation(formula, gate, up)))


@pytest.mark.parametrize("activation", ["gpt_oss", *FUNCTIONS[:4]], ids=lambda f: getattr(f, "__name__", f))
def test_every_backend_gives_the_same_bits(any_backend, activation):
    gate, up = (values.astype(BF16).reshape(8, 128) for values in operands())
    layer, options = with_activation(activation), {"format": "fp16", "activation": activation}
    hidden = numoe.activate(gate, up, backend=any_backend, **options)
    assert_same_bits(hidden, numoe.activate(gate, up, backend="emulate", **options))
    for x in (tokens(2), tokens(300)):  # The activation has its own kernel for few tokens, and is fused for many.
        assert_same_bits(layer(x, backend=any_backend), layer(x, backend="emulate"))
    assert relative_error(layer(x, backend="emulate"), layer.oracle(x)) < 0.2


def test_an_edited_activation_is_not_served_from_the_compile_cache(monkeypatch):
    pytest.importorskip("numba_cuda")
    gate, results = tokens(1, 32), []
    for limit in (3.0, 0.5):
        monkeypatch.setitem(globals(), "LIMIT", limit)
        ours, theirs = (numoe.activate(gate, gate, activation=clamped, backend=b) for b in ("interpret", "emulate"))
        assert_same_bits(ours, theirs)
        results.append(ours.dequantize())
    assert (results[0] != results[1]).any()
