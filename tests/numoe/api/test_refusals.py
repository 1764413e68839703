"""A wrong argument is refused with its name, what came and what is needed, on every backend and with no GPU."""

import re

import numpy as np
import pytest

import numoe
from tests.numoe.api.support import BF16, FP8, E, H, I, slots, small_layer, tokens

X, (IDS, WEIGHTS) = tokens(3), slots(3)
LOGITS, POSITIONS, ROWS = np.zeros((3, E), np.float32), np.zeros((3, 2), np.int32), tokens(6)
CODES, SCALES = np.zeros((H, H), FP8), np.ones((2, 2), np.float32)


def zeros(*shape):
    return np.broadcast_to(np.zeros((), BF16), shape)


def layer(x=X, **options):
    return small_layer()(x, **options)


def experts(x=X, ids=IDS, weights=WEIGHTS, **options):
    return numoe.fused_experts(x, small_layer().experts, ids, weights, **options)


def gemm(offsets, **options):
    return numoe.grouped_gemm(X, small_layer().experts.gate, np.array(offsets), **options)


def with_router(router=None, routing=None, **options):
    router = zeros(E, H) if router is None else router
    return numoe.MoELayer(router, routing or numoe.Routing(2), small_layer().experts, **options)


def overlapping():
    return np.lib.stride_tricks.as_strided(tokens(3), strides=(16, 2))


# Each call takes the backend, to show that it is refused before that is looked for.
BEFORE_ANY_BACKEND = [
    (lambda **o: layer(X.tolist(), **o), TypeError, "x is a list; it must be a NumPy, torch, CuPy or Numba array"),
    (
        lambda **o: layer(X.astype(float), **o),
        TypeError,
        "x has dtype float64; it must be bfloat16, float16 or float32",
    ),
    (lambda **o: layer(X[:, :32], **o), ValueError, "x has shape [3, 32]; it must be [T, 256]"),
    (lambda **o: layer(X[None], **o), ValueError, "x has shape [1, 3, 256]; it must be [T, 256]"),
    (lambda **o: layer(np.ma.masked_array(X), **o), TypeError, "x is a masked array"),
    (lambda **o: layer(zeros(2**30, H), **o), ValueError, "x has 1073741824 tokens of 2 slots; a call takes fewer"),
    (lambda **o: layer(out=tokens(4), **o), ValueError, "out has shape [4, 256]; it must be [3, 256]"),
    (lambda **o: layer(out=X.astype("f4"), **o), TypeError, "out has dtype float32; it must be bfloat16"),
    (lambda **o: layer(out=zeros(3, H), **o), ValueError, "out is read-only"),
    (lambda **o: layer(X.astype("f4"), out=X.astype(">f4"), **o), ValueError, "in another byte order"),
    (lambda **o: layer(out=overlapping(), **o), ValueError, "out has strides [16, 2]; its elements must not overlap"),
    (lambda **o: layer(arch="sm_75", **o), ValueError, "arch is 'sm_75'; it must be one of 'sm_80'"),
    (lambda **o: layer(tactic="fastest", **o), ValueError, "tactic is 'fastest'; it must be one of"),
    (lambda **o: experts(tactic="fastest", **o), ValueError, "tactic is 'fastest'; it must be one of"),
    (lambda **o: experts(ids=IDS[:2], **o), ValueError, "ids has shape [2, 2]; it must be [3, k]"),
    (lambda **o: experts(ids=WEIGHTS, **o), TypeError, "ids has dtype float32; it must be int32 or int64"),
    (lambda **o: experts(ids=np.zeros((3, 33), int), **o), ValueError, "ids has 33 slots per token; it must have 1 to"),
    (lambda **o: experts(weights=IDS, **o), TypeError, "weights has dtype int32; it must be bfloat16"),
    (lambda **o: experts(weights=WEIGHTS.T, **o), ValueError, "weights has shape [2, 3]; it must be [3, 2]"),
    (lambda **o: numoe.fused_experts(X, X, IDS, WEIGHTS, **o), TypeError, "experts is a ndarray; it must be a numoe.E"),
    (lambda **o: numoe.route(LOGITS, 2, **o), TypeError, "routing is a int; it must be a numoe.Routing"),
    (lambda **o: numoe.route(LOGITS, numoe.Routing(9), **o), ValueError, "top_k is 9; it must be at most the 8"),
    (lambda **o: numoe.route(zeros(1, 1025), numoe.Routing(), **o), ValueError, "logits has 1025 experts; it must"),
    (
        lambda **o: numoe.route(LOGITS, numoe.Routing(), X[0], **o),
        ValueError,
        "selection_bias has shape [256]; it must",
    ),
    (lambda **o: numoe.gather(X, IDS, 0, **o), ValueError, "num_experts is 0; it must be from 1 to 1024"),
    (
        lambda **o: numoe.gather(X[:, :48], IDS, E, **o),
        ValueError,
        "x has H = 48; it must be a positive multiple of 32",
    ),
    (lambda **o: gemm([0, 3], **o), ValueError, "offsets has shape [2]; it must be [9]"),
    (lambda **o: gemm([0, 2, 1, *[3] * 6], **o), ValueError, "offsets[2] is 1; offsets must not fall"),
    (lambda **o: gemm([-1, *[3] * 8], **o), ValueError, "offsets[0] is -1"),
    (lambda **o: gemm([*[0] * 8, 2**32], **o), ValueError, "offsets[8] is 4294967296"),
    (lambda **o: gemm([0] * 9, tactic="fastest", **o), ValueError, "tactic is 'fastest'"),
    (lambda **o: numoe.activate(X, X.astype("i4"), **o), TypeError, "up has dtype int32; it must be bfloat16"),
    (lambda **o: numoe.activate(X, X, activation="mish", **o), ValueError, "activation is 'mish'; it must be 'silu'"),
    (lambda **o: numoe.scatter(ROWS, POSITIONS, WEIGHTS, dtype=int, **o), TypeError, "dtype is <class 'int'>; it must"),
    (lambda **o: numoe.scatter(ROWS, IDS.astype("i8"), WEIGHTS, **o), TypeError, "positions has dtype int64"),
    (lambda **o: numoe.quantize(X[0], "bf16", **o), ValueError, "x has shape [256]; it must be [rows, columns] or"),
    (lambda **o: numoe.quantize(X, "fp8", **o), ValueError, "format is 'fp8'; it must be one of 'fp8_block'"),
    (lambda **o: numoe.quantize(X, "bf16", role="bias", **o), ValueError, "role is 'bias'; it must be one of"),
    (lambda **o: small_layer().warmup(-1, **o), ValueError, "max_tokens is -1; it must be at least 0"),
]

