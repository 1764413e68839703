"""The expert layer: kernel(x, experts, ids, weights) -> y."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np

from emulate.formats import resolve_format
from numoe.experts import Experts
from numoe.fuzzing import bounds, ingredients
from numoe.fuzzing.blueprint import Blueprint
from numoe.fuzzing.bounds import BoundedValue
from numoe.fuzzing.case import Case, as_quantized, check_type, compare, decode
from numoe.fuzzing.matrices import Fill, Matrix, random_matrix, reach_smallest_scale
from numoe.fuzzing.symptoms import Arrays, Symptom

MATRICES = ("gate", "up", "down")
BIASES = tuple(f"{name}_bias" for name in MATRICES)
_OPEN = 64.0  # From half of this on, silu(gate) is the gate or nothing.
_DENSE, _PICKED = Fill("normal", True, 0.5), Fill("normal", False)

# Tokens, gate, up and down. Between them, each GEMM's every term and every output is held to a tight bound.
_FAMILIES = {
    "normal": ("normal", _DENSE, _DENSE, _DENSE),
    "exact": ("powers", Fill("powers", False, _OPEN), Fill("powers", False, 2.0**-9), _DENSE),
    "one_hot": ("one_hot", Fill("powers", True, 16 * _OPEN), Fill("powers", True, 2.0**-5), _DENSE),
    "sums": ("powers", _DENSE, _DENSE, _PICKED),
    "curve": ("powers", _PICKED, _PICKED, _PICKED),
    "picked": ("normal", _PICKED, _PICKED, _PICKED),
    "cancel_up": ("level", Fill("positive", False, _OPEN), Fill("cancel", False), _PICKED),
    "cancel_down": ("level", Fill("positive", False, _OPEN), Fill("positive", False, 2.0**-8), Fill("cancel", False)),
}
_TYPICAL_EXTRAS = {"float_scales", "negative_scales", "strided", "int64_ids", "float32_tokens"}
_FEWEST_SAMPLES = 48


class ExpertsCase(Case):
    target = "experts"
    extras: ClassVar[tuple[str, ...]] = (
        *("float_scales", "wide_scales", "skipped_slots", "zero_blocks", "foreign_ids", "repeated_experts"),
        *("nonfinite_tokens", "free_weights", "wide_tokens", "outliers", "all_codes", "negative_scales"),
        *(
            "large_values",
            "small_values",
            "smallest_scale",
            "cancelling_slots",
            "strided",
            "int64_ids",
            "float32_tokens",
            "biases",
        ),
    )
    results: ClassVar[tuple[str, ...]] = ("y",)
    batch_arrays: ClassVar[tuple[str, ...]] = ("x", "ids", "weights")

    @classmethod
    def build(cls, blueprint: Blueprint, format: str) -> Self:
        kind = _FAMILIES[blueprint.values][0]
        factor = ingredients.magnitude(blueprint, format)
        x = ingredients.token_values(blueprint, format, kind, blueprint.tokens) * factor
        x = ingredients.to_half(x * (not blueprint.blank), format)
        ids = ingredients.expert_ids(blueprint)
        weights = ingredients.routing_weights(blueprint, ids)
        if blueprint.blank:
            weights[:] = 0
        else:
            ingredients.spoil_tokens(blueprint, x)
        arrays = {"x": x.astype(np.float32) if "float32_tokens" in blueprint.extras else x}
        arrays |= {"ids": ids, "weights": weights}
        for name, matrix in zip(MATRICES, _matrices(blueprint, format), strict=True):
            arrays |= matrix.stored(name)
        if "biases" in blueprint.extras:
            arrays |= _biases(blueprint, format)
        typical = blueprint.values == "normal" and blueprint.extras <= _TYPICAL_EXTRAS and not blueprint.blank
        strided = ingredients.strided_arrays(blueprint, arrays, MATRICES)
        return cls(format, arrays, {"strided": strided, "typical": typical, "activation": blueprint.activation})

    @property
    def x(self) -> np.ndarray:
        return self.arrays["x"]

    @property
    def experts(self) -> Experts:
        return self._experts(self.arrays)

    @property
    def ids(self) -> np.ndarray:
        return self.arrays["ids"]

    @property
    def weights(self) -> np.ndarray:
        return self.arrays["weights"]

    def _experts(self, arrays: Mapping[str, Any]) -> Experts:
        matrices = (as_quantized(arrays, name, resolve_format(self.format)) for name in MATRICES)
        biases = {name: arrays[name] for name in BIASES if name in arrays}
        return Experts(*matrices, activation=self.options["activation"], **biases)

    def invoke(self, kernel: Callable[..., Any], arrays: Mapping[str, Any]) -> Any:
        return kernel(arrays["x"], self._experts(arrays), arrays["ids"], arrays["weights"])

    def defined(self, seen: Arrays) -> Arrays:
        return {"y": seen["y"][np.isfinite(self.expected["bound"]).all(axis=1)]}

    def _expect(self) -> Arrays:
        precision, ids = self.precision, self.ids.astype(np.int64)
        live = (ids >= 0) & (ids < len(self.arrays["gate"]))
        if not live.any():
            return {name: np.zeros(self.x.shape) for name in ("y", "bound", "deviation")}

        # Each distinct token goes through each of its experts once.
        as_bytes = np.ascontiguousarray(self.x).view(f"V{self.x[0].nbytes}")[:, 0]
        _, first, token_of = np.unique(as_bytes, return_index=True, return_inverse=True)
        pairs, pair_of = np.unique((ids * len(first) + token_of[:, None])[live], return_inverse=True)
        experts, tokens = np.divmod(pairs, len(first))
        used, starts = np.unique(experts, return_index=True)
        groups = list(zip(used, map(slice, starts, [*starts[1:], None]), strict=True))

        def times(left: BoundedValue, name: str) -> BoundedValue:
            parts, stack = [], self.encoded(name, resolve_format(self.format))
            for expert, group in groups:
                right = stack.matrix(expert)
                sums = bounds.product(left.rows(group), decode(right), bounds.scale_error(right, precision), precision)
                if (biases := self.arrays.get(f"{name}_bias")) is not None:  # It may be added after a rounding.
                    sums = bounds.rounded(sums, precision)
                    sums = sums._replace(value=sums.value + biases[expert].astype(np.float64))
                parts.append(sums)
            return bounds.rounded(bounds.join(parts), precision)

        x = bounds.quantized(BoundedValue.exactly(self.x[first].astype(np.float64)), precision).rows(tokens)
        gated = bounds.gated if self.options["activation"] == "silu" else bounds.gated_as_gpt_oss
        activations = bounds.quantized(gated(times(x, "gate"), times(x, "up"), precision), precision)
        rows = np.full(ids.shape, -1)
        rows[live] = pair_of
        y = bounds.weighted_sum(times(activations, "down"), rows, self.weights, precision)
        return {"y": y.value, "bound": y.worst, "deviation": np.sqrt(y.variance)}

    def _judge(self, seen: Arrays) -> Symptom | None:
        return (
            check_type("y", seen["y"], self.x.shape)
            or compare("y", seen["y"], self.expected["y"], self.expected["bound"])
            or (self._judge_statistics(seen["y"]) if self.options.get("typical") else None)
        )

    def _judge_statistics(self, y: np.ndarray) -> Symptom | None:
        """On ordinary data, errors that are each within bounds can still be too many, or all lean one way."""
        sample = slice(ingredients.DISTINCT_TOKENS)
        expected, deviation = self.expected["y"][sample], self.expected["deviation"][sample]
        if len(expected) < _FEWEST_SAMPLES:
            return None
        error, energy = y[sample].astype(np.float64) - expected, (expected**2).sum(axis=1)
        gains = (error * expected).sum(axis=1) / energy
        allowed = self.precision.bias + 6 * gains.std() / np.sqrt(len(gains))
        noise = np.sqrt(((error**2).sum(axis=1) / (deviation**2).sum(axis=1)).mean())
        if abs(gains.mean()) > allowed:
            evidence = (
                f"y is {1 + gains.mean():.4f} times the right answer on average; rounding explains ±{allowed:.4f}"
            )
        elif noise > 1:
            relative = np.sqrt(((error**2).sum(axis=1) / energy).mean())
            evidence = f"rows are off by {relative:.2%} on average; rounding explains {relative / noise:.2%}"
        else:
            return None
        return Symptom("wrong_values", evidence, rows=tuple(range(len(y))))

    def __str__(self) -> str:
        experts, width, hidden = self.experts.gate.shape
        kind = f"{self.format}, {self.options['activation']}".removesuffix(", silu")
        return f"{kind}, T={len(self.x)}, E={experts}, k={self.ids.shape[1]}, H={hidden}, I={width}"


def _biases(blueprint: Blueprint, format: str) -> Arrays:
    """The families whose hidden values need no rounding stay so, with a bias only for down."""
    experts, width, hidden = blueprint.weight_shape
    rng, is_exact = ingredients.stream(blueprint, "biases"), blueprint.values in ("exact", "one_hot")
    biases = {}
    for name, size in zip(BIASES, (width, width, hidden), strict=True):
        values = ingredients.signs(rng, (experts, size)) * np.exp2(rng.integers(-1, 2, (experts, size)))
        biases[name] = ingredients.to_half(
            values * (name == "down_bias" or not is_exact) * (not blueprint.blank), format
        )
    return biases


def _matrices(blueprint: Blueprint, format: str) -> list[Matrix]:
    # The gate undoes the tokens' magnitude, so that it stays on the part of the curve that its family wants.
    factor = ingredients.magnitude(blueprint, format)
    undone = (factor, factor if format == "fp16" and factor > 8 else 1, 1)
    experts, width, hidden = blueprint.weight_shape
    shapes = (blueprint.weight_shape, blueprint.weight_shape, (experts, hidden, width))
    gate, up, down = matrices = [
        random_matrix(blueprint, resolve_format(format), name, shape, fill._replace(size=fill.size / divisor))
        for name, shape, fill, divisor in zip(MATRICES, shapes, _FAMILIES[blueprint.values][1:], undone, strict=True)
    ]
    if blueprint.values == "cancel_down":  # With every row the same, a token's activations are all equal.
        for part in (gate.codes, gate.scales, up.codes, up.scales):
            part[:] = part[:, :1]
    if "cancelling_slots" in blueprint.extras:
        for matrix in matrices:
            for part in (matrix.codes, matrix.scales, matrix.factors):
                part[1:] = part[0]
        down.codes[1::2] = -down.codes[0]
    if "smallest_scale" in blueprint.extras:
        reach_smallest_scale(down, up)
    return matrices
