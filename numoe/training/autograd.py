"""The three jobs that torch differentiates: a router's logits, their routing, and the experts.

A layer is their composition, so a routing function or a loss on the logits is one more node between them.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from emulate.layer.backward import LogitGradients
from emulate.layer.experts import Kept
from emulate.routing import Routing
from numoe.arrays import checks, locate
from numoe.arrays.composites import Referable, Replacements
from numoe.arrays.jobs import Job
from numoe.arrays.sources import Source
from numoe.arrays.stored import StoredArray
from numoe.arrays.tensor import INT32, Tensor, as_integers
from numoe.engine.backends import choose_backend
from numoe.engine.call import Call
from numoe.engine.gradients import through_logits
from numoe.engine.planner import Planner
from numoe.engine.routing import check_replayed, check_routing
from numoe.engine.stored_layer import StoredRouter, placed_for
from numoe.engine.untried import check_router
from numoe.training.passes import Options, Passes, trainable_in


class Part(Referable):
    """Some of a layer's arrays, as an op's inputs. `select` finds their sources."""

    def __init__(self, planner: Planner, select: Callable[[Planner], Sequence[Source]]) -> None:
        self.planner, self._select = planner, select
        super().__init__(select(planner))

    def rebuilt(self, replacements: Replacements) -> Self:
        return type(self)(self.planner.map(lambda array: array.over(replacements)), self._select)


def router_sources(planner: Planner) -> list[Source]:
    assert planner.router is not None
    return [array.source for array in (planner.router.weight, planner.router.bias) if array]


def selection_sources(planner: Planner) -> list[Source]:
    assert planner.router is not None
    return [array.source for array in [planner.router.selection_bias] if array]


def expert_sources(planner: Planner) -> list[Source]:
    arrays = [array for network in planner.networks for array in network.arrays]
    return [*(array.source for array in (*arrays, planner.shared_gate) if array), *planner.master_sources]


def keep_and_run(planner: Planner, x: Any, ids: Any, weights: Any, options: Options) -> list[Any]:
    """The output, then what is kept. That comes as integers, which autograd leaves alone."""
    passes = Passes(planner, x, options)
    y, kept = passes.forward(*passes.take_slots(ids, weights))
    return [passes.call.give(tensor) for tensor in (y, *map(as_integers, filter(None, kept)))]


def fake_keeping(x: Any, ids: Any, widths: Sequence[int]) -> list[Any]:
    """`widths` are the routed experts' I, and any shared one's."""
    import torch

    kept = zip((ids.numel(), x.shape[0]), widths, strict=False)
    return [x.new_empty(x.shape), *(x.new_empty((rows, 2 * width), dtype=torch.int16) for rows, width in kept)]


def run_backward(
    dy: Any,
    kept: Sequence[Any],
    out: Sequence[Tensor | None],
    planner: Planner,
    x: Any,
    ids: Any,
    weights: Any,
    options: Options,
) -> None:
    passes = Passes(planner, x, options)
    products = Kept(*map(_as_kept, [passes.call] * 2, kept, [network.backward_dtype for network in planner.networks]))
    passes.backward(passes.take_gradient(dy), *passes.take_slots(ids, weights), products, out)


def _as_kept(call: Call, integers: Any, dtype: np.dtype) -> Tensor:
    return call.take_rows(locate("kept", integers)[1]._replace(dtype=dtype))


def _experts(x: Any, ids: Any, weights: Any, owner: Any, **options: Any) -> list[Any]:
    return keep_and_run(owner.planner, x, ids, weights, Options(**options))


def _fake_experts(x: Any, ids: Any, weights: Any, owner: Any, **options: Any) -> list[Any]:
    return fake_keeping(x, ids, [network.matrices[0].shape[1] for network in owner.planner.networks])


def _experts_backward(dy: Any, kept: Any, to: Any, x: Any, ids: Any, weights: Any, owner: Any, **options: Any) -> None:
    planner = owner.planner
    out = to.of([x, weights, *trainable_in(planner)])
    planner.begin_training()
    run_backward(dy, kept, out, planner, x, ids, weights, Options(**options))


def _router_for(x: Any, owner: Any, bias: Any, options: Options) -> tuple[Call, Tensor, StoredRouter]:
    """`owner` is a part of a layer, or a router's weight."""
    if isinstance(owner, Part):
        passes = Passes(owner.planner, x, options)
        assert owner.planner.router is not None
        return passes.call, passes.x, owner.planner.router
    home, tokens = checks.check_array("x", x, checks.FLOATS, ("T", owner.shape[1]))
    call = Call(home, choose_backend(options.backend, options.arch, home.device))
    weight = checks.check_stored("router_weight", owner, None, home)
    stored_bias = checks.check_bias("router_bias", bias, weight.shape[:1], home)
    return call, call.take_rows(tokens), StoredRouter(weight, Routing(top_k=1), None, stored_bias)


