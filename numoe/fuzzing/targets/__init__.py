"""The kinds of kernel that can be fuzzed."""

from numoe.fuzzing.case import Case
from numoe.fuzzing.precision import PRECISIONS
from numoe.fuzzing.targets.experts import ExpertsCase
from numoe.fuzzing.targets.gemm import GemmCase
from numoe.fuzzing.targets.gradients import GradientsCase
from numoe.fuzzing.targets.quantizer import QuantizerCase
from numoe.fuzzing.targets.router import RouterCase

TARGETS: dict[str, type[Case]] = {
    "experts": ExpertsCase,
    "router": RouterCase,
    "quantizer": QuantizerCase,
    "grouped_gemm": GemmCase,
    "gradients": GradientsCase,
}


def resolve_target(target: str, format: object) -> tuple[type[Case], str]:
    """The class of a target's cases, and the format's name."""
    if target not in TARGETS:
        raise ValueError(f"target must be one of {', '.join(TARGETS)}, not {target!r}")
    if str(format) not in PRECISIONS:
        raise ValueError(f"format must be one of {', '.join(PRECISIONS)} for fuzzing, not {str(format)!r}")
    precision = PRECISIONS[str(format)]
    if target == "quantizer" and precision.weights.element != precision.activations.element:
        raise ValueError(f"target 'quantizer' does not take {format}: no rule says which scales its blocks must get")
    return TARGETS[target], str(format)
