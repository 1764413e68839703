"""From tokens to slots: by a backend's router, or by a user's function of the logits."""

from collections.abc import Callable
from typing import Any

from emulate.routing import Routing
from numoe.arrays import checks
from numoe.arrays.place import Place
from numoe.arrays.tensor import Tensor
from numoe.engine.call import Call
from numoe.engine.protocol import Router

RoutingFunction = Callable[[Any], tuple[Any, Any]]
_NOT_REPLAYABLE = "ids were given, but only a numoe.Routing can weigh them; a routing function chooses its own"


def check_routing(routing: Any, experts: int, selection_bias: Any) -> None:
    if isinstance(routing, Routing):
        routing.check(experts)
    elif not callable(routing) or isinstance(routing, type):
        raise TypeError(
            f"routing is a {type(routing).__name__}; it must be a numoe.Routing or a function of the logits"
        )
    elif selection_bias is not None:
        raise ValueError("selection_bias needs a numoe.Routing; a routing function must add its own")


def route_by_function(function: RoutingFunction, logits: Any, replayed: Any = None) -> tuple[Any, Any]:
    if replayed is not None:
        raise ValueError(_NOT_REPLAYABLE)
    result = function(logits)
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError(f"the routing function returned a {type(result).__name__}; it must return (ids, weights)")
    return result[0], result[1]


def call_routing(
    function: RoutingFunction, logits: Any, home: Place, tokens: int, *, exact: bool = False
) -> tuple[Tensor, Tensor, Any]:
    """The function's ids and weights, checked, and its own array of weights. With `exact`, float64 ones are kept."""
    result = route_by_function(function, logits)
    _, ids = checks.check_array("the routing function's ids", result[0], checks.INTEGERS, (tokens, "k"), home)
    checks.check_slots("the routing function's ids", ids.shape)
    name = "the routing function's weights"
    if exact:
        return ids, checks.check_array(name, result[1], checks.ANY_FLOATS, ids.shape, home)[1], result[1]
    return ids, checks.check_floats(name, result[1], ids.shape, home)[1], result[1]


def check_replayed(ids: Any, routing: Routing | RoutingFunction, tokens: int, home: Place) -> Tensor:
    if not isinstance(routing, Routing):
        raise ValueError(_NOT_REPLAYABLE)
    return checks.check_array("ids", ids, checks.INTEGERS, (tokens, routing.top_k), home)[1]


def route_tokens(
    call: Call, tokens: Tensor, router: Router, function: RoutingFunction | None, replayed: Any = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Logits, ids and weights, all where the backend computes. `replayed` are the user's ids, if they gave any."""
    logits = call.backend.router_logits(call.memory, tokens, router.weight, router.bias)
    if replayed is not None:
        ids = call.take(check_replayed(replayed, function or router.routing, tokens.shape[0], call.home))
        return logits, ids, call.backend.weigh(call.memory, logits, router.routing, ids)
    if function is None:
        return logits, *call.backend.route(call.memory, logits, router.routing, router.selection_bias)
    ids, weights, call.routed_by = call_routing(function, call.give(logits), call.home, tokens.shape[0])
    return logits, call.take(ids), call.take(weights)
