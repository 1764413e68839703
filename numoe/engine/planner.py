"""What is settled once for some weights and one choice of options: the backend, the recipes and the uploads."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from emulate.accumulators import ARCHITECTURES
from emulate.activations import Resolved
from emulate.recipe import Recipe, Recipes, resolve_recipe
from numoe.arrays.place import Located
from numoe.arrays.tensor import Tensor
from numoe.engine import protocol
from numoe.engine.backends import choose_backend
from numoe.engine.call import Call
from numoe.engine.emulated import emulate_backend
from numoe.engine.protocol import Backend, ExpertWeights, Shared
from numoe.quantized import Quantized


class Parts(NamedTuple):
    """What some experts are made of, where their owner keeps it."""

    matrices: tuple[Quantized, Quantized, Quantized]
    activation: Resolved
    biases: tuple[Located | None, ...]
    recipe: Recipe | None = None

    def recipe_under(self, given: Recipe | None) -> Recipe | None:
        """These experts' own recipe, but for the fields that a call gives."""
        if given is None or self.recipe is None:
            return given or self.recipe
        return replace(self.recipe, **{name: value for name, value in vars(given).items() if value is not None})

    @property
    def device(self) -> int | None:
        return self.matrices[0]._place.device

    def features(self) -> set[str]:
        has = {
            protocol.MIXED_FORMATS: len({matrix.format for matrix in self.matrices}) > 1,
            protocol.EXPERT_BIASES: any(self.biases),
        }
        return {feature for feature in has if has[feature]}

    def for_backend(self, backend: Backend, shared: Shared | None = None) -> ExpertWeights:
        gate, up, down = (matrix._as_weights(backend) for matrix in self.matrices)
        gate_bias, up_bias, down_bias = (resident(bias, backend) for bias in self.biases)
        return ExpertWeights(gate, up, down, self.activation, gate_bias, up_bias, down_bias, shared)


class Plan(NamedTuple):
    backend: Backend
    recipes: Recipes
    weights: ExpertWeights


class Planner:
    """For routed experts and perhaps a shared one. `features` are those that the rest of the layer needs."""

    def __init__(
        self,
        routed: Parts,
        shared: Parts | None = None,
        shared_gate: Located | None = None,
        features: Collection[str] = (),
    ) -> None:
        self._routed, self._shared, self._shared_gate = routed, shared, shared_gate
        self._networks = networks = [routed] if shared is None else [routed, shared]
        self._features = set(features).union(*(parts.features() for parts in networks))
        self.formats = [matrix.format for parts in networks for matrix in parts.matrices]
        if len({format.gguf for format in self.formats}) > 1:
            self._features.add(protocol.PARTLY_GGUF)
        self._weights: dict[tuple[object, ...], ExpertWeights] = {}
        self._plans: dict[tuple[object, ...], Plan] = {}

    def plan(self, backend: str, arch: str | None, recipe: Recipe | None, device: int | None) -> Plan:
        """`device` is the GPU that the tokens are on, if any."""
        key = backend, arch, recipe, device
        try:
            return self._plans[key]
        except (KeyError, TypeError):  # An option that cannot be hashed is refused by name below.
            pass
        check_recipe(recipe)
        gemms = [
            (matrix, parts.activation, parts.recipe_under(recipe))
            for parts in self._networks
            for matrix in parts.matrices
        ]
        chosen = choose_for_weights("the experts", gemms, self._features, backend, arch, device)
        gate, up, down, *shared = (resolve_recipe(each, matrix.format, chosen.arch) for matrix, _, each in gemms)
        recipes = Recipes(gate, up, down, Recipes(*shared) if shared else None)
        where = chosen.name, chosen.arch, chosen.device, recipes  # Prepared launches hold for one recipe.
        plan = Plan(chosen, recipes, self._weights.get(where) or self._for_backend(chosen))
        # A download is not kept: the owner may change the GPU's weights.
        if self._routed.device in (None, chosen.device):
            self._weights[where], self._plans[key] = plan.weights, plan
        return plan

    def on_host(self) -> ExpertWeights:
        return self._for_backend(emulate_backend("sm_90"))

    def _for_backend(self, backend: Backend) -> ExpertWeights:
        shared = self._shared and Shared(self._shared.for_backend(backend), resident(self._shared_gate, backend))
        return self._routed.for_backend(backend, shared)


def check_recipe(recipe: Recipe | None) -> None:
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"recipe is {recipe!r}; it must be a Recipe or None")


def resident(array: Located | None, backend: Backend) -> Tensor | None:
    """A bias or a router's rows, where the backend computes."""
    if array is None:
        return None
    place, tensor = array
    return Call(place, backend).take(tensor) if len(tensor.shape) == 1 else Call(place, backend).take_rows(tensor)


def choose_for_weights(
    name: str,
    gemms: Sequence[tuple[Quantized, Resolved, Recipe | None]],
    features: Collection[str],
    backend: str,
    arch: str | None,
    device: int | None,
) -> Backend:
    """The backend for multiplying tokens on `device` by some weights, each listed with its activation and recipe."""
    place = gemms[0][0]._place
    if place.device is not None:
        if device not in (None, place.device):
            raise ValueError(f"the tokens are on GPU {device}; they must be on {place}, with {name}")
        device = place.device

    def refusal(candidate: Backend) -> str | None:
        if candidate.arch not in ARCHITECTURES and not all(weights.format.gguf for weights, *_ in gemms):
            return f"only GGUF types run on {candidate.arch}; other formats need {', '.join(ARCHITECTURES)}"
        reasons = (
            candidate.refusal(
                weights.format, resolve_recipe(recipe, weights.format, candidate.arch), activation, features
            )
            for weights, activation, recipe in gemms
        )
        return next(filter(None, reasons), None)

    return choose_backend(backend, arch, device, refusal)
