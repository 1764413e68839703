"""Mixture-of-Experts layers for NVIDIA GPUs, written in Python, with a bit-exact CPU emulator."""

from numoe.lazy import lazy_attributes

# Each public name, and the module that holds it.
_PUBLIC = {
    "Experts": "numoe.experts",
    "Format": "emulate.formats",
    "MoELayer": "numoe.layer",
    "Quantized": "numoe.quantized",
    "Recipe": "emulate.recipe",
    "Routing": "emulate.routing",
    "activate": "numoe.steps",
    "benchmark": "numoe.bench.timing",
    "compare": "numoe.comparison",
    "compat": "numoe.compat",
    "fused_experts": "numoe.experts",
    "fuzz": "numoe.fuzzing.search",
    "gather": "numoe.steps",
    "grouped_gemm": "numoe.steps",
    "integrations": "numoe.integrations",
    "load": "numoe.checkpoints",
    "parallel": "numoe.parallel",
    "quantize": "numoe.quantized",
    "route": "numoe.steps",
    "scatter": "numoe.steps",
    "tactics": "numoe.tactics",
    "testing": "numoe.testing",
}

__all__ = list(_PUBLIC)
__getattr__, __dir__ = lazy_attributes(globals(), _PUBLIC)
