"""A layer's experts, and the call that runs them on routed tokens."""

from functools import partial
from typing import Any

from emulate.activations import Activation, resolve_activation
from emulate.checks import integer
from emulate.formats import Format, resolve_formats, stored_forms
from emulate.recipe import Recipe, decodes
from numoe.arrays import checks
from numoe.arrays.place import Located, Place
from numoe.arrays.tensor import BFLOAT16, Tensor, half
from numoe.engine.backends import check_device, check_tactic
from numoe.engine.call import Call, check_out
from numoe.engine.planner import Parts, Planner, check_recipe
from numoe.quantized import Quantized, check_quantized, check_tokens, quantize, quantize_tensor, take_tokens

Formats = str | Format | tuple[str | Format, str | Format, str | Format]  # One for all, or gate's, up's and down's.
_FLOATS = [Format(name) for name in ("bf16", "fp16", "fp32")]


class Experts:
    """E gated feed-forward networks: `gate` and `up` are [E, I, H] and `down` is [E, H, I].

    Each is a `Quantized` in a format of its own, or a bfloat16 or float16 array. Weights on a GPU are used in place;
    those on the host are uploaded once to each GPU that runs them. The biases are [E, I], [E, I] and [E, H].
    `recipe` is the default for calls on them; the fields that a call's own recipe gives win over it.
    """

    def __init__(
        self,
        gate: Any,
        up: Any,
        down: Any,
        *,
        activation: Activation = "silu",
        gate_bias: Any = None,
        up_bias: Any = None,
        down_bias: Any = None,
        recipe: Recipe | None = None,
    ) -> None:
        check_recipe(recipe)
        self._gate = check_quantized("gate", gate, ("E", "I", "H"))
        count, width, hidden = self._gate.shape
        _check_sizes("gate", count, width, hidden)
        self._up = check_quantized("up", up, (count, width, hidden))
        self._down = check_quantized("down", down, (count, hidden, width))
        self._device = self._gate._place.device
        for name, matrix in (("up", self._up), ("down", self._down)):
            if matrix._place.device != self._device:
                raise ValueError(f"{name} is on {matrix._place}; it must be on {self._gate._place}, with gate")
        biases = tuple(
            check_bias(name, bias, (count, size), self._gate._place)
            for name, bias, size in (
                ("gate_bias", gate_bias, width),
                ("up_bias", up_bias, width),
                ("down_bias", down_bias, hidden),
            )
        )
        self._activation, self._row_shape = activation, ("T", hidden)
        self._parts = Parts((self._gate, self._up, self._down), resolve_activation(activation), biases, recipe)
        self._planner = Planner(self._parts)
        self._plan = self._planner.plan

    @classmethod
    def from_dense(
        cls,
        gate: Any,
        up: Any,
        down: Any,
        *,
        format: Formats = "fp8_block",
        activation: Activation = "silu",
        gate_bias: Any = None,
        up_bias: Any = None,
        down_bias: Any = None,
        recipe: Recipe | None = None,
        backend: str = "auto",
        arch: str | None = None,
    ) -> "Experts":
        """Quantises three float arrays. Arrays that have their format's type already are used as they are."""
        formats = resolve_formats(format)
        first = checks.check_floats("gate", gate, ("E", "I", "H"))
        count, width, hidden = first[1].shape
        _check_sizes("gate", count, width, hidden)
        second = checks.check_floats("up", up, (count, width, hidden), first[0])
        third = checks.check_floats("down", down, (count, hidden, width), first[0])
        matrices = [
            quantize_tensor(*located, wanted, backend, arch)
            for located, wanted in zip((first, second, third), formats, strict=True)
        ]
        biases = {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias}
        return cls(*matrices, activation=activation, recipe=recipe, **biases)

    @classmethod
    def from_fused(
        cls,
        gate_up: Any,
        down: Any,
        *,
        gate_first: bool = True,
        format: Formats | None = None,
        activation: Activation = "silu",
        gate_up_bias: Any = None,
        down_bias: Any = None,
        recipe: Recipe | None = None,
        backend: str = "auto",
        arch: str | None = None,
    ) -> "Experts":
        """Takes gate and up as the halves of one [E, 2I, H] tensor, without a copy; likewise their bias [E, 2I].

        With `format`, float arrays are quantised, and scale blocks start anew in each half.
        """
        quantizing = format is not None and not isinstance(gate_up, Quantized)
        if quantizing:
            place, fused = checks.check_floats("gate_up", gate_up, ("E", "2I", "H"))
            count, rows, hidden = fused.shape
        else:
            gate_up = check_quantized("gate_up", gate_up, ("E", "2I", "H"), fused=True)
            place, (count, rows, hidden) = gate_up._place, gate_up.shape
        if rows % 2:
            raise ValueError(f"gate_up has {rows} rows per expert; it must have an even number, 2I")
        _check_sizes("gate_up", count, rows // 2, hidden)
        order = (0, 1) if gate_first else (1, 0)
        options = {"activation": activation, "down_bias": down_bias, "recipe": recipe}
        if bias := check_bias("gate_up_bias", gate_up_bias, (count, rows), place):
            options["gate_bias"], options["up_bias"] = (bias[0].wrap(half(bias[1], index)) for index in order)
        if quantizing:
            gate, up = (place.wrap(half(fused, index)) for index in order)
            assert format is not None
            return cls.from_dense(gate, up, down, format=format, backend=backend, arch=arch, **options)
        if format is not None:
            gate_format, up_format, down_format = resolve_formats(format)
            _check_format("gate_up", gate_up, gate_format)
            _check_format("gate_up", gate_up, up_format)
            if not isinstance(down, Quantized):
                located = checks.check_floats("down", down, (count, hidden, rows // 2), place)
                down = quantize_tensor(*located, down_format, backend, arch)
            _check_format("down", down, down_format)
        halves = gate_up._halves("gate_up")
        return cls(halves[order[0]], halves[order[1]], down, **options)

    @property
    def gate(self) -> Quantized:
        return self._gate

    @property
    def up(self) -> Quantized:
        return self._up

    @property
    def down(self) -> Quantized:
        return self._down

    @property
    def activation(self) -> Activation:
        return self._activation

    @property
    def recipe(self) -> Recipe | None:
        return self._parts.recipe

    @property
    def gate_bias(self) -> Any:
        return as_array(self._parts.biases[0])

    @property
    def up_bias(self) -> Any:
        return as_array(self._parts.biases[1])

    @property
    def down_bias(self) -> Any:
        return as_array(self._parts.biases[2])

    def warmup(
        self,
        max_tokens: int,
        *,
        device: int | None = None,
        backend: str = "auto",
        arch: str | None = None,
        recipe: Recipe | None = None,
    ) -> None:
        """Uploads the weights and compiles every kernel that `fused_experts` needs for up to `max_tokens` tokens."""
        max_tokens = integer("max_tokens", max_tokens, 0)
        check_device(device)
        plan = self._plan(backend, arch, recipe, device)
        plan.backend.warmup(None, plan.weights, plan.recipes, max_tokens)

    def _in_format(self, format: Formats, backend: str, arch: str | None) -> "Experts":
        """The same experts with their values quantised anew. A matrix that has its format already is kept."""
        matrices = [
            old
            if old.format == new
            else quantize(old.data if old.format in _FLOATS else old.dequantize(), new, backend=backend, arch=arch)
            for old, new in zip(self._parts.matrices, resolve_formats(format), strict=True)
        ]
        return Experts(
            *matrices, activation=self._parts.activation, recipe=self._recipe_for(matrices), **self._biases()
        )

    def _recipe_for(self, matrices: list[Quantized]) -> Recipe | None:
        """A recipe is written for its formats. Only "quantise no activations" carries over, where weights decode."""
        recipe = self.recipe
        changed = [new.format for old, new in zip(self._parts.matrices, matrices, strict=True) if new is not old]
        if recipe is None or not changed:
            return recipe
        return recipe if recipe.activations and all(decodes(recipe.activations, new) for new in changed) else None

    def _format_name(self) -> str:
        names = [str(matrix.format) for matrix in self._parts.matrices]
        return names[0] if len(set(names)) == 1 else f"({', '.join(names)})"

    def _biases(self) -> dict[str, Any]:
        return {"gate_bias": self.gate_bias, "up_bias": self.up_bias, "down_bias": self.down_bias}

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Experts, activation=self._activation, recipe=self.recipe, **self._biases()), self._parts.matrices

    def __repr__(self) -> str:
        count, width, hidden = self._gate.shape
        return f"<Experts {self._format_name()} E={count} H={hidden} I={width} on {self._gate._place}>"


def fused_experts(
    x: Any,
    experts: Experts,
    ids: Any,
    weights: Any,
    *,
    out: Any = None,
    backend: str = "auto",
    arch: str | None = None,
    recipe: Recipe | None = None,
    tactic: str | None = None,
) -> Any:
    """For each token of x [T, H], the sum over its k slots of `weights` times the output of the expert `ids`.

    A slot whose id is no expert's adds nothing. The result has x's dtype, or is bfloat16 if x is a `Quantized`.
    """
    checks.check_instance("experts", experts, Experts)
    home, rows, tokens = check_tokens("x", x, experts._row_shape)
    _, ids_tensor = checks.check_array("ids", ids, checks.INTEGERS, (tokens, "k"), home)
    checks.check_slots("ids", ids_tensor.shape)
    _, weights_tensor = checks.check_floats("weights", weights, ids_tensor.shape, home)
    shape, dtype = rows.shape, rows.dtype if isinstance(rows, Tensor) else BFLOAT16
    target = None if out is None else check_out(out, shape, dtype, home)
    if tactic is not None:
        check_tactic(tactic)

    chosen, recipes, resident = experts._plan(backend, arch, recipe, home.device)
    call = Call(home, chosen)
    if not isinstance(rows, Tensor) and recipes.gate.activations != recipes.up.activations:
        raise ValueError(
            f"x is quantised, but gate takes tokens in {recipes.gate.activations} and up in {recipes.up.activations}; "
            "pass it as floats, or ask for one format with recipe=Recipe(activations=...)"
        )
    rows = take_tokens(call, "x", rows, recipes.gate.activations)
    output = call.output(shape, dtype, target)
    if not call.in_place:
        ids_tensor, weights_tensor = call.take(ids_tensor), call.take(weights_tensor)
    chosen.fused_experts(call.memory, rows, resident, ids_tensor, weights_tensor, recipes, tactic, output)
    return call.finish(output, target, out)


def check_bias(name: str, bias: Any, shape: tuple[int, ...], beside: Place) -> Located | None:
    """An optional array that is kept as float32."""
    if bias is None:
        return None
    place, tensor = checks.check_float32(name, bias, shape, beside)
    return place, place.keep(tensor)


def as_array(located: Located | None) -> Any:
    return None if located is None else located[0].wrap(located[1])


def _check_format(name: str, matrix: Quantized, wanted: Format) -> None:
    if matrix.format not in stored_forms(wanted):
        raise ValueError(f"format is {wanted}, but {name} is {matrix.format} already; dequantise it first")


def _check_sizes(name: str, count: int, width: int, hidden: int) -> None:
    checks.check_expert_count(name, count)
    checks.check_width(name, "I", width)
    checks.check_width(name, "H", hidden)
