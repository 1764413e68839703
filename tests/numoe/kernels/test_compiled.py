"""What holds of every kernel's PTX. Kernels are found by watching what calls load, so new ones are covered."""

import re
from dataclasses import replace
from functools import cache, partial
from itertools import product

import numpy as np
import pytest

import numoe
from emulate.formats import PRESETS, resolve_format
from emulate.recipe import resolve_recipe
from numoe.engine.backends import choose_backend
from numoe.selftest import inputs, plan
from tests.numoe.kernels.launch_each import short_trials

pytest.importorskip("numba_cuda", reason="needs the extra cu12 or cu13")

from numoe.ops import sort
from ptx.runtime.assembler import assemble_with_log
from ptx.runtime.interpreted_device import InterpretedDevice
from ptx.targets import TARGETS

FLOAT = r"(?:\.\w+)*\.(?:b?f16(?:x2)?|f32(?:x2)?|f64)\b"
FORBIDDEN = {
    "an approximate instruction": r"\b\w+(?:\.\w+)*\.approx\b|\bdiv\.full\b",
    "a floating-point atomic": rf"\b(?:atom|red|cp\.reduce|multimem)(?:[.:]+\w+)*?{FLOAT}",
    "float arithmetic without .rn": rf"(?<![.\w])(?:add|sub|mul|mad)(?!(?:\.\w+)*\.rn\b){FLOAT}",
    "subnormals flushed to zero": r"\.ftz\b",
}
DTYPES, MAX_TOKENS = [*plan.HALVES, "float32"], 4096
# All the GEMMs of a format and a recipe take about half a minute to compile. These have each mainloop and decoder.
IN_CI = {"sm_90": ("fp8_block", "bf16", "mxfp4", "uint4_g32")}
each_scope = pytest.mark.parametrize(
    ("arch", "formats"),
    [
        *(
            pytest.param(arch, formats, id=f"{arch}-some", marks=pytest.mark.thorough)
            for arch, formats in IN_CI.items()
        ),
        *(
            pytest.param(arch, (format,), id=f"{arch}-{format}", marks=pytest.mark.slow)
            for arch, formats in plan.FORMATS.items()
            for format in formats
        ),
    ],
)


def kernels_of(work):
    """The kernels that `work` loads or launches. None of them runs."""
    seen = set()

    def prepare(self, launches):
        seen.update(launch.kernel for launch in launches)
        return lambda bases, stream: None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InterpretedDevice, "load", lambda self, kernel: seen.add(kernel))
        patch.setattr(InterpretedDevice, "prepare", prepare)
        patch.setattr(inputs, "experts", inputs.experts.__wrapped__)  # Experts remember their prepared launches,
        patch.setattr(inputs, "weights", inputs.weights.__wrapped__)  # and weights their rearranged scales.
        for arch in plan.FORMATS:  # A backend remembers the stages' launches too.
            patch.setattr(choose_backend("interpret", arch, None), "_planless", {})
        work()
    return seen


def small_layer(format, router_dtype):
    return replace(plan.layer_trial(format, large=False), router_dtype=router_dtype).layer()


@cache
def warmed_up(arch, format, router_dtype):
    return kernels_of(lambda: small_layer(format, router_dtype).warmup(MAX_TOKENS, backend="interpret", arch=arch))


@cache
def tried(arch, formats):
    trials = short_trials(arch, formats, large=False).values()
    return kernels_of(lambda: [trial.run("interpret", arch) for trial in trials])


def every_kernel(arch, formats):
    return tried(arch, formats).union(*(warmed_up(arch, format, dtype) for format in formats for dtype in DTYPES))


def violations(text):
    code = re.sub(r"//.*|^\s*\.(?:file|loc)\b.*", "", text, flags=re.MULTILINE)
    return [f"{rule}: {match[0]}" for rule, pattern in FORBIDDEN.items() if (match := re.search(pattern, code))]


def complaints(log):
    """A stack holds arrays that should be in registers. Lost performance means that `wgmma`s were serialised."""
    assert "bytes spill stores" in log
    return re.findall(r"\b[1-9]\d* bytes (?:stack frame|spill \w+)|warning.*|Potential Performance Loss.*", log)


@each_scope
def test_the_fixed_trials_launch_every_kernel(arch, formats):
    assert [kernel.name for kernel in every_kernel(arch, formats) - tried(arch, formats)] == []