def _logits(x: Any, owner: Any, bias: Any = None, **options: Any) -> list[Any]:
    call, tokens, stored = _router_for(x, owner, bias, Options(**options))
    check_router(call.backend, call.home)
    router = stored.for_backend(call.backend)
    return [call.give(call.backend.router_logits(call.memory, tokens, router.weight, router.bias))]


def _fake_logits(x: Any, owner: Any, bias: Any = None, **options: Any) -> list[Any]:
    import torch

    weight = owner.planner.router.weight if isinstance(owner, Part) else owner  # type: ignore[union-attr]
    return [x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32)]


def _logits_backward(by_logit: Any, kept: Any, to: Any, x: Any, owner: Any, bias: Any = None, **options: Any) -> None:
    call, tokens, stored = _router_for(x, owner, bias, Options(**options))
    out = LogitGradients(*to.of([x, stored.weight, stored.bias]))
    through_logits(
        call, call.take(locate("a gradient", by_logit)[1]), tokens, stored.for_backend(call.backend).weight, out
    )


def _routing_for(
    logits: Any, owner: Any, bias: Any, options: Options
) -> tuple[Call, Tensor, Routing, StoredArray | None]:
    """`owner` is a part of a layer, or a `Routing`."""
    home, scores = checks.check_floats("logits", logits, ("T", "E"))
    if isinstance(owner, Part):
        assert owner.planner.router is not None
        call = Call(home, owner.planner.choice(*options[:3], home.device)[0])
        return call, call.take(scores), owner.planner.router.routing, owner.planner.router.selection_bias
    checks.check_expert_count("logits", scores.shape[1])
    check_routing(owner, scores.shape[1], bias)
    checks.check_slots("logits", (scores.shape[0], owner.top_k))
    selection = checks.check_bias("selection_bias", bias, scores.shape[1:], home)
    call = Call(home, choose_backend(options.backend, options.arch, home.device))
    return call, call.take(scores), owner, selection


def route_logits(logits: Any, owner: Any, bias: Any, ids: Any, **options: Any) -> list[Any]:
    """The weights, then the ids."""
    call, scores, routing, selection = _routing_for(logits, owner, bias, Options(**options))
    check_router(call.backend, call.home)
    if ids is None:
        chosen, weights = call.backend.route(call.memory, scores, routing, placed_for(selection, call.backend))
    else:
        chosen = call.memory.convert(call.take(check_replayed(ids, routing, scores.shape[0], call.home)), INT32)
        weights = call.backend.weigh(call.memory, scores, routing, chosen)
    return [call.give(weights), call.give(chosen)]


def _fake_route(logits: Any, owner: Any, bias: Any, ids: Any, **options: Any) -> list[Any]:
    import torch

    routing = owner.planner.router.routing if isinstance(owner, Part) else owner  # type: ignore[union-attr]
    return [logits.new_empty((logits.shape[0], routing.top_k), dtype=dtype) for dtype in (torch.float32, torch.int32)]


def _route_backward(
    by_weight: Any, kept: Any, to: Any, logits: Any, owner: Any, bias: Any, ids: Any, **options: Any
) -> None:
    call, scores, routing, selection = _routing_for(logits, owner, bias, Options(**options))
    to.without_effect(selection)
    if (out := to.of([logits])[0]) is not None:
        by_slot, chosen = (call.take(locate("a gradient", array)[1]) for array in (by_weight, kept[0]))
        call.home.assign(
            out, call.bring_home(call.backend.route_backward(call.memory, by_slot, scores, routing, chosen))
        )


EXPERTS = Job(_experts, _fake_experts, "numoe's experts", backward=_experts_backward)
LOGITS = Job(_logits, _fake_logits, "numoe's logits", backward=_logits_backward)
ROUTE = Job(route_logits, _fake_route, "numoe's routing", backward=_route_backward)
