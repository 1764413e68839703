"""Seeded random weights and tokens, made on the GPU, and numoe's own call on them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch

import numoe
from emulate.formats import resolve_format
from emulate.integers import ceil_div
from numoe.bench.cases import BenchCase, Shape, draw_ids, weight_formats

BLOCK = 128
# The formats that peers take. Their codes are drawn on the GPU; any other's come from its quantiser.
_CODE_DTYPES = {"fp8_block": torch.float8_e4m3fn, "bf16": torch.bfloat16, "fp16": torch.float16}
_DISTINCT_ROWS = 1021  # A prime, so that no two tiles are alike.
_LARGEST_CODE = 448.0
_CODE_DEVIATION = _LARGEST_CODE / 4  # The largest of a block of normal values is near four deviations.


class ScaledTensor(NamedTuple):
    """Codes and, but for 16-bit types, their block scales."""

    data: torch.Tensor
    scales: torch.Tensor | None = None


class Batch(NamedTuple):
    """What the experts take: tokens in the activations' format, int32 ids and float32 routing weights."""

    x: ScaledTensor
    ids: torch.Tensor
    weights: torch.Tensor


@dataclass(frozen=True, eq=False)
class StackedWeights:
    """A layer's experts, which numoe and every peer read in place."""

    format: str
    gate_up: ScaledTensor  # [E, 2I, H], the gate first.
    down: ScaledTensor  # [E, H, I]
    others: tuple[dict[str, Any], dict[str, Any]] = ({}, {})  # Of each: any global scale and zero points.
    options: dict[str, Any] = field(default_factory=dict)  # Any activation and biases.

    @property
    def result_dtype(self) -> torch.dtype:
        return torch.float16 if self.format == "fp16" else torch.bfloat16

    @cached_property
    def experts(self) -> Any:
        parts = zip((self.gate_up, self.down), weight_formats(self.format), self.others, strict=True)
        gate_up, down = (numoe.Quantized(*tensor, format, **others) for tensor, format, others in parts)
        return numoe.Experts.from_fused(gate_up, down, **self.options)

    @cached_property
    def in_bf16(self) -> "StackedWeights":
        return StackedWeights("bf16", to_bf16(self.gate_up), to_bf16(self.down))


@dataclass(frozen=True, eq=False)
class Inputs:
    """One case's arguments. `tokens` and `router` are set for the whole layer, and `batch` then follows from them."""

    case: BenchCase
    weights: StackedWeights
    batch: Batch
    tokens: torch.Tensor | None = None
    router: torch.Tensor | None = None

    @cached_property
    def host_ids(self) -> np.ndarray:
        return self.batch.ids.cpu().numpy()


def make_weights(shape: Shape, format: str = "fp8_block", *, device: str = "cuda") -> StackedWeights:
    """Experts whose outputs are about as large as their inputs. Make them once for all of a shape's cases."""
    generator = torch.Generator(device).manual_seed(0)
    weights = _matrices(shape, format, generator)
    sizes = {"gate_up_bias": 2 * shape.width, "down_bias": shape.hidden} if shape.biased else {}
    biases = {name: torch.randn(shape.experts, n, generator=generator, device=device) / 8 for name, n in sizes.items()}
    return replace(weights, options={"activation": shape.activation, **biases})


def _matrices(shape: Shape, format: str, generator: torch.Generator) -> StackedWeights:
    gate_up_size = shape.experts, 2 * shape.width, shape.hidden
    down_size = shape.experts, shape.hidden, shape.width
    if format not in _CODE_DTYPES:
        first, last = weight_formats(format)
        gate_up, gate_up_others = _repeated_rows(gate_up_size, first, shape.hidden**-0.5, generator)
        down, down_others = _repeated_rows(down_size, last, shape.width**-0.5, generator)
        return StackedWeights(format, gate_up, down, (gate_up_others, down_others))
    gate_up = _random(gate_up_size, format, shape.hidden**-0.5, generator)
    if gate_up.scales is not None:  # Blocks start anew in up, so there may be one more.
        blocks = math.ceil(shape.width / BLOCK)
        gate_up = gate_up._replace(scales=torch.cat([gate_up.scales[:, :blocks], gate_up.scales[:, -blocks:]], dim=1))
    return StackedWeights(format, gate_up, _random(down_size, format, shape.width**-0.5, generator))


def make_inputs(case: BenchCase, weights: StackedWeights) -> Inputs:
    shape, device = case.shape, weights.down.data.device
    generator = torch.Generator(device).manual_seed(case.tokens)
    normal = partial(torch.randn, generator=generator, device=device)
    if case.whole_layer:
        tokens = normal(case.tokens, shape.hidden).to(weights.result_dtype)
        router = (normal(shape.experts, shape.hidden) * shape.hidden**-0.5).to(weights.result_dtype)
        return Inputs(case, weights, route_and_quantize(tokens, router, shape.top_k, case.token_format), tokens, router)
    if case.token_format in _CODE_DTYPES:
        x = _random((case.tokens, shape.hidden), case.token_format, 1.0, generator)
    else:
        x = quantize_tokens(normal(case.tokens, shape.hidden), case.token_format)
    ids = torch.from_numpy(draw_ids(case)).to(device)
    return Inputs(case, weights, Batch(x, ids, normal(case.tokens, shape.top_k).softmax(dim=1)))


