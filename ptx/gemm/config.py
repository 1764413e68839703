"""How one kernel runs a GEMM: its tile, its warps' roles and its shared memory. This file needs no CUDA extra."""

from dataclasses import dataclass
from typing import Literal

from emulate.integers import ceil_div, round_up
from ptx.gemm.decoders.packing import SLAB, STRIP_ROWS
from ptx.gemm.spec import GemmSpec
from ptx.instructions.operand_types import SWIZZLE_BYTES
from ptx.static import Static
from ptx.targets import Target

FRAGMENT_ROWS = 16  # Of the M side, in one warp's fragment of sums.
WORD_SCALES = 4  # Byte scales travel in words of neighbours along K.
SCALE_ROW_BITS = 7  # 128 rows of weights share a float scale.
_WARP, _WARPGROUP_WARPS = 32, 4
TILE_ALIGNMENT = 8 * SWIZZLE_BYTES

# Beside its operands, each stage has metadata. These are the offsets in it.
LANDED_BARRIER = 0
FULL_BARRIER = 8
EMPTY_BARRIER = 16
EXPERT = 24
TICKET = 28
TILE = 32
PANEL_SCALES = 48  # The weights' float32 scales.
HEADER_BYTES = 64
PAIR_BYTES = 32  # At the end of the metadata, for the two blocks of a cluster.

Loader = Literal["tma", "cp_async"]


@dataclass(frozen=True)
class TileShape(Static):
    """A stage holds `depth` elements of K, for `rows` tokens and `columns` rows of weights.

    With `swap_ab` the weights are the M side of the product and the tokens its N side, which can be narrow. The other
    kind of tile is called wide. Where weights are decoded, each warpgroup takes `fragments` times 64 of their rows, and
    a tile with fewer tokens takes a narrower instruction, in steps of `row_step`.
    """

    rows: int
    columns: int
    depth: int
    swap_ab: bool
    stages: int = 1
    blocks_per_sm: int = 1
    fragments: int = 1
    row_step: int = 0  # 0 stands for `rows`.
    epilogue_bytes: int = 0  # Of shared memory, for the epilogue's own use.
    by_warp: bool = False  # Whether each warp multiplies what it has decoded by itself, with `mma.sync`.

    def __post_init__(self) -> None:
        object.__setattr__(self, "row_step", self.row_step or self.rows)


@dataclass(frozen=True, kw_only=True)
class WarpRoles(Static):
    """In order: the consumers, the token warps, the weight warp, and then any `helpers` that the mainloop needs."""

    consumers: int
    token_warps: int
    helpers: int = 0
    registers: tuple[int, int] | None = None  # Of a consumer's thread and of any other, if they change hands.

    @property
    def weight_warp(self) -> int:
        return self.consumers + self.token_warps

    @property
    def consumer_threads(self) -> int:
        return _WARP * self.consumers

    @property
    def token_threads(self) -> int:
        return _WARP * self.token_warps

    @property
    def threads(self) -> int:
        """Registers change hands only between whole warpgroups."""
        return _WARP * round_up(self.weight_warp + 1 + self.helpers, _WARPGROUP_WARPS if self.registers else 1)


@dataclass(frozen=True, kw_only=True)
class SharedLayout(Static):
    """Each stage's operands, weights first; then each stage's metadata; then what else the mainloop keeps."""

    stages: int
    weight_bytes: int
    token_bytes: int
    metadata_bytes: int
    token_scales: int = HEADER_BYTES  # These two are offsets in the metadata.
    weight_scales: int = PANEL_SCALES
    tail_bytes: int = 0
    tail_alignment: int = 1

    @property
    def operand_bytes(self) -> int:
        return self.weight_bytes + self.token_bytes

    @property
    def stage_bytes(self) -> int:
        return self.operand_bytes + self.metadata_bytes

    @property
    def first_metadata(self) -> int:
        return self.stages * self.operand_bytes

    @property
    def tail(self) -> int:
        return round_up(self.stages * self.stage_bytes, self.tail_alignment)

    @property
    def total_bytes(self) -> int:
        return self.tail + self.tail_bytes