@each_scope
def test_no_kernel_has_an_instruction_whose_bits_could_vary(arch, formats):
    assert [(kernel.name, found) for kernel in every_kernel(arch, formats) if (found := violations(kernel.ptx))] == []


@each_scope
def test_every_kernel_assembles_without_spills(arch, formats):
    logs = [(kernel.name, assemble_with_log(kernel.ptx, arch)[1]) for kernel in every_kernel(arch, formats)]
    assert [(name, found) for name, log in logs if (found := complaints(log))] == []


@each_scope
def test_after_warmup_a_call_needs_no_other_kernel(arch, formats):
    def call(format, router_dtype):
        layer = small_layer(format, router_dtype)
        for tokens, dtype in product([1, 3, 9, 40, 300, MAX_TOKENS], DTYPES):
            layer(np.zeros((tokens, layer.router_weight.shape[1]), dtype), backend="interpret", arch=arch)

    for options in product(formats, DTYPES):
        launched = kernels_of(partial(call, *options))
        assert launched and [kernel.name for kernel in launched - warmed_up(arch, *options)] == [], options


@pytest.mark.slow
def test_warmup_covers_a_routing_function_and_a_shared_expert_with_other_tiles():
    def layer():
        ones = partial(np.ones, dtype=resolve_format("bf16").dtype)
        apart = numoe.Experts(ones((2, 64, 64))[:, :32], ones((2, 32, 64)), ones((2, 64, 32)))  # Unfit for wide tiles.
        shared = numoe.Experts(ones((1, 2048, 64)), ones((1, 2048, 64)), ones((1, 64, 2048)))
        first = lambda logits: (np.zeros((len(logits), 1), np.int32), np.ones((len(logits), 1), np.float32))  # noqa: E731
        return numoe.MoELayer(np.ones((2, 64), np.float32), first, apart, shared=shared)

    warmed = kernels_of(lambda: layer().warmup(MAX_TOKENS, backend="interpret"))
    launched = kernels_of(lambda: layer()(np.ones((MAX_TOKENS, 64), np.float32), backend="interpret"))
    assert {"add_segments", "gemm_128x256"} <= {kernel.name for kernel in launched} and launched <= warmed


def test_the_sort_fits_every_gpu_for_any_number_of_experts():
    assert max(map(sort.shared_bytes, range(1, 1025))) <= min(t.shared_bytes for t in TARGETS.values() if t.mainloop)


@pytest.mark.parametrize("arch", plan.FORMATS)
def test_the_plan_has_every_format_that_has_kernels(arch):
    backend, weights = choose_backend("interpret", arch, None), {name: resolve_format(name) for name in PRESETS}
    taken = {name for name, w in weights.items() if backend.refusal(w, resolve_recipe(None, w, arch)) is None}
    assert taken == set(plan.FORMATS[arch])


@pytest.mark.parametrize(
    "opcode",
    """ex2.approx.f32 tanh.approx.bf16x2 div.full.f32 atom.global.add.f32 red.relaxed.gpu.shared::cta.add.noftz.f16x2
    cp.reduce.async.bulk.global.shared::cta.bulk_group.add.noftz.bf16 add.f32 sub.f64 mul.bf16x2 add.sat.f32 mul.rz.f32
    mul.rn.ftz.f32""".split(),  # noqa: SIM905
)
def test_the_rules_catch(opcode):
    assert len(violations(f"\t@%p1 {opcode} %f1, %f2, %f3;")) == 1


def test_the_rules_pass_exact_instructions():
    opcodes = ["add.rn.f32", "fma.rn.f32", "div.rn.f32", "mul.wide.s32", "red.shared.add.s32", "ld.shared.f32"]
    assert violations("".join(f"{opcode} %f1, %f2; // add.f32\n" for opcode in opcodes)) == []


def test_a_spill_is_seen():
    loads = "".join(f"ld.volatile.global.f32 %f{i}, [%a + {4 * i}];" for i in range(64))
    stores = "".join(f"st.volatile.global.f32 [%a], %f{i};" for i in range(64))
    body = f".reg .f32 %f<64>; .reg .b64 %a; ld.param.u64 %a, [p]; {loads} {stores} ret;"
    log = assemble_with_log(f".visible .entry k(.param .u64 p) .maxnreg 32 {{ {body} }}", "sm_90")[1]
    assert any("spill stores" in complaint for complaint in complaints(log))
