"""What every backend offers. Arguments are checked before they get here, and live where the backend computes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from emulate.activations import Resolved
from emulate.formats import Format
from emulate.recipe import Recipe, Recipes
from emulate.routing import Routing
from numoe.arrays.tensor import Encoded, Memory, Tensor


@dataclass(frozen=True, eq=False)
class ExpertWeights:
    """A layer's experts on one device. It is made once per device, so a backend can keep its plans in `prepared`."""

    gate: Encoded  # [E, I, H]
    up: Encoded  # [E, I, H]
    down: Encoded  # [E, H, I]
    activation: Resolved
    gate_bias: Tensor | None = None  # float32 [E, I]
    up_bias: Tensor | None = None  # float32 [E, I]
    down_bias: Tensor | None = None  # float32 [E, H]
    shared: "Shared | None" = None
    prepared: dict[Any, Any] = field(default_factory=dict)


class Shared(NamedTuple):
    """The expert that every token takes in a last slot. With it, tokens never come quantised."""

    experts: ExpertWeights  # E is 1.
    gate: Tensor | None  # [1, H], as a row of the router. The slot's weight is its logit's sigmoid, or else 1.


@dataclass(frozen=True, eq=False)
class Router:
    """A layer's router on one device."""

    weight: Tensor  # [E, H]
    routing: Routing
    selection_bias: Tensor | None  # float32 [E]
    bias: Tensor | None = None  # float32 [E]


class Backend(Protocol):
    """The stages of a layer, and the two calls that may fuse them. Results not named `out` come from `memory`."""

    name: str
    arch: str
    device: int | None  # The GPU's ordinal, or None where tensors live on the host.

    def refusal(self, weights: Format, recipe: Recipe, activation: Resolved = "silu") -> str | None:
        """Why this backend cannot compute so with one of a job's matrices, and what it supports; None if it can."""

    def quantize_refusal(self, format: Format) -> str | None:
        """Why this backend cannot quantise to the format; None if it can."""

    def quantize(self, memory: Memory, x: Tensor, format: Format) -> Encoded:
        """x is [rows, columns] or [E, rows, columns]."""

    def arrange(self, memory: Any, weights: Encoded) -> Encoded:
        """Weights that are of no GGUF type, as this backend reads them. If that takes a copy, the caller keeps it."""

    def repack(self, memory: Any, weights: Encoded) -> Encoded:
        """Weights of a GGUF type, from the host, as this backend reads them."""

    def router_logits(self, memory: Memory, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor: ...

    def route(self, memory: Memory, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """int32 ids and float32 weights, both [T, k]."""

    def sort(self, memory: Memory, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
        """offsets [E + 1], the token of each sorted row [T * k] and the row of each slot [T, k]; -1 stands for none."""

    def gather(self, memory: Memory, x: Tensor | Encoded, sources: Tensor, format: Format) -> Encoded:
        """The token of each sorted row, in the format. A row with no token is a quantised row of zeros."""

    def grouped_gemm(
        self,
        memory: Memory,
        a: Encoded,
        b: Encoded,
        offsets: Tensor,
        recipe: Recipe,
        tactic: str | None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """16-bit [rows, N]. `bias` is float32 [E, N]. Rows outside every group are zero."""

    def activate(self, memory: Memory, gate: Tensor, up: Tensor, activation: Resolved, format: Format) -> Encoded: ...

    def scatter(self, memory: Memory, rows: Tensor, positions: Tensor, weights: Tensor, out: Tensor) -> None: ...

    def fused_experts(
        self,
        memory: Memory,
        x: Tensor | Encoded,
        experts: ExpertWeights,
        ids: Tensor,
        weights: Tensor,
        recipe: Recipes,
        tactic: str | None,
        out: Tensor,
    ) -> None: ...

    def layer(
        self,
        memory: Memory,
        x: Tensor,
        router: Router,
        experts: ExpertWeights,
        recipe: Recipes,
        tactic: str | None,
        out: Tensor,
    ) -> None: ...

    def warmup(self, router: Router | None, experts: ExpertWeights, recipe: Recipes, max_tokens: int) -> None:
        """Compiles and loads every kernel that a call with up to `max_tokens` tokens of any dtype may launch."""