def numoe_call(inputs: Inputs, *, tactic: str | None = None, backend: str = "cuda") -> Callable[[], torch.Tensor]:
    """The call that a case times."""
    case, experts, (x, ids, weights) = inputs.case, inputs.weights.experts, inputs.batch
    if case.whole_layer:
        layer = numoe.MoELayer(inputs.router, numoe.Routing(top_k=case.shape.top_k), experts)
        return partial(layer, inputs.tokens, backend=backend, recipe=case.recipe, tactic=tactic)
    tokens: Any = x.data
    if case.token_format == "fp8_channel":
        tokens = numoe.Quantized(x.data, None, "fp8_channel", role="activation", global_scale=x.scales)
    elif x.scales is not None:
        tokens = numoe.Quantized(*x, case.token_format, role="activation")
    return partial(
        numoe.fused_experts, tokens, experts, ids, weights, backend=backend, recipe=case.recipe, tactic=tactic
    )


def route_and_quantize(tokens: torch.Tensor, router: torch.Tensor, top_k: int, format: str) -> Batch:
    """The front of a whole layer, for peers that have only experts: cuBLAS's logits, then numoe's public stages."""
    if tokens.is_cuda:
        logits = torch.mm(tokens, router.T, out_dtype=torch.float32)
    else:  # The CPU has no 16-bit product with float32 results.
        logits = tokens.float() @ router.float().T
    return Batch(quantize_tokens(tokens, format), *numoe.route(logits, numoe.Routing(top_k=top_k)))


def quantize_tokens(tokens: torch.Tensor, format: str) -> ScaledTensor:
    if not format.startswith("fp8"):
        return ScaledTensor(tokens.to(_CODE_DTYPES.get(format, torch.bfloat16)))
    quantized = numoe.quantize(tokens, format, role="activation")
    return ScaledTensor(quantized.data, quantized.global_scale if quantized.scales is None else quantized.scales)


def to_bf16(operand: ScaledTensor) -> ScaledTensor:
    """The values of tokens [T, H] or of weights [E, N, K]."""
    data, scales = operand
    if scales is None:
        return ScaledTensor(data.to(torch.bfloat16))
    if data.ndim == 2:
        return ScaledTensor((data.float() * scales.repeat_interleave(BLOCK, 1)).to(torch.bfloat16))
    values = torch.empty_like(data, dtype=torch.bfloat16)
    for expert, codes in enumerate(data):
        values[expert] = to_bf16(ScaledTensor(codes, scales[expert].repeat_interleave(BLOCK, 0))).data
    return ScaledTensor(values)


def _random(size: tuple[int, ...], format: str, deviation: float, generator: torch.Generator) -> ScaledTensor:
    """Normal tokens [T, H] or weights [E, N, K]. Scales differ between blocks, so that a misread one shows."""
    device, scaled = generator.device, format == "fp8_block"
    data = torch.empty(size, dtype=_CODE_DTYPES[format], device=device)
    for matrix in data.view(-1, *size[-2:]):  # One at a time, so that no float32 copy of a layer exists.
        values = torch.randn(matrix.shape, generator=generator, device=device)
        matrix.copy_(values.mul_(_CODE_DEVIATION if scaled else deviation).clamp_(-_LARGEST_CODE, _LARGEST_CODE))
    if not scaled:
        return ScaledTensor(data)
    blocks = (size[0], *(ceil_div(length, BLOCK) for length in size[1:]))
    return ScaledTensor(
        data, (torch.rand(blocks, generator=generator, device=device) + 0.5) * (deviation / _CODE_DEVIATION)
    )


def _repeated_rows(
    size: tuple[int, int, int], format: str, deviation: float, generator: torch.Generator
) -> tuple[ScaledTensor, dict[str, Any]]:
    """Normal weights and their other parts. The CPU quantises a few rows, which repeat all through the experts."""
    device, (experts, rows, columns) = generator.device, size
    values = torch.randn(_DISTINCT_ROWS, columns, generator=generator, device=device).cpu() * deviation
    quantized = numoe.quantize(values, format, backend="emulate")

    def repeated(part: torch.Tensor, count: int) -> torch.Tensor:
        chosen = torch.arange(experts * count, device=device) % len(part)
        return part.view(torch.uint8).to(device)[chosen].view(experts, count, -1).view(part.dtype)

    scale_rows = (resolve_format(format).scale_shape(size) or size)[1]
    scales, zero_points = (
        None if part is None else repeated(part, scale_rows) for part in (quantized.scales, quantized.zero_points)
    )
    global_scale = quantized.global_scale
    if global_scale is not None:
        global_scale = repeated(global_scale[:, None], rows) if global_scale.ndim else float(global_scale)
    return ScaledTensor(repeated(quantized.data, rows), scales), {
        "global_scale": global_scale,
        "zero_points": zero_points,
    }
