"""A layer whose routed experts are spread over the ranks of a process group."""

import os
from typing import Any

import torch
import torch.distributed as dist

from emulate.recipe import Recipe, result_dtype
from emulate.routing import MAX_TOP_K, Routing
from numoe.arrays import checks, locate
from numoe.arrays.tensor import FLOAT32
from numoe.checkpoints import read_layer
from numoe.engine.backends import choose_backend
from numoe.engine.call import Call
from numoe.engine.planner import Plan, Planner, StoredRouter, resident
from numoe.engine.protocol import Backend, Shared
from numoe.engine.routing import route_tokens
from numoe.experts import Experts, Formats
from numoe.layer import MoELayer
from numoe.parallel.exchange import Exchange, experts_of
from numoe.quantized import Quantized, quantize
from numoe.trace import shared_stages


def load(
    source: str | os.PathLike[str], *, layer: int = 0, format: Formats | None = None, group: Any = None
) -> "ParallelLayer":
    """As `numoe.load`, but of the routed experts each rank of `group` downloads and reads only its own."""
    rank, ranks = _place_in(group)
    return ParallelLayer(group, **read_layer(source, layer, format, lambda count: experts_of(rank, ranks, count)))


def shard(layer: MoELayer, *, group: Any = None) -> "ParallelLayer":
    """This rank's part of a layer that every rank of `group` has whole. It holds views, not copies."""
    checks.check_instance("layer", layer, MoELayer)
    experts = layer.experts
    share = experts_of(*_place_in(group), experts.gate.shape[0])

    def part(array: Any) -> Any:
        return None if array is None else array[share.start : share.stop]

    matrices = [
        Quantized(part(matrix.data), part(matrix.scales), matrix.format, global_scale=part(matrix.global_scale))
        for matrix in (experts.gate, experts.up, experts.down)
    ]
    biases = {name: part(bias) for name, bias in experts.biases.items()}
    local = Experts(*matrices, activation=experts.activation, **biases)
    return ParallelLayer(group, layer.router_weight, layer.routing, local, **layer.options)


def _place_in(group: Any) -> tuple[int, int]:
    if not dist.is_initialized():
        raise RuntimeError(
            "there is no process group; start with torchrun and call torch.distributed.init_process_group"
        )
    if dist.get_rank(group) < 0:
        raise ValueError("this process is not a member of group")
    return dist.get_rank(group), dist.get_world_size(group)