OTHERS = [
    (lambda: layer(backend="gpu"), ValueError, "backend is 'gpu'; it must be one of 'auto', 'cuda'"),
    (lambda: layer(backend=["cuda"]), ValueError, "backend is ['cuda']; it must be one of"),
    (lambda: numoe.Recipe(activations="q8_0"), ValueError, "activations is 'q8_0'; it must be one of 'fp8_block'"),
    (lambda: numoe.Recipe(accumulator="fp16"), ValueError, ", or an emulate.Accumulator"),
    (lambda: numoe.quantize(X, "int4"), ValueError, ", or a numoe.Format"),
    (lambda: layer(recipe="fast"), TypeError, "recipe is 'fast'; it must be a Recipe"),
    (
        lambda: experts(numoe.quantize(X, "fp8_block")),
        ValueError,
        "x is quantised as e4m3 with one float32 scale per 128x",
    ),
    (lambda: numoe.Quantized(CODES.astype("f4"), SCALES, "fp8_block"), TypeError, "data has dtype float32; it must be"),
    (lambda: numoe.Quantized(CODES, SCALES[:1], "fp8_block"), ValueError, "scales has shape [1, 2]; it must be [2, 2]"),
    (lambda: numoe.Quantized(CODES, SCALES, "fp8_block", role="activation"), ValueError, "it must be [256, 2]"),
    (lambda: numoe.Quantized(CODES.view("u1"), None, numoe.Format("int4")), TypeError, "uint8; it must be int8"),
    (lambda: numoe.Quantized(CODES, None, "fp8_block"), TypeError, "scales is a NoneType"),
    (lambda: numoe.Quantized(X, SCALES, "bf16"), ValueError, "scales were given, but the format bf16 has none"),
    (lambda: numoe.Quantized(CODES, SCALES, "fp8_block", global_scale=2), ValueError, "global_scale was given"),
    (
        lambda: numoe.Experts(*[zeros(E, I, H)] * 3),
        ValueError,
        "down has shape [8, 128, 256]; it must be [8, 256, 128]",
    ),
    (lambda: numoe.Experts(*[zeros(1, 48, 48)] * 3), ValueError, "gate has I = 48; it must be a positive multiple"),
    (lambda: numoe.Experts(*[zeros(1025, 32, 32)] * 3), ValueError, "gate has 1025 experts; it must have 1 to 1024"),
    (
        lambda: numoe.Experts(*np.zeros((3, 1, 32, 32))),
        TypeError,
        "gate is an array of float64; it must be a Quantized",
    ),
    (lambda: numoe.Experts.from_dense(zeros(E, I, H), zeros(E, H, I), None), ValueError, "up has shape [8, 256, 128]"),
    (
        lambda: numoe.Experts.from_fused(zeros(1, 65, 32), zeros(1, 32, 32)),
        ValueError,
        "gate_up has 65 rows per expert",
    ),
    (
        lambda: numoe.Experts.from_fused(small_layer().experts.up, None, format="bf16"),
        ValueError,
        "format is bf16, but",
    ),
    (lambda: with_router(zeros(H, E)), ValueError, "router_weight has shape [256, 8]; it must be [8, 256]"),
    (lambda: with_router(routing=numoe.Routing(2, groups=3)), ValueError, "groups is 3; it must divide the 8 experts"),
    (lambda: with_router(selection_bias=zeros(1, E)), ValueError, "selection_bias has shape [1, 8]; it must be [8]"),
]


@pytest.mark.parametrize(("call", "error", "message"), BEFORE_ANY_BACKEND, ids=[row[2] for row in BEFORE_ANY_BACKEND])
def test_a_wrong_argument_is_refused_before_a_backend_is_looked_for(call, error, message):
    for backend in ("emulate", "cuda", "interpret"):
        with pytest.raises(error, match=re.escape(message)):
            call(backend=backend)


@pytest.mark.parametrize(("call", "error", "message"), OTHERS, ids=[row[2] for row in OTHERS])
def test_a_wrong_argument_is_refused(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()


def test_scatter_refuses_an_out_among_its_rows():
    both, positions = np.ones((6, 32), np.float32), np.array([[3], [0]], np.int32)
    with pytest.raises(ValueError, match="out shares memory with rows"):
        numoe.scatter(both[:4], positions, np.ones((2, 1)), out=both[3:5], backend="emulate")
    assert (numoe.scatter(both[:4], positions, np.full((2, 1), 2.0), out=both[4:], backend="emulate") == 2).all()
