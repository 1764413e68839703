"""A GEMM as data: what it multiplies, whatever the tile or the GPU. This file needs no CUDA extra."""

from dataclasses import dataclass, replace
from typing import Literal

from emulate.formats.elements import element_named
from emulate.recipe import GemmArithmetic, Scaling
from ptx.gemm.decoders.packing import SLAB, Packing, packing_for
from ptx.instructions.operand_types import SWIZZLE_BYTES, OperandTypes

_MX_BLOCK = 32  # A wider block of byte scales is read as several of these.


@dataclass(frozen=True, kw_only=True)
class GemmSpec:
    """For each group, tokens [M, K] times its weights [N, K] transposed.

    tokens, weights: the elements, as they are stored. `packed` weights have several codes in a byte.
    scaling, scale, block: how block scales enter, their type, and how much of K the kernel gives each.
    packing: how weights lie in memory if they are decoded. `weights` is then what they are decoded to.
    promoted: whether each k-block's sum starts from zero, and is scaled and added to a float32 total.
    token_block_scales: whether the tokens have a float32 scale for each k-block.
    token_global_scales: whether the epilogue multiplies by a scale for each token, and by the weights' own.
    weight_global_scales: whether it does so by the weights' alone. Swapped tiles of plain codes need not be told.
    result: the dtype that sums are rounded to.
    ragged: the axis that the groups cut. For "K", each group gives a whole [M, N], as a weight's gradient does.
    weight_major: "K", or "MN" for weights that are dense along N. Two such matrices follow each other along K.
    split_k: if not 0, each group is all the rows and sums the next so many of K.
    cluster: how many blocks share their loads.
    """

    tokens: str
    weights: str
    packed: bool = False
    scaling: Scaling = Scaling.NONE
    scale: str | None = None
    block: int = 0
    packing: Packing | None = None
    promoted: bool = False
    token_block_scales: bool = False
    token_global_scales: bool = False
    weight_global_scales: bool = False
    result: str = "bfloat16"
    ragged: Literal["M", "K"] = "M"
    weight_major: Literal["K", "MN"] = "K"
    split_k: int = 0
    cluster: int = 1

    @classmethod
    def of(cls, arithmetic: GemmArithmetic) -> "GemmSpec":
        """The forward pass's."""
        weights = arithmetic.weights
        spec = cls(
            tokens=arithmetic.activation_element,
            weights=arithmetic.weight_element,
            scaling=arithmetic.scaling,
            promoted=bool(arithmetic.intervals),
            token_block_scales=arithmetic.activations.scale == "float32",
            token_global_scales=arithmetic.activations.global_scale is not None,
            result=arithmetic.result_dtype.name,
        )
        if arithmetic.decoded_to:
            packing = packing_for(weights, arithmetic.decoded_to)
            # Decoding to E4M3 takes a power of two out of each row's scales.
            is_scaled = weights.global_scale is not None or arithmetic.decoded_to == "e4m3"
            return replace(spec, packing=packing, weight_global_scales=is_scaled)
        block = weights.block[1] if weights.block else 0
        block = block if arithmetic.scaling is Scaling.PROMOTED else min(block, _MX_BLOCK)
        return replace(spec, packed=weights.codes_per_byte > 1, scale=weights.scale, block=block)

    @property
    def token_major(self) -> Literal["K", "MN"]:
        """A token is dense, and lies across the ragged axis."""
        return "K" if self.ragged == "M" else "MN"

    @property
    def weight_block_scales(self) -> bool:
        """Whether the weights have a float32 scale for each k-block and 128 rows."""
        return self.scaling is Scaling.PROMOTED

    @property
    def decoded(self) -> bool:
        return self.packing is not None

    @property
    def block_scaled(self) -> bool:
        return self.scaling is Scaling.IN_STEP

    @property
    def on_plain_tensor_cores(self) -> bool:
        """Whether the codes go to the tensor cores as they are, with scales in a form that the frame knows."""
        if self.block_scaled:
            return self.tokens in ("e4m3", "e2m1") and self.weights in (self.tokens, "e2m1")
        if self.decoded or self.tokens != self.weights:
            return False
        if self.promoted:
            return self.tokens == "e4m3" and (self.scale, self.block) in (("float32", self.k_block), (None, 0))
        return self.tokens in ("bf16", "fp16")

    @property
    def token_bits(self) -> int:
        return element_named(self.tokens).bits

    @property
    def padded(self) -> bool:
        """Whether packed weights meet FP8 tokens, and so take a byte each in shared memory."""
        return self.packed and self.token_bits == 8

    @property
    def weight_bits(self) -> int:
        """In shared memory."""
        bits = element_named(self.weights).bits
        return bits if self.packed and not self.padded else max(bits, 8)

    @property
    def k_block(self) -> int:
        """The elements of K in one swizzled row of weights, or in one slab of packed ones."""
        return SLAB if self.decoded else 8 * SWIZZLE_BYTES // self.weight_bits

    def operand_types(self, swap_ab: bool) -> OperandTypes:
        """What the tensor cores multiply. Tokens are A unless `swap_ab`."""
        a, b = (self.weights, self.tokens) if swap_ab else (self.tokens, self.weights)
        return OperandTypes(a, b, self.scale, self.block) if self.block_scaled else OperandTypes(a, b)
