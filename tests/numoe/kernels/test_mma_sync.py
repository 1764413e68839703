"""The architectures before Hopper, and the formats that Blackwell decodes, as far as a CPU can check them.

CI takes each mainloop, loader and family of decoders once. With `-m slow`, the other files here take all.
"""

from dataclasses import replace

import pytest

from numoe.selftest import plan
from numoe.selftest.instructions import INSTRUCTIONS, disagreement, measure
from numoe.tactics import table

pytest.importorskip("numba_cuda", reason="needs the extra cu12 or cu13")

import ptx
from ptx.runtime.assembler import assemble_with_log
from ptx.targets import TARGETS
from tests.numoe.kernels.test_compiled import complaints, kernels_of, violations

SAMPLE = {
    "sm_80 bf16 gradients": plan.backward_trial("bf16", "wide", large=False),
    "sm_80 fp8_block": plan.experts_trial("fp8_block", "narrow16", large=False),
    "sm_86 uint4_g32": plan.experts_trial("uint4_g32", "wide", large=False),
    "sm_89 fp8_block": plan.experts_trial("fp8_block", "wide", large=False),
    "sm_89 nvfp4": plan.experts_trial("nvfp4", "unsorted", large=False),
    "sm_100 bf16 gradients": plan.backward_trial("bf16", "unsorted", large=False),
    "sm_120 int4_g128": plan.experts_trial("int4_g128", "narrow32", large=False),
    "sm_120 fp16 gradients": replace(plan.backward_trial("fp16", "narrow32", large=False), dtype="float16"),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", SAMPLE)
def test_the_kernels_have_the_emulators_bits_and_do_not_spill(name):
    trial, arch = SAMPLE[name], name.split()[0]
    trial.check("interpret", arch)
    kernels = kernels_of(lambda: trial.run("interpret", arch))
    faults = {each.name: violations(each.ptx) + complaints(assemble_with_log(each.ptx, arch)[1]) for each in kernels}
    assert faults and {name: found for name, found in faults.items() if found} == {}


@pytest.mark.parametrize("arch", TARGETS)
def test_every_preset_has_tiles_that_fit(arch):
    assert plan.FORMATS[arch] == plan.FORMATS["sm_90"]
    for kernels in table.entries(arch):
        for tactic in kernels.tactics.values():
            shape, shared = tactic.config.shape, tactic.config.shared
            assert shape.stages >= 2, (kernels.name, tactic.name)
            assert shape.blocks_per_sm * (shared.total_bytes + 1024) <= TARGETS[arch].shared_bytes + 1024


@pytest.mark.parametrize(
    ("arch", "instruction"), [(arch, each) for arch in ("sm_80", "sm_89") for each in INSTRUCTIONS[arch]], ids=str
)
def test_the_self_tests_single_instructions(arch, instruction):
    products = measure(instruction, ptx.interpret)
    assert disagreement(products, arch) is None and disagreement(products, "sm_90") is not None
