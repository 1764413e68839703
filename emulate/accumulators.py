"""How products are summed, as data: each tensor core's arithmetic, and any that a user makes up."""

from dataclasses import dataclass

from emulate.checks import flag, integer, one_of

FP8 = frozenset({"e4m3", "e5m2"})
F8F6F4 = FP8 | {"e3m2", "e2m3", "e2m1"}
FP4_GROUP = 16


@dataclass(frozen=True, kw_only=True)
class Accumulator:
    """One step of a sum: it adds some exact products to the running value. The defaults are a float32 FMA.

    products: how many a step takes.
    alignment_bits: each term is cut toward zero to this many bits below the largest exponent; None cuts nothing.
    floor: the least that this largest exponent can be.
    exponent_bits, fraction_bits: the IEEE-style float that a step's result is rounded to.
    rounding: "nearest" (ties to even) or "toward_zero". Either overflows to infinity.
    via_fp16: FP8 as sm_90's mma.sync takes it. Operands become fp16. Each 2 * products of them are summed from zero,
        even pairs of columns first, and join the running value by a float32 addition.
    block_scaled: the step applies the operands' block scales itself. They join each product before it is cut.
    grouped: block-scaled FP4. Each 16 products are summed exactly and scaled, and are then one term, which is aligned
        by the exponents of its two scales alone.
    """

    products: int = 1
    alignment_bits: int | None = None
    floor: int = -133
    exponent_bits: int = 8
    fraction_bits: int = 23
    rounding: str = "nearest"
    via_fp16: bool = False
    block_scaled: bool = False
    grouped: bool = False

    def __post_init__(self) -> None:
        ranges = {"products": (1, 256), "floor": (-252, 127), "exponent_bits": (2, 8), "fraction_bits": (1, 23)}
        if self.alignment_bits is not None:
            ranges["alignment_bits"] = (1, 36 if self.grouped else 42)  # A step's sum is then exact in float64.
        for name, (lowest, highest) in ranges.items():
            object.__setattr__(self, name, integer(name, getattr(self, name), lowest, highest))
        for name in ("via_fp16", "block_scaled", "grouped"):
            object.__setattr__(self, name, flag(name, getattr(self, name)))
        one_of("rounding", self.rounding, ("nearest", "toward_zero"))
        if self.alignment_bits is None and self.products != 1:
            raise ValueError(f"a step of {self.products} products needs alignment_bits, such as a tensor core's 25")
        if self.via_fp16 and self.products % 2:
            raise ValueError(f"via_fp16 takes columns in pairs, so products must be even; it is {self.products}")
        if self.block_scaled and (self.via_fp16 or self.alignment_bits is None):
            raise ValueError("block_scaled needs alignment_bits, and cannot go with via_fp16")
        if self.grouped and (not self.block_scaled or self.products % FP4_GROUP):
            raise ValueError(f"grouped needs block_scaled, and products to be a multiple of {FP4_GROUP}")

    @property
    def scale_span(self) -> int:
        """How many products of a block-scaled step must share their scales."""
        return FP4_GROUP if self.grouped else self.products

    def scale_refusal(self, element: str, scale: str | None, width: int | None) -> str | None:
        """Why a block-scaled step cannot take an operand with a scale every `width` of K; None if it can."""
        elements, scales = ({"e2m1"}, ("e8m0", "e4m3")) if self.grouped else (F8F6F4, ("e8m0",))
        if element in elements and scale in scales and width and width % self.scale_span == 0:
            return None
        came = f"{element} with one {scale} scale per {width}" if scale else f"{element} without scales"
        return (
            f"the accumulator '{self}' takes {', '.join(sorted(elements))} with one {' or '.join(scales)} scale per "
            f"multiple of {self.scale_span}, not {came}"
        )

    @property
    def min_exponent(self) -> int:
        return 2 - (1 << (self.exponent_bits - 1))

    def __str__(self) -> str:
        return _NAMES.get(self) or self.describe()

    def describe(self) -> str:
        kept = f"e{self.exponent_bits}m{self.fraction_bits}".replace("e8m23", "float32")
        rounded = f"rounded {'to nearest' if self.rounding == 'nearest' else 'toward zero'} in {kept}"
        if self.alignment_bits is None:
            return f"FMAs in order of K, {rounded}"
        terms = f"{self.products} {'block-scaled ' * self.block_scaled}products"
        if self.grouped:
            terms = f"{self.products // FP4_GROUP} block-scaled groups of {FP4_GROUP} products"
        steps = f"steps of {terms} aligned to {self.alignment_bits} bits, {rounded}"
        return f"pairs of fp16 {steps}, then added in float32" if self.via_fp16 else steps


ACCUMULATORS = {
    "wgmma_fp8": Accumulator(products=32, alignment_bits=13, fraction_bits=13, rounding="toward_zero"),
    "mma_fp8_sm89": Accumulator(products=16, alignment_bits=13, fraction_bits=13, rounding="toward_zero", floor=-132),
    "mma_fp8_sm90": Accumulator(products=16, alignment_bits=25, rounding="toward_zero", via_fp16=True),
    "f16": Accumulator(products=16, alignment_bits=25, rounding="toward_zero"),
    "f16_sm80": Accumulator(products=8, alignment_bits=24, rounding="toward_zero", floor=-132),
    "f8f6f4": Accumulator(products=32, alignment_bits=25, rounding="toward_zero"),
    "mxf8f6f4": Accumulator(products=32, alignment_bits=25, rounding="toward_zero", block_scaled=True),
    "mxf4": Accumulator(
        products=64, alignment_bits=35, floor=-139, rounding="toward_zero", block_scaled=True, grouped=True
    ),
    "fma": Accumulator(),
}
_NAMES = {accumulator: name for name, accumulator in ACCUMULATORS.items()}
ACCUMULATORS["mxf4nvf4"] = ACCUMULATORS["mxf4"]  # PTX has two kinds for the one arithmetic.
FLOAT32_FMA = ACCUMULATORS["fma"]


def resolve_accumulator(accumulator: str | Accumulator) -> Accumulator:
    if isinstance(accumulator, Accumulator):
        return accumulator
    one_of("accumulator", accumulator, ACCUMULATORS, otherwise="an emulate.Accumulator")
    return ACCUMULATORS[accumulator]
