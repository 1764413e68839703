"""A backward pass that the user asks for, on any kind of array. It runs the forward pass again for gate and up."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any

from emulate.checks import one_of
from emulate.layer.backward import LogitGradients
from numoe.arrays.composites import Composite
from numoe.arrays.tensor import FLOAT32, Tensor
from numoe.engine.gradients import through_logits
from numoe.engine.planner import Planner
from numoe.engine.routing import RoutingFunction, route_tokens
from numoe.engine.stored_layer import StoredExperts
from numoe.training.passes import OF_A_NETWORK, Options, Passes


@dataclass(frozen=True, eq=False)
class Gradients(Composite):
    """Each is shaped like its dequantised tensor, or is None if there is no such tensor or it was not asked for.

    `x` has the tokens' dtype, and the others are float32. `shared` holds the shared expert's as `Gradients`.
    """

    x: Any = None
    weights: Any = None
    gate: Any = None
    up: Any = None
    down: Any = None
    gate_bias: Any = None
    up_bias: Any = None
    down_bias: Any = None
    router_weight: Any = None
    router_bias: Any = None
    shared: "Gradients | None" = None
    shared_gate: Any = None

    def taken_apart(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return Gradients, tuple(getattr(self, name) for name in NAMES)


NAMES = tuple(field.name for field in fields(Gradients))
_THROUGH_ROUTER = frozenset({"x", "router_weight", "router_bias"})
Only = str | Iterable[str] | None


def experts_gradients(
    dy: Any, x: Any, planner: Planner, ids: Any, weights: Any, only: Only, options: Options
) -> Gradients:
    passes = Passes(planner, x, options)
    return _wrapped(passes, _through_experts(passes, planner, dy, *passes.take_slots(ids, weights), _wanted(only)))


def layer_gradients(
    dy: Any, x: Any, planner: Planner, function: RoutingFunction | None, replayed: Any, only: Only, options: Options
) -> Gradients:
    wanted, passes = _wanted(only), Passes(planner, x, options)
    call, router, through_router = passes.call, passes.plan().router, bool(wanted & _THROUGH_ROUTER)
    assert router is not None
    if function is not None and through_router:
        raise ValueError(
            "the layer has a routing function, which only torch can differentiate; call loss.backward(), "
            "or leave x and the router's out with only="
        )
    logits, ids, weights = route_tokens(call, passes.x, router, function, replayed)
    found = _through_experts(passes, planner, dy, ids, weights, wanted | {"weights"} if through_router else wanted)
    if through_router:
        backend, memory = call.backend, call.memory
        by_logit = backend.route_backward(memory, call.take(found["weights"]), logits, router.routing, ids)
        shapes = {"router_weight": router.weight.shape, "router_bias": router.bias and router.bias.shape}
        found |= {name: call.home.empty(shape, FLOAT32) for name, shape in shapes.items() if shape and name in wanted}
        by_x = call.home.empty(passes.x.shape, passes.x.dtype) if "x" in wanted else None
        out = LogitGradients(by_x, found.get("router_weight"), found.get("router_bias"))
        through_logits(call, by_logit, passes.x, router.weight, out)
        if by_x is not None:  # As autograd adds them.
            total = memory.empty(by_x.shape, by_x.dtype)
            backend.add(memory, [call.take(found["x"]), call.take(by_x)], total)
            found["x"] = call.bring_home(total)
    return _wrapped(passes, {name: gradient for name, gradient in found.items() if name in wanted})


def _wanted(only: Only) -> frozenset[str]:
    if only is not None and not isinstance(only, Iterable):
        raise TypeError(f"only is {only!r}; it must be the name of a gradient, or several")
    names = NAMES if only is None else [only] if isinstance(only, str) else list(only)
    for name in names:
        one_of("a name in only", name, NAMES)
    return frozenset(names)


def _through_experts(
    passes: Passes, planner: Planner, dy: Any, ids: Tensor, weights: Tensor, wanted: frozenset[str]
) -> dict[str, Any]:
    home, by_y = passes.call.home, passes.take_gradient(dy)
    shapes = {"x": passes.x.shape, "weights": ids.shape, **_shapes_of(planner.routed)}
    shapes |= {"shared_gate": planner.shared_gate.shape} if planner.shared_gate else {}
    found: dict[str, Any] = {
        name: home.empty(shape, passes.x.dtype if name == "x" else FLOAT32)
        for name, shape in shapes.items()
        if name in wanted
    }
    if planner.shared and "shared" in wanted:
        found["shared"] = {name: home.empty(shape, FLOAT32) for name, shape in _shapes_of(planner.shared).items()}
    out = *map(found.get, ("x", "weights", *OF_A_NETWORK)), *map(found.get("shared", {}).get, OF_A_NETWORK)
    passes.backward(by_y, ids, weights, passes.forward(ids, weights)[1], (*out, found.get("shared_gate")))
    if gate := found.get("shared_gate"):
        found["shared_gate"] = gate._replace(shape=gate.shape[1:], strides=gate.strides[1:])
    return found


def _shapes_of(experts: StoredExperts) -> dict[str, tuple[int, ...]]:
    gate, *others = experts.matrices
    parts: tuple[Any, ...] = gate if experts.has_gate else None, *others, *experts.biases
    return {name: part.shape for name, part in zip(OF_A_NETWORK, parts, strict=True) if part is not None}


def _wrapped(passes: Passes, found: dict[str, Any]) -> Gradients:
    wrap = passes.call.home.wrap
    return Gradients(
        **{name: _wrapped(passes, each) if name == "shared" else wrap(each) for name, each in found.items()}
    )
