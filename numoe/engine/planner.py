"""What is settled for some weights and one choice of options: the backend, the recipes and the weights' copies."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from emulate.activations import ResolvedActivation
from emulate.architectures import ARCHITECTURES_WITH_RECIPES
from emulate.recipe import Recipe, Recipes, has_recipe, resolve_recipe
from emulate.routing import Routing
from numoe.arrays.copies import tensors_in, watch_for
from numoe.arrays.host import HOST
from numoe.arrays.place import Place
from numoe.arrays.readers import Readers
from numoe.arrays.sources import Source
from numoe.arrays.stored import StoredArray, StoredMatrix
from numoe.arrays.tensor import Encoded, Tensor
from numoe.engine.backends import choose_backend
from numoe.engine.call import memory_of
from numoe.engine.protocol import Backend, ExpertWeights, Plan, Router, Shared
from numoe.engine.repeats import Repeats
from numoe.tactics.table import sums_by_fma


class StoredExperts(NamedTuple):
    """What some experts are made of, where their owner keeps it."""

    matrices: tuple[StoredMatrix, StoredMatrix, StoredMatrix]
    activation: ResolvedActivation
    biases: tuple[StoredArray | None, ...]
    recipe: Recipe | None = None

    @property
    def place(self) -> Place:
        return self.matrices[0].place

    @property
    def arrays(self) -> list[StoredArray]:
        return [*(array for matrix in self.matrices for array in matrix.arrays), *filter(None, self.biases)]

    def recipe_under(self, given: Recipe | None) -> Recipe | None:
        """These experts' own recipe, but for the fields that a call gives."""
        if given is None or self.recipe is None:
            return given or self.recipe
        return replace(self.recipe, **{name: value for name, value in vars(given).items() if value is not None})

    def for_backend(self, backend: Backend, recipes: Recipes, shared: Shared | None = None) -> ExpertWeights:
        gate, up, down = map(weights_for, self.matrices, [backend] * 3, recipes[:3])
        gate_bias, up_bias, down_bias = (placed_for(bias, backend) for bias in self.biases)
        return ExpertWeights(gate, up, down, self.activation, gate_bias, up_bias, down_bias, shared)

    def on_host(self, shared: Shared | None = None) -> ExpertWeights:
        gate, up, down = (matrix.on_host() for matrix in self.matrices)
        gate_bias, up_bias, down_bias = (read_on_host(bias) for bias in self.biases)
        return ExpertWeights(gate, up, down, self.activation, gate_bias, up_bias, down_bias, shared)


class StoredRouter(NamedTuple):
    weight: StoredArray  # [E, H]
    routing: Routing
    selection_bias: StoredArray | None
    bias: StoredArray | None

    @property
    def arrays(self) -> list[StoredArray]:
        return list(filter(None, (self.weight, self.selection_bias, self.bias)))

    def for_backend(self, backend: Backend) -> Router:
        weight = self.weight.on(memory_of(self.weight.place, backend), rows=True)
        return Router(weight, self.routing, placed_for(self.selection_bias, backend), placed_for(self.bias, backend))


