"""From tokens to router logits, and from logits to experts and their weights."""

from dataclasses import KW_ONLY, dataclass
from numbers import Real

import numpy as np

from emulate.accumulators import FLOAT32_FMA
from emulate.activations.elementary import exp, sigmoid
from emulate.architectures import DEFAULT_ARCH, architecture_named
from emulate.checks import flag, integer, one_of
from emulate.formats.elements import element_named, element_of
from emulate.sums.gemm import Operand, cuts_of, multiply

ROUTER_SEGMENT = 1024
RENORMALIZE_EPSILON = 1e-20
MAX_EXPERTS = 1024
MAX_TOP_K = 32
MAX_GROUPS = 32
WARP = 32
_COLUMNS_PER_LOAD = 4
_TOKENS_AT_ONCE = 512


@dataclass(frozen=True)
class Routing:
    """How logits become experts and weights.

    top_k: experts per token.
    scoring: "softmax" over all experts, or "sigmoid".
    renormalize: whether the chosen scores are divided by their sum.
    groups, top_groups: the experts form `groups` equal runs, and only those of the `top_groups` best can be chosen.
    scale: multiplies every weight, last.
    """

    top_k: int = 8
    _: KW_ONLY
    scoring: str = "softmax"
    renormalize: bool = True
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "top_k", integer("top_k", self.top_k, 1, MAX_TOP_K))
        object.__setattr__(self, "groups", integer("groups", self.groups, 1, MAX_GROUPS))
        object.__setattr__(self, "top_groups", integer("top_groups", self.top_groups, 1, self.groups))
        one_of("scoring", self.scoring, ("softmax", "sigmoid"))
        object.__setattr__(self, "renormalize", flag("renormalize", self.renormalize))
        if isinstance(self.scale, bool) or not isinstance(self.scale, Real):
            raise TypeError(f"scale is {self.scale!r}; it must be a number")
        if not abs(float(self.scale)) <= element_named("fp32").largest:
            raise ValueError(f"scale is {self.scale}; it must be finite in float32")
        object.__setattr__(self, "scale", float(self.scale) + 0.0)  # Equal routings must not differ in a sign of zero.

    def check(self, experts: int) -> None:
        """Raises ValueError unless this routing can choose among so many experts."""
        integer("the number of experts", experts, 1, MAX_EXPERTS)
        if experts % self.groups:
            raise ValueError(f"groups is {self.groups}; it must divide the {experts} experts")
        eligible = experts // self.groups * self.top_groups
        if self.top_k > eligible:
            raise ValueError(f"top_k is {self.top_k}; it must be at most the {eligible} experts that can be chosen")


@np.errstate(all="ignore")
def router_logits(
    x: np.ndarray, weight: np.ndarray, arch: str = DEFAULT_ARCH, bias: np.ndarray | None = None
) -> np.ndarray:
    """float32 [T, E] from tokens [T, H], the router's weight [E, H] and its float32 bias [E]."""
    if bias is not None:
        return router_logits(x, weight, arch) + bias
    logits = np.zeros((len(x), len(weight)), np.float32)
    if x.dtype == weight.dtype and x.itemsize == 2:
        element = element_of(x, "x")
        core = architecture_named(arch).tensor_core(element.name, element.name)
        assert core is not None
        multiply([(Operand(x, element), Operand(weight, element), logits)], core, cuts_of(x.shape[1], [ROUTER_SEGMENT]))
        return logits

    lane_of_column = np.arange(x.shape[1]) // _COLUMNS_PER_LOAD % WARP

    def by_lane(matrix: np.ndarray) -> list[Operand]:
        values = matrix.astype(np.float32)
        return [Operand(values[:, lane_of_column == lane], element_named("fp32")) for lane in range(WARP)]

    weights = by_lane(weight)
    for start in range(0, len(x), _TOKENS_AT_ONCE):
        tokens = slice(start, start + _TOKENS_AT_ONCE)
        lanes = np.zeros((WARP, *logits[tokens].shape), np.float32)
        multiply(list(zip(by_lane(x[tokens]), weights, lanes, strict=True)), FLOAT32_FMA)
        logits[tokens] = butterfly_sum(lanes)
    return logits


