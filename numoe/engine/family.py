"""What the forward pass asks of a family of GEMM kernels, such as those on tensor cores."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from emulate.formats import Format
from emulate.recipe import Recipe, Recipes
from numoe.arrays.tensor import Encoded, Tensor
from numoe.engine.layouts import WeightLayout
from numoe.engine.protocol import ExpertWeights
from numoe.ops.arguments import NO_INDICES
from numoe.ops.gemm import Projection
from numoe.ops.program import Program
from numoe.ops.scatter import scatter
from numoe.ops.slots import SharedOutput
from ptx.device import Device
from ptx.gemm.arguments import Groups, Indices

Inputs = dict[Format, Encoded]  # The tokens, for each format that a GEMM takes them in.


class SlotRows(NamedTuple):
    """The rows of the GEMMs: which token each is, and which expert it meets. Unless sorted, row s is slot s."""

    groups: Groups
    slots: Indices = NO_INDICES  # Each slot's row if they are sorted, and else its expert. The shared expert has none.
    sources: Tensor | None = None  # Each sorted row's token.
    counters: Iterator[Any] = iter(())  # Pointers to zeros, each good for one launch.


class KernelFamily(ABC):
    """An instance adds the launches of one set of experts to a program, with the tactics that it has chosen."""

    takes_counters: ClassVar[bool]  # Whether its blocks take tiles from counters, which the sort clears.

    def __init__(
        self, program: Program, experts: ExpertWeights, recipes: Recipes, tokens: int, top_k: int, tactic: str | None
    ) -> None:
        self.program = program
        self.experts = experts
        self.recipes = recipes
        self.gate = Projection(experts.gate, experts.gate_bias)
        self.up = Projection(experts.up, experts.up_bias)
        self.down = Projection(experts.down, experts.down_bias)
        self.sorts = self.choose_tactics(tokens, top_k, tactic)

    @staticmethod
    @abstractmethod
    def layout(device: Device, weights: Format, recipe: Recipe) -> WeightLayout:
        """The one in which the kernels for this GEMM read its weights."""

    @staticmethod
    @abstractmethod
    def tactic_names(arch: str, experts: ExpertWeights, recipes: Recipes) -> list[str]:
        """Those that can run these experts, a shared one aside."""

    @staticmethod
    @abstractmethod
    def take_tokens(program: Program, x: Tensor | Encoded, format: Format) -> Encoded:
        """As the kernels read activations of this format."""

    @staticmethod
    @abstractmethod
    def grouped_gemm(
        program: Program,
        x: Encoded,
        matrix: Projection,
        groups: Groups,
        recipe: Recipe,
        tactic: str | None,
        out: Tensor,
    ) -> None:
        """One product on its own, of rows that `take_tokens` gave."""

    @abstractmethod
    def choose_tactics(self, tokens: int, top_k: int, forced: str | None) -> bool:
        """Returns whether they need the slots sorted."""

    @abstractmethod
    def hidden(self, inputs: Inputs, rows: SlotRows) -> Encoded:
        """The activation of each row's products with gate and up."""

    @abstractmethod
    def outputs(self, hidden: Encoded, rows: SlotRows) -> Tensor:
        """Each row's product with down."""

    def weighted_sum(self, hidden: Encoded, rows: SlotRows, weights: Tensor, shared: SharedOutput, out: Tensor) -> None:
        """Of each token's outputs."""
        outputs = self.outputs(hidden, rows)
        scatter(self.program, outputs, rows.slots, weights, out, shared, by_slot=rows.sources is None)
