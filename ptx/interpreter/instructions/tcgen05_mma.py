"""`tcgen05.mma`: one thread's asynchronous product, accumulated in tensor memory."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from emulate.integers import ceil_div
from ptx.interpreter import usage
from ptx.interpreter.block import Read, Run
from ptx.interpreter.decoder import Instruction, instruction
from ptx.interpreter.errors import Fault, Kind
from ptx.interpreter.instructions import fragments
from ptx.interpreter.instructions.descriptors import Descriptor, Reader
from ptx.interpreter.instructions.elements import (
    K_BYTES,
    KINDS,
    NARROW_BITS,
    SCALE_TYPES,
    ProductKind,
    from_words,
    negated,
    scales_in_a_row,
    selected_scales,
)
from ptx.interpreter.instructions.tcgen05 import column_in_lane_0, for_each_thread
from ptx.interpreter.lanes import Lanes
from ptx.interpreter.syntax import Address, Vector
from ptx.interpreter.tensor_memory import ALL_BANDS, BAND, LANES, TensorMemory, lane_and_column
from ptx.interpreter.types import WARP, width

# The types that the codes in an instruction descriptor stand for.
F8F6F4_CODES = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
TYPE_CODES = {
    "f16": {0: "f16", 1: "bf16"},
    "i8": {0: "u8", 1: "s8"},
    "f8f6f4": F8F6F4_CODES,
    "mxf8f6f4": F8F6F4_CODES,
    "mxf4": {1: "e2m1"},
    "mxf4nvf4": {1: "e2m1"},
}
F32_CODE, S32_CODE = 1, 2
QUARTERS = LANES // WARP


@dataclass(frozen=True)
class Factor:
    """What an instruction descriptor says of A or B."""

    rows: int
    type: str
    k_major: bool
    negates: bool
    scale_byte: int


@dataclass(frozen=True)
class ProductDescriptor:
    a: Factor
    b: Factor
    saturates: bool
    scale_type: str

    def modes(self, scaled: bool) -> list[str]:
        modes = [f"M {self.a.rows}, N {self.b.rows}", f"{self.a.type} x {self.b.type}"]
        for name, factor in (("A", self.a), ("B", self.b)):
            modes += [f"{name} negated"] * factor.negates
            modes += [f"{name} scales {self.scale_type} from byte {factor.scale_byte}"] * scaled
        return modes + ["saturating"] * self.saturates


@lru_cache(maxsize=256)
def read_descriptor(bits: int, kind: ProductKind, scale_count: int) -> ProductDescriptor:
    def field(position: int, length: int = 1) -> int:
        return bits >> position & (1 << length) - 1

    def require(rules: dict[str, bool]) -> None:
        for rule, holds in rules.items():
            if not holds:
                raise Fault(Kind.UNDEFINED, f"the instruction descriptor {bits:#x} of .kind::{kind.name} needs {rule}")

    codes, is_integer = TYPE_CODES[kind.name], kind.name == "i8"
    m, n = field(24, 5) << 4, field(17, 6) << 3
    # Those that are reserved, or for sparse or weight-stationary products, or only for other kinds.
    unused = (0, 1, 2, 6, 31, *((13, 14) if is_integer else (3,)), *(() if scale_count else (23, 29, 30)))
    scale_type = SCALE_TYPES[field(23)]
    require(
        {
            f"0 in bits {', '.join(map(str, sorted(unused)))}": not any(map(field, unused)),
            f"type codes among {codes}": field(7, 3) in codes and field(10, 3) in codes,
            f"an M of {'128' if scale_count else '64 or 128'}, not {m}": m == 128 or (m == 64 and not scale_count),
            f"an N that the kind has, not {n}": 8 <= n <= 256 and not (is_integer and n > 32 and n % 16),
            "a D of 32 bits": bool(scale_count) or field(4, 2) == (S32_CODE if is_integer else F32_CODE),
            f"other scales than {scale_count} of {scale_type}": not scale_count
            or (scale_count, scale_type) in kind.scalings,
        }
    )
    a = Factor(m, codes[field(7, 3)], not field(15), bool(field(13)), field(29, 2))
    b = Factor(n, codes[field(10, 3)], not field(16), bool(field(14)), field(4, 2))
    require(
        {
            "A and B of the same 16-bit type": kind.name != "f16" or a.type == b.type,
            "FP6 and FP4 to be K-major": all(each.k_major or each.type not in NARROW_BITS for each in (a, b)),
            "an N that is a multiple of 16 to transpose bytes": b.k_major or width(b.type) > 8 or n % 16 == 0,
        }
    )
    return ProductDescriptor(a, b, bool(field(3)), scale_type)


def bands_of_rows(address: int, m: int, name: str) -> tuple[slice, int]:
    """128 rows fill the lanes. 64 take the first or the second half of each warp's quarter."""
    if m == LANES:
        return ALL_BANDS, column_in_lane_0(address, name)
    lane, column = lane_and_column(address)
    if lane not in (0, BAND):
        raise Fault(Kind.MISALIGNED, f"{name} must start in lane 0 or {BAND} of tensor memory, not in lane {lane}")
    return slice(lane // BAND, None, 2), column


def scale_words(memory: TensorMemory, thread: Lanes, address: int, rows: int, name: str) -> np.ndarray:
    """[quarter, row]. Row r has the word in lane r % 32 and column r // 32, and each quarter has its own copy."""
    column = column_in_lane_0(address, f"the scales of {name}")
    usage.note(memory.block, f"{name} scales at column {column % 4} mod 4")
    bands = ALL_BANDS if rows > BAND else slice(0, None, 2)
    words = memory.load(memory.pipeline(thread), bands, column, ceil_div(rows, WARP))
    return words.reshape(QUARTERS, -1, words.shape[1]).transpose(0, 2, 1).reshape(QUARTERS, -1)[:, :rows]


def read_scales(
    memory: TensorMemory, thread: Lanes, address: int, factor: Factor, name: str, count: int, type_: str
) -> np.ndarray:
    words = scale_words(memory, thread, address, factor.rows, name)
    copies = selected_scales(words.ravel(), factor.scale_byte, count, type_).reshape(len(words), -1, count)
    if np.count_nonzero(copies.view(np.uint8) != copies.view(np.uint8)[0]):
        raise Fault(Kind.UNDEFINED, f"the scales of {name} are not the same in all four quarters of tensor memory")
    return copies[0]


@instruction("tcgen05.mma")
def multiply(ins: Instruction) -> Run:
    kind = KINDS[ins.choice(*KINDS)]
    scale_count = scales_in_a_row(ins, kind, aliases=True) if kind.scalings else 0
    d_address = ins.address("tensor")
    a_is_shared = not (ins.operands and isinstance(ins.operands[0], Address))
    a_source = ins.read("b64") if a_is_shared else ins.address("tensor")
    b_source, descriptor = ins.read("b64"), ins.read("b32")
    scale_addresses = [ins.address("tensor") for _ in range(2 if scale_count else 0)]
    has_mask = not scale_count and bool(ins.operands) and isinstance(ins.operands[0], Vector)
    disabled_lanes = [ins.read("b32", item) for item in ins.vector(4)] if has_mask else []
    adds = ins.read("pred")

    def issue(memory: TensorMemory, thread: Lanes) -> None:
        block, user = memory.block, memory.pipeline(thread)
        reader = Reader(block, thread, memory.pipeline_agent(thread))

        def value(read: Read) -> int:
            return int(read(block, thread)[0])

        def from_shared(source: Read, factor: Factor, name: str) -> np.ndarray:
            at = Descriptor.of_tcgen05(value(source))
            usage.note(block, f"{name} {at.mode(factor.k_major)}")
            return reader.operand(at, factor.rows, factor.k_major, factor.type, kind.packed)

        def a_from_tensor_memory() -> np.ndarray:
            its_bands, its_column = bands_of_rows(value(a_source), product.a.rows, "A")
            if its_bands != bands or not product.a.k_major:
                raise Fault(Kind.UNDEFINED, "in tensor memory, A must lie in the lanes of D and cannot be transposed")
            usage.note(block, "A in tensor memory")
            return from_words(memory.load(user, bands, its_column, K_BYTES // 4), product.a.type, kind.packed)

        if any(map(value, disabled_lanes)):
            raise Fault(Kind.UNDEFINED, "the interpreter does not support disabled output lanes")
        product = read_descriptor(value(descriptor), kind, scale_count)
        bands, column = bands_of_rows(value(d_address), product.a.rows, "D")
        usage.note(
            block, *product.modes(bool(scale_count)), f"D at lane {BAND * bands.start}, column {column % 8} mod 8"
        )
        a = from_shared(a_source, product.a, "A") if a_is_shared else a_from_tensor_memory()
        b = from_shared(b_source, product.b, "B")
        if product.a.negates != product.b.negates:
            a = negated(a, product.a.type)
        scales = [
            read_scales(memory, thread, value(address), factor, name, scale_count, product.scale_type)
            for address, factor, name in zip(scale_addresses, (product.a, product.b), "AB", strict=False)
        ]
        c = memory.load(user, bands, column, len(b)) if value(adds) else np.zeros((len(a), len(b)), np.uint32)
        memory.store(user, bands, column, fragments.multiply(a, b, c, kind.name, product.saturates, *scales))

    return for_each_thread(ins, issue)