@np.errstate(all="ignore")
def route(
    logits: np.ndarray, routing: Routing, selection_bias: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """int32 ids and float32 weights, both [T, k], from logits [T, E]."""
    routing.check(logits.shape[1])
    logits = logits.astype(np.float32)
    scores = _scores(logits, routing)
    keys = _nan_last(logits if selection_bias is None else scores + selection_bias.astype(np.float32))
    eligible = _experts_of_best_groups(keys, routing, biased=selection_bias is not None)
    ids = np.take_along_axis(eligible, _best(np.take_along_axis(keys, eligible, 1), routing.top_k), 1)
    return ids.astype(np.int32), _weights(scores, ids, routing)


@np.errstate(all="ignore")
def weigh(logits: np.ndarray, routing: Routing, ids: np.ndarray) -> np.ndarray:
    """The weights that `route` gives when it chooses these ids. One that is no expert's has the score 0."""
    return _weights(_scores(logits.astype(np.float32), routing), ids, routing)


@np.errstate(all="ignore")
def route_backward(by_weight: np.ndarray, logits: np.ndarray, routing: Routing, ids: np.ndarray) -> np.ndarray:
    """The float32 gradient of the logits [T, E], from that of the weights [T, k]. The choice itself has none."""
    scores = _scores(logits.astype(np.float32), routing)
    present, chosen = _chosen(scores, ids)
    by_chosen = np.where(present, by_weight.astype(np.float32), 0) * np.float32(routing.scale)
    if routing.renormalize:
        total = _total(chosen)
        by_chosen = np.where(present, (by_chosen - _in_slot_order(by_chosen * chosen) / total) / total, 0)
    by_score = np.zeros_like(scores)
    for slot, column in enumerate(present.T):
        by_score[column, ids[column, slot]] += by_chosen[column, slot]
    if routing.scoring == "softmax":
        return (by_score - _in_slot_order(by_chosen * chosen)) * scores
    return by_score * (scores * (1 - scores))


def _scores(logits: np.ndarray, routing: Routing) -> np.ndarray:
    return _softmax(logits) if routing.scoring == "softmax" else sigmoid(logits)


def _chosen(scores: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether each slot names an expert, and its score."""
    present = (ids >= 0) & (ids < scores.shape[1])
    return present, np.where(present, np.take_along_axis(scores, np.where(present, ids, 0), 1), 0)


def _weights(scores: np.ndarray, ids: np.ndarray, routing: Routing) -> np.ndarray:
    chosen = _chosen(scores, ids)[1]
    return (chosen / _total(chosen) if routing.renormalize else chosen) * np.float32(routing.scale)


def _total(chosen: np.ndarray) -> np.ndarray:
    return _in_slot_order(chosen) + np.float32(RENORMALIZE_EPSILON)


def _in_slot_order(terms: np.ndarray) -> np.ndarray:
    """[T, 1]: their sum, from +0."""
    return np.add.accumulate(terms, axis=1)[:, -1:] + np.float32(0)


def shared_weights(x: np.ndarray, gate: np.ndarray, arch: str = DEFAULT_ARCH) -> np.ndarray:
    """float32 [T]: how much of the shared expert each token gets. Its gate [1, H] is as one more row of the router."""
    return sigmoid(router_logits(x, gate, arch))[:, 0]


def butterfly_sum(lanes: np.ndarray) -> np.ndarray:
    """What every lane of a warp holds after adding its partner's value at distances 16, 8, 4, 2 and 1."""
    while len(lanes) > 1:
        lanes = lanes[: len(lanes) // 2] + lanes[len(lanes) // 2 :]
    return lanes[0]


def _softmax(logits: np.ndarray) -> np.ndarray:
    powers = exp(logits - logits.max(axis=1, keepdims=True))
    lanes = np.zeros((WARP, len(logits)), np.float32)
    for start in range(0, logits.shape[1], WARP):
        run = powers[:, start : start + WARP].T
        lanes[: len(run)] += run
    return powers / butterfly_sum(lanes)[:, None]


def _nan_last(keys: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(keys), np.float32(-np.inf), keys)


def _best(keys: np.ndarray, count: int) -> np.ndarray:
    """The indices of each row's largest keys, in falling order; ties go to the lowest index."""
    return np.argsort(-keys, axis=1, kind="stable")[:, :count]


def _experts_of_best_groups(keys: np.ndarray, routing: Routing, biased: bool) -> np.ndarray:
    """For each token, the ids that it may choose, in rising order."""
    tokens, size = len(keys), keys.shape[1] // routing.groups
    ranked = np.sort(keys.reshape(tokens, routing.groups, size), axis=2)
    group_keys = _nan_last(ranked[..., -1] + ranked[..., -2]) if biased and size > 1 else ranked[..., -1]
    groups = np.sort(_best(group_keys, routing.top_groups), axis=1)
    return (groups[..., None] * size + np.arange(size)).reshape(tokens, routing.top_groups * size)