class Planner:
    """For routed experts, and perhaps their router and a shared expert."""

    def __init__(
        self,
        routed: StoredExperts,
        router: StoredRouter | None = None,
        shared: StoredExperts | None = None,
        shared_gate: StoredArray | None = None,
    ) -> None:
        self._routed, self._router, self._shared, self._shared_gate = routed, router, shared, shared_gate
        self._networks = [routed] if shared is None else [routed, shared]
        self.formats = [matrix.format for network in self._networks for matrix in network.matrices]
        self.arrays = [array for part in (routed, router, shared) if part for array in part.arrays]
        self.arrays += filter(None, [shared_gate])
        self.sources: list[Source] = list(dict.fromkeys(array.source for array in self.arrays))
        self._choices: dict[tuple[object, ...], tuple[Backend, Recipes]] = {}
        self._by_choice: dict[tuple[Backend, Recipes], Plan] = {}
        self._by_options: dict[tuple[object, ...], Plan] = {}
        self.readers = Readers((routed, router, shared, shared_gate))
        self.repeats = Repeats(self.readers)

    def plan(self, backend: str, arch: str | None, recipe: Recipe | None, device: int | None) -> Plan:
        """For the weights as they are now. `device` is the GPU that the tokens are on, if any."""
        options = backend, arch, recipe, device
        try:
            plan = self._by_options[options]
            if plan.watch is not None and not plan.watch.changed():
                return plan
            choice = self._choices[options]
        except (KeyError, TypeError):  # An option that cannot be hashed is refused by name here.
            choice = self._choices[options] = self._choose(*options)
        plan = self._current(*choice)
        if plan.watch is not None:
            self._by_options[options] = self._by_choice[choice] = plan
        return plan

    def on_host(self) -> ExpertWeights:
        gate = read_on_host(self._shared_gate)
        return self._routed.on_host(self._shared and Shared(self._shared.on_host(), gate))

    def _choose(
        self, backend: str, arch: str | None, recipe: Recipe | None, device: int | None
    ) -> tuple[Backend, Recipes]:
        check_recipe(recipe)
        gemms = [
            (matrix, network.activation, network.recipe_under(recipe))
            for network in self._networks
            for matrix in network.matrices
        ]
        chosen = choose_for_weights("the experts", gemms, backend, arch, device)
        gate, up, down, *shared = (resolve_recipe(each, matrix.format, chosen.arch) for matrix, _, each in gemms)
        return chosen, Recipes(gate, up, down, Recipes(shared[0], shared[1], shared[2]) if shared else None)

    def _current(self, backend: Backend, recipes: Recipes) -> Plan:
        shared = None
        if self._shared is not None and recipes.shared is not None:
            shared = Shared(self._shared.for_backend(backend, recipes.shared), placed_for(self._shared_gate, backend))
        weights = self._routed.for_backend(backend, recipes, shared)
        router = self._router and self._router.for_backend(backend)
        watch = watch_for((weights, router), self.sources, memory_of(self._routed.place, backend))
        old = self._by_choice.get((backend, recipes))
        if old is None or watch is None:
            return Plan(backend, recipes, weights, router, watch)
        if _memory_read((old.weights, old.router)) != _memory_read((weights, router)):  # Else its launches still hold.
            old.weights, old.router, old.launches = weights, router, {}
        old.watch = watch
        return old


def _memory_read(weights: object) -> list[object]:
    return [(tensor[:4], id(tensor.owner)) for tensor in tensors_in(weights)]


def check_recipe(recipe: Recipe | None) -> None:
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"recipe is {recipe!r}; it must be a Recipe or None")


def weights_for(matrix: StoredMatrix, backend: Backend, recipe: Recipe) -> Encoded:
    """A matrix where the backend computes, in the layout that it reads under a resolved recipe."""
    return backend.layout(matrix.format, recipe).of(matrix, memory_of(matrix.place, backend))


def read_on_host(array: StoredArray | None) -> Tensor | None:
    return None if array is None else array.read(HOST)


def placed_for(array: StoredArray | None, backend: Backend) -> Tensor | None:
    """A bias or a router's rows, where the backend computes."""
    return None if array is None else array.on(memory_of(array.place, backend), rows=len(array.shape) > 1)


def choose_for_weights(
    name: str,
    gemms: Sequence[tuple[StoredMatrix, ResolvedActivation, Recipe | None]],
    backend: str,
    arch: str | None,
    device: int | None,
) -> Backend:
    """The backend for multiplying tokens on `device` by some weights, each listed with its activation and recipe."""
    place = gemms[0][0].place
    if place.device is not None:
        if device not in (None, place.device):
            raise ValueError(f"the tokens are on GPU {device}; they must be on {place}, with {name}")
        device = place.device

    def refusal(candidate: Backend) -> str | None:
        if not all(has_recipe(weights.format, candidate.arch) for weights, *_ in gemms):
            others = ", ".join(ARCHITECTURES_WITH_RECIPES)
            return f"only GGUF types run on {candidate.arch}; other formats need {others}"
        by_fma = set()
        for weights, activation, given in gemms:
            recipe = resolve_recipe(given, weights.format, candidate.arch)
            if reason := candidate.refusal(weights.format, recipe, activation):
                return reason
            by_fma.add(sums_by_fma(weights.format, recipe))
        if candidate.name != "emulate" and len(by_fma) > 1:
            return (
                "no kernel takes GGUF types and other formats in one layer; "
                "16-bit weights can be given as 'gguf_bf16' or 'gguf_f16'"
            )
        return None

    return choose_backend(backend, arch, device, refusal)