@dataclass(frozen=True, kw_only=True)
class GemmConfig(Static):
    """Everything that a GEMM's kernel is compiled for, but for its epilogue. `mainloops.configure` makes one."""

    target: Target
    spec: GemmSpec
    shape: TileShape
    mainloop: str
    loader: Loader  # Of the weights.
    warps: WarpRoles
    shared: SharedLayout
    panels: int  # A tile's rows of weights come in panels. In a gated GEMM those are from gate and up in turn.
    permuted: bool  # Whether rows of weights lie in shared memory as `layout.weight_row` says.
    chunk_rows: int  # Tokens are loaded in chunks. One that a short tile does not reach is left as it is.
    async_reads: bool  # Whether the tensor cores read shared memory themselves, and so need a proxy fence.
    maps_tokens: bool = False  # Whether a full tile of tokens in order comes by TMA, which takes less power.
    early_terms: bool = True  # Whether a swap-AB tile has the registers to hold its biases while it sums.
    atom_rows: int = 0  # Of an atom of byte scales: see `layout`.

    @property
    def paired(self) -> bool:
        return self.spec.cluster == 2

    @property
    def decodes_in_registers(self) -> bool:
        return decodes_in_registers(self.spec, self.shape)

    @property
    def decodes_in_place(self) -> bool:
        return decodes_in_place(self.spec, self.shape)

    @property
    def strip_bytes(self) -> int:
        """The room of a strip of packed weights in a stage."""
        assert self.spec.packing is not None
        return self.k_blocks * STRIP_ROWS * (SWIZZLE_BYTES if self.decodes_in_place else self.spec.packing.row_bytes)

    @property
    def stages_results(self) -> bool:
        """Whether plain results leave through shared memory."""
        return self.shape.epilogue_bytes > 0 and self.spec.result != "float32"

    @property
    def panel_columns(self) -> int:
        return ceil_div(self.shape.columns, self.panels)

    @property
    def k_blocks(self) -> int:
        """How many swizzled rows a stage holds for each row of weights."""
        return self.shape.depth // self.spec.k_block

    @property
    def stage_k_bytes(self) -> int:
        """The bytes of each token in a stage. Kernels count K in such bytes."""
        return self.shape.depth * self.spec.token_bits // 8

    @property
    def scale_words(self) -> int:
        """The words of byte scales that a stage holds for each row, where the tensor cores apply them."""
        return scale_words(self.spec, self.shape)

    @property
    def stages_weight_scales(self) -> bool:
        """Whether a stage holds byte scales of its weights."""
        return self.spec.block_scaled and self.shared.weight_scales < self.shared.metadata_bytes

    @property
    def atom_bytes(self) -> int:
        return WORD_SCALES * self.scale_words * self.atom_rows

    def column_tiles(self, columns: int, gated: bool) -> int:
        return ceil_div(ceil_div(columns, self.panel_columns) * (2 if gated else 1), self.panels)


def decodes_in_registers(spec: GemmSpec, shape: TileShape) -> bool:
    return spec.decoded and shape.swap_ab


def decodes_in_place(spec: GemmSpec, shape: TileShape) -> bool:
    """Whether the helpers decode each stage in shared memory."""
    return spec.decoded and not shape.swap_ab


def scale_words(spec: GemmSpec, shape: TileShape) -> int:
    return ceil_div(shape.depth, spec.block * WORD_SCALES) if spec.block_scaled else 0


def token_warps(shape: TileShape) -> int:
    """Eight lanes copy a row, and a warpgroup is enough for any tile."""
    return min(ceil_div(shape.rows, 4), _WARPGROUP_WARPS)


def shared_layout(spec: GemmSpec, shape: TileShape, **fields: int) -> SharedLayout:
    """`fields` are the mainloop's own."""
    weight_bytes = ceil_div(shape.columns * shape.depth * spec.weight_bits, 8)
    if spec.packing and decodes_in_registers(spec, shape):
        weight_bytes = round_up(shape.columns * ceil_div(shape.depth, SLAB) * spec.packing.row_bytes, TILE_ALIGNMENT)
    token_bytes = ceil_div(shape.rows * shape.depth * spec.token_bits, 8)
    return SharedLayout(stages=shape.stages, weight_bytes=weight_bytes, token_bytes=token_bytes, **fields)


def float_scale_bytes(spec: GemmSpec, shape: TileShape) -> int:
    """Room for a float32 for each token and each k-block."""
    return 4 * shape.rows * ceil_div(shape.depth, spec.k_block)


def scale_fields(spec: GemmSpec, shape: TileShape, atom_rows: int, first_atom: int) -> dict[str, int]:
    """For a mainloop that takes byte scales in atoms: the tokens' come first, then the weights'."""
    if not spec.block_scaled:
        return {"metadata_bytes": HEADER_BYTES + spec.token_block_scales * float_scale_bytes(spec, shape)}
    atom_bytes = WORD_SCALES * scale_words(spec, shape) * atom_rows
    weight_scales = first_atom + ceil_div(shape.rows, atom_rows) * atom_bytes
    end = weight_scales + ceil_div(shape.columns, atom_rows) * atom_bytes
    return {"token_scales": first_atom, "weight_scales": weight_scales, "metadata_bytes": end}
