"""A whole MoE layer: a router and its experts."""

from functools import partial
from typing import Any

from emulate.checks import integer
from emulate.recipe import Recipe
from emulate.reference import oracle
from emulate.routing import Routing
from numoe.arrays import checks, locate
from numoe.arrays.place import Located, Place
from numoe.engine import protocol
from numoe.engine.backends import check_device, check_tactic
from numoe.engine.call import Call, check_out
from numoe.engine.emulated import as_network, as_shared_expert
from numoe.engine.planner import Planner, resident
from numoe.engine.protocol import Backend, Router
from numoe.engine.routing import RoutingFunction, call_routing, check_routing, route_tokens
from numoe.experts import Experts, as_array, check_bias
from numoe.quantized import as_array_in
from numoe.trace import trace_stages


class MoELayer:
    """`router_weight` is [E, H] and is never quantised. `routing` is a Routing, or a function of the logits [T, E] that
    returns ids and weights [T, k].

    `router_bias` [E] is added to the logits. `selection_bias` [E] steers the choice, not the weights. `shared` is one
    more expert that every token takes, with weight 1 or the sigmoid of the token's product with `shared_gate` [H].
    """

    def __init__(
        self,
        router_weight: Any,
        routing: Routing | RoutingFunction,
        experts: Experts,
        *,
        selection_bias: Any = None,
        router_bias: Any = None,
        shared: Experts | None = None,
        shared_gate: Any = None,
    ) -> None:
        checks.check_instance("experts", experts, Experts)
        count, _, hidden = experts.gate.shape
        check_routing(routing, count, selection_bias)
        # With GGUF types the router's sums are FMAs, as they are for any router in float32.
        check_rows = checks.check_float32 if experts.gate.format.gguf else checks.check_floats
        self._place, weight = check_rows("router_weight", router_weight, (count, hidden))
        self._weight = self._place.keep(weight)
        if None not in (self._place.device, experts._device) and self._place.device != experts._device:
            raise ValueError(f"router_weight is on {self._place}; it must be on the host or GPU {experts._device}")
        self._selection_bias = check_bias("selection_bias", selection_bias, (count,), self._place)
        self._router_bias = check_bias("router_bias", router_bias, (count,), self._place)
        self._shared_gate = _check_shared(shared, shared_gate, experts, self._place)
        self._routing, self._experts, self._shared = routing, experts, shared
        self._routers: dict[int | None, Router] = {}
        self._function = None if isinstance(routing, Routing) else routing
        # A backend's router is told of no function: the layer calls that between the stages.
        self._rule = routing if isinstance(routing, Routing) else Routing(top_k=1)
        self._planner = experts._planner
        if features := [protocol.ROUTER_BIAS] * bool(self._router_bias) + [protocol.SHARED_EXPERT] * bool(shared):
            self._planner = Planner(experts._parts, shared._parts if shared else None, self._shared_gate, features)
        self._plan = self._planner.plan

    @property
    def router_weight(self) -> Any:
        return self._place.wrap(self._weight)

    @property
    def selection_bias(self) -> Any:
        return as_array(self._selection_bias)

    @property
    def router_bias(self) -> Any:
        return as_array(self._router_bias)

    @property
    def routing(self) -> Any:
        return self._routing

    @property
    def experts(self) -> Experts:
        return self._experts

    @property
    def shared(self) -> Experts | None:
        return self._shared

    @property
    def shared_gate(self) -> Any:
        if self._shared_gate is None:
            return None
        place, row = self._shared_gate
        return place.wrap(row._replace(shape=row.shape[1:], strides=row.strides[1:]))

    def __call__(
        self,
        x: Any,
        *,
        out: Any = None,
        backend: str = "auto",
        arch: str | None = None,
        recipe: Recipe | None = None,
        tactic: str | None = None,
    ) -> Any:
        """The layer's output for tokens x [T, H], in x's dtype."""
        home, tokens = self._check_tokens(x)
        target = None if out is None else check_out(out, tokens.shape, tokens.dtype, home)
        if tactic is not None:
            check_tactic(tactic)
        chosen, recipes, weights = self._plan(backend, arch, recipe, self._device_for(home.device))
        call, router = Call(home, chosen), self._router_for(chosen)
        output, rows = call.output(tokens.shape, tokens.dtype, target), call.take_rows(tokens)
        if self._function is None:
            chosen.layer(call.memory, rows, router, weights, recipes, tactic, output)
        else:
            _, ids, factors = route_tokens(call, rows, router, self._function)
            chosen.fused_experts(call.memory, rows, weights, ids, factors, recipes, tactic, output)
        return call.finish(output, target, out)

    def warmup(
        self,
        max_tokens: int,
        *,
        device: int | None = None,
        backend: str = "auto",
        arch: str | None = None,
        recipe: Recipe | None = None,
    ) -> None:
        """Uploads the weights and compiles every kernel, so that calls with up to `max_tokens` tokens never wait."""
        max_tokens = integer("max_tokens", max_tokens, 0)
        check_device(device)
        chosen, recipes, weights = self._plan(backend, arch, recipe, self._device_for(device))
        chosen.warmup(self._router_for(chosen), weights, recipes, max_tokens)

    def oracle(self, x: Any) -> Any:
        """The layer in float64 on the dequantised weights, router included. It is computed on the host."""
        home, tokens = self._check_tokens(x)
        x, experts = home.read(tokens), self._planner.on_host()
        gate, up, down, activation, biases = as_network(experts)
        shared = as_shared_expert(experts.shared, x, oracle.shared_weights)
        y = oracle.fused_experts(
            x, gate, up, down, *self._exact_slots(home, x), activation, biases=biases, shared=shared
        )
        return as_array_in(home, y)

    def _exact_slots(self, home: Place, x: Any) -> tuple[Any, Any]:
        """The oracle's ids and weights for tokens on the host."""
        bias, selection = (part and part[0].read(part[1]) for part in (self._router_bias, self._selection_bias))
        logits = oracle.router_logits(x, self._place.read(self._weight), bias)
        if self._function is None:
            return oracle.route(logits, self._rule, selection)
        ids, weights = call_routing(self._function, as_array_in(home, logits), home, len(x), exact=True)
        return home.read(ids), home.read(weights)

    def trace(
        self,
        x: Any,
        *,
        backend: str = "auto",
        arch: str | None = None,
        recipe: Recipe | None = None,
        tactic: str | None = None,
    ) -> dict[str, Any]:
        """Runs the stages one by one and returns each result by name. Unlike a plain call, this waits for the GPU."""
        home, tokens = self._check_tokens(x)
        if tactic is not None:
            check_tactic(tactic)
        plan = self._plan(backend, arch, recipe, self._device_for(home.device))
        call = Call(home, plan.backend)
        return trace_stages(call, call.take_rows(tokens), self._router_for(plan.backend), self._function, plan, tactic)

    def _check_tokens(self, x: Any) -> Located:
        located = _, tokens = checks.check_array("x", x, checks.FLOATS, self._experts._row_shape)
        checks.check_slots("x", (tokens.shape[0], self._rule.top_k))
        return located

    def _device_for(self, tokens: int | None) -> int | None:
        """The GPU that the tokens or the router are on, if any."""
        router = self._place.device
        if router is not None and tokens not in (None, router):
            raise ValueError(f"the tokens are on GPU {tokens}; they must be on GPU {router}, with router_weight")
        return router if tokens is None else tokens

    def _router_for(self, backend: Backend) -> Router:
        router = self._routers.get(backend.device)
        if router is None:
            weight = Call(self._place, backend).take_rows(self._weight)
            router = Router(
                weight, self._rule, *(resident(b, backend) for b in (self._selection_bias, self._router_bias))
            )
            if self._place.device in (None, backend.device):  # As for the experts, a download is not kept.
                self._routers[backend.device] = router
        return router

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("selection_bias", "router_bias", "shared", "shared_gate")}

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(MoELayer, **self._options()), (self.router_weight, self._routing, self._experts)

    def __repr__(self) -> str:
        shared = f" and the shared {self._shared!r}" if self._shared else ""
        return f"<MoELayer of {self._experts!r}{shared} with {self._routing}>"


def _check_shared(shared: Any, gate: Any, experts: Experts, router: Place) -> Located | None:
    """The shared expert's gate as a matrix of one row, if it has one."""
    if shared is None:
        if gate is not None:
            raise ValueError("shared_gate was given without a shared expert; pass one as shared=")
        return None
    checks.check_instance("shared", shared, Experts)
    hidden = experts.gate.shape[2]
    checks.check_shape("shared.gate", shared.gate.shape, (1, "I", hidden))
    if shared._device != experts._device:
        raise ValueError(f"shared is on {shared.gate._place}; it must be on {experts.gate._place}, with experts")
    if gate is None:
        return None
    shape = (1, hidden) if len(locate("shared_gate", gate)[1].shape) == 2 else (hidden,)
    check_row = checks.check_float32 if experts.gate.format.gguf else checks.check_floats
    place, row = check_row("shared_gate", gate, shape, router)
    return place, place.keep(row)._replace(shape=(1, hidden), strides=(hidden * row.dtype.itemsize, row.strides[-1]))