class ParallelLayer:
    """`experts` are this rank's, and `expert_ids` their ids in the whole layer. Every rank has the rest of it.

    `bytes_sent` is what the last call sent to other ranks.
    """

    def __init__(
        self,
        group: Any,
        router_weight: Any,
        routing: Any,
        experts: Experts,
        *,
        selection_bias: Any = None,
        router_bias: Any = None,
        shared: Experts | None = None,
        shared_gate: Any = None,
    ) -> None:
        def check_rows(name: str, rows: Any) -> Any:  # As MoELayer does.
            stored = checks.check_stored(name, rows, None)
            return stored.read_as(FLOAT32) if experts.gate.format.gguf else stored

        weight = check_rows("router_weight", router_weight)
        (count, hidden), (rank, ranks) = weight.shape, _place_in(group)
        self._group, self._shares = group, [experts_of(other, ranks, count) for other in range(ranks)]
        self.experts, self.expert_ids, self.bytes_sent = experts, self._shares[rank], 0
        self._routing, self._shared = routing, shared
        biases = [checks.check_bias("bias", bias, (count,), weight.place) for bias in (selection_bias, router_bias)]
        self._shared_gate = None
        if shared_gate is not None:
            self._shared_gate = check_rows("shared_gate", shared_gate.reshape(1, hidden))
        rule = routing if isinstance(routing, Routing) else Routing(top_k=1)
        self._planner = Planner(experts.stored, StoredRouter(weight, rule, *biases))

    def __call__(
        self, x: torch.Tensor, *, backend: str = "auto", arch: str | None = None, recipe: Recipe | None = None
    ) -> torch.Tensor:
        """The whole layer's output for this rank's tokens x [T, H]. Every rank must call, even with no tokens."""
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"x is a {type(x).__name__}; it must be a torch tensor")
        home, tokens = checks.check_array("x", x, checks.FLOATS, self.experts.token_shape)
        plan = self._planner.plan(backend, arch, recipe, home.device)
        call, function = Call(home, plan.backend), None if isinstance(self._routing, Routing) else self._routing
        assert plan.router is not None
        _, *slots = route_tokens(call, call.take_rows(tokens), plan.router, function)
        ids, weights = map(call.give, slots)

        exchange = Exchange(ids, self._shares, self._group)
        rows = exchange.collect(_slot_outputs(x, exchange, call, plan))
        self.bytes_sent, positions = exchange.bytes_sent, exchange.positions

        if self._shared is not None:  # One more slot, after the others.
            shared_rows, shared_weights = self._shared_slot(self._shared, x, backend, plan.backend.arch, recipe)
            last = len(rows) + torch.arange(len(x), dtype=torch.int32, device=x.device)
            positions, weights = torch.cat([positions, last[:, None]], 1), torch.cat([weights, shared_weights], 1)
            rows = torch.cat([rows, shared_rows])  # In float32 if their types differ, which is exact.
            if positions.shape[1] > MAX_TOP_K:
                call = Call(home, choose_backend(backend, plan.backend.arch, home.device, _unless_emulated))
        output = call.output(tokens.shape, tokens.dtype, None)
        call.backend.scatter(call.memory, _taken(call, rows), _taken(call, positions), _taken(call, weights), output)
        return call.finish(output, None, None)

    def _shared_slot(
        self, shared: Experts, x: torch.Tensor, backend: str, arch: str, recipe: Recipe | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        home, tokens = locate("x", x)
        plan = shared.planner.plan(backend, arch, recipe, home.device)
        call, expert = Call(home, plan.backend), Shared(plan.weights, resident(self._shared_gate, plan.backend))
        stages = shared_stages(call, call.take_rows(tokens), expert, plan.recipes, None)
        return call.give(stages["shared"]), call.give(stages["shared_weights"])

    def __repr__(self) -> str:
        ids = self.expert_ids
        return f"<ParallelLayer with experts {ids[0]} to {ids[-1]} of {self._shares[-1].stop}: {self.experts!r}>"


def _slot_outputs(x: torch.Tensor, exchange: Exchange, call: Call, plan: Plan) -> torch.Tensor:
    """Sends the tokens off, and computes the slots that arrive: each as a token with one slot of weight 1."""
    format, backend = plan.recipes.gate.activations, plan.backend
    tokens: Any
    if format == plan.recipes.up.activations:
        ours = quantize(x.detach(), format, role="activation", backend=backend.name, arch=backend.arch)
        arrays = [ours.data, ours.scales, None if ours.global_scale is None else ours.global_scale[:, None]]
        arrived, ids = exchange.dispatch([array for array in arrays if array is not None])
        data, scales, global_scale = [*arrived, None, None][:3]
        tokens = call.take_encoded(
            Quantized(data, scales, format, role="activation", global_scale=global_scale).stored.in_place()
        )
    else:  # Gate and up each quantise the tokens in their own way.
        (data,), ids = exchange.dispatch([x.detach().float()])
        tokens = _taken(call, data)
    output = call.output((len(ids), x.shape[1]), result_dtype(plan.weights.down.format), None)
    slots = _taken(call, ids), _taken(call, torch.ones_like(ids, dtype=torch.float32))
    backend.fused_experts(call.memory, tokens, plan.weights, *slots, plan.recipes, None, output)
    return call.finish(output, None, None)


def _taken(call: Call, array: torch.Tensor) -> Any:
    return call.take(locate("array", array)[1])


def _unless_emulated(backend: Backend) -> str | None:
    return None if backend.name == "emulate" else f"no kernel adds a shared expert to {MAX_TOP_K} slots across ranks"
