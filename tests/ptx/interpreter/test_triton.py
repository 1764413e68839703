"""PTX that we did not write: Triton's matrix products, compiled here for targets 80, 89, 90, 100 and 120."""

from functools import cache
from itertools import product

import pytest

import ptx
from tests.ptx.interpreter.forms import LISTING, TRITONS_FORMS, forms_used

pytest.importorskip("triton")
from tests.ptx.interpreter.triton_cases import Dot, RoundTrip, ScaledDot, describe

SOME_CASES = [
    Dot(90, "fp16", (64, 64, 64), 4, 3, 4.5),
    Dot(90, "bf16", (128, 128, 32), 8, 1, 2.5, b_is_kn=True),
    Dot(90, "fp8e4nv", (64, 32, 64), 4, 2, 3.5),
    Dot(90, "bf16", (32, 32, 32), 2, 2, 2.5, b_is_kn=True),  # Too small for wgmma: mma.sync and ldmatrix.
    Dot(90, "fp8e5", (16, 16, 64), 1, 1, 1),
    Dot(90, "i8", (16, 32, 32), 2, 2, 2.5),
    Dot(90, "fp32", (32, 16, 16), 4, 2, 3),
    Dot(90, "fp8e4nv", (128, 128, 128), 8, 3, 4.5, tma=True),
    Dot(90, "fp8e5", (64, 16, 32), 4, 2, 5, tma=True),
    Dot(90, "bf16", (64, 256, 32), 4, 3, 1.5, tma=True, b_is_kn=True),
    Dot(90, "fp16", (64, 32, 16), 4, 1, 3, tma=True, b_is_kn=True, relu=True),
    Dot(90, "i8", (64, 64, 64), 4, 2, 2.5, tma=True),
    Dot(100, "bf16", (64, 32, 32), 4, 2, 2.5, relu=True),  # A in tensor memory.
    Dot(100, "fp16", (128, 64, 64), 4, 3, 4.5, tma=True, b_is_kn=True, specialised=True),
    Dot(100, "fp8e4nv", (128, 16, 128), 4, 3, 4.5, tma=True),
    Dot(100, "fp8e5", (64, 128, 64), 8, 2, 2.5, tma=True, b_is_kn=True),
    ScaledDot(100, "e4m3", "e5m2", 32, (128, 32, 128), 4, 2, 3),
    ScaledDot(100, "e4m3", "e2m1", 32, (128, 128, 128), 4, 2, 3, tma=True),
    ScaledDot(100, "e2m1", "e2m1", 32, (128, 64, 128), 4, 1, 2),
    ScaledDot(100, "e2m1", "e2m1", 16, (128, 256, 128), 4, 2, 3, tma=True, specialised=True),
    RoundTrip((128, 32), 4, "cp", "16x256b"),
    RoundTrip((128, 16), 4, "16x64b", "16x128b"),
    Dot(120, "fp8e4nv", (32, 32, 64), 4, 3, 3.5, tma=True),
    ScaledDot(120, "e4m3", "e4m3", 32, (32, 32, 64), 4, 2, 3),
    ScaledDot(120, "e2m1", "e2m1", 32, (32, 16, 128), 2, 1, 2),
    ScaledDot(120, "e2m1", "e2m1", 16, (64, 32, 64), 8, 2, 3),
]

OLDER_CASES = [
    Dot(80, "bf16", (64, 64, 32), 4, 3, 4.5),
    Dot(80, "fp16", (32, 32, 64), 2, 1, 2.5, b_is_kn=True),
    Dot(80, "i8", (32, 32, 64), 4, 2, 2.5),
    Dot(89, "bf16", (128, 64, 32), 4, 2, 2.5, b_is_kn=True, relu=True),
    Dot(89, "fp8e4nv", (64, 64, 64), 4, 3, 4.5),
    Dot(89, "fp8e5", (16, 32, 128), 2, 2, 2.5, b_is_kn=True),
]

BOTH = (False, True)
ELEMENTS = ("fp16", "bf16", "fp8e4nv", "fp8e5", "i8")
TILINGS = (((16, 32, 32), 2, 2), ((64, 64, 32), 4, 1), ((128, 64, 64), 4, 3), ((128, 256, 32), 8, 3))
FP4_SCALINGS = [("e2m1", "e2m1", 32), ("e2m1", "e2m1", 16)]
SCALINGS = [("e4m3", "e4m3", 32), ("e4m3", "e2m1", 32), ("e2m1", "e4m3", 32), *FP4_SCALINGS]
SHAPES = ("32x32b", "16x64b", "16x128b", "16x256b")
MORE_CASES = [
    *(
        Dot(target, element, *tiling, 3.5, b_is_kn=b_is_kn)
        for target, element, tiling, b_is_kn in product((80, 89), ELEMENTS, TILINGS, BOTH)
        if not (target == 80 and element.startswith("fp8"))  # It has no tensor core for those.
    ),
    *(
        Dot(target, element, *tiling, 3.5, tma, b_is_kn)
        for target, element, tiling, tma, b_is_kn in product((90, 100, 120), ELEMENTS, TILINGS, BOTH, BOTH)
        if not (target == 120 and tma and tiling[0][1] == 256)  # Too large for its shared memory.
    ),
    *(  # Rows of 128 bytes, and each width of tcgen05.mma.
        Dot(100, element, (m, n, k), 4, 2, 2.5, tma=True, specialised=n == 128)
        for (element, k), m, n in product((("bf16", 64), ("fp8e4nv", 128)), (64, 128), (16, 32, 64, 128, 256))
    ),
    *(Dot(100, element, (128, 64, 64), 4, 2, 2.5, tma, relu=True) for element in ("fp16", "fp8e4nv") for tma in BOTH),
    Dot(100, "bf16", (256, 64, 32), 8, 2, 2.5),
    *(
        ScaledDot(100, *scaling, (128, n, k), warps, stages, 3)
        for scaling, (n, k, warps, stages) in product(
            SCALINGS, ((16, 128, 4, 1), (32, 256, 4, 2), (64, 128, 4, 3), (128, 128, 8, 2), (256, 128, 8, 2))
        )
    ),
    *(
        ScaledDot(100, *scaling, tile, 4, 2, 3, tma=True, specialised=specialised)
        for scaling, tile, specialised in product(SCALINGS, ((128, 128, 256), (128, 256, 128)), BOTH)
    ),
    *(RoundTrip((128, 64), warps, into, out_of) for warps, into, out_of in product((4, 8), SHAPES, SHAPES)),
    *(RoundTrip((64, 64), 4, into, out_of) for into, out_of in product(SHAPES[1:], SHAPES[1:])),
    RoundTrip((128, 128), 4, "cp", "32x32b"),
    *(
        ScaledDot(120, *scaling, *tiling, 2)
        for scaling, tiling in product(
            [*SCALINGS, ("e5m2", "e5m2", 32)], (((16, 16, 64), 1, 1), ((64, 32, 128), 4, 2), ((128, 64, 64), 8, 3))
        )
    ),
    *(ScaledDot(120, *each, (128, 128, 128), 8, 2, 3, tma=True) for each in (SCALINGS[0], *FP4_SCALINGS)),
]


@cache
def forms_of(case):
    with forms_used() as forms:
        case.check()
    return forms


def all_forms():
    return set().union(*map(forms_of, SOME_CASES + OLDER_CASES + MORE_CASES))


@pytest.mark.parametrize(
    "case",
    [
        *SOME_CASES,
        *(pytest.param(case, marks=pytest.mark.thorough) for case in OLDER_CASES),
        *(pytest.param(case, marks=pytest.mark.slow) for case in MORE_CASES if case not in SOME_CASES),
    ],
    ids=describe,
)
def test_the_result_has_the_tensor_cores_bits(case):
    assert forms_of(case) <= TRITONS_FORMS


@pytest.mark.slow
def test_each_listed_form_is_one_that_triton_uses():
    assert all_forms() == TRITONS_FORMS


def test_forms_name_the_opcode_and_the_modes_of_its_descriptors():
    forms = forms_of(Dot(100, "fp8e4nv", (128, 16, 128), 4, 3, 4.5, tma=True))
    opcode = "tcgen05.mma.cta_group::1.kind::f8f6f4"
    assert {opcode, f"{opcode}: M 128, N 16", f"{opcode}: B K-major, 128-byte swizzle"} <= forms
    assert not any("tcgen05.cp" in form or "MN-major" in form for form in forms)


def test_pipelined_loads_lack_the_proxy_fence_that_the_isa_asks_for():
    with pytest.raises(ptx.KernelFault, match=r"(?s)missing fence.*tl\.dot.*cp\.async\.cg.*tl\.load"):
        Dot(90, "fp16", (64, 64, 64), 4, 3, 4.5).check(check_proxy_fences=True)


def test_tensor_memory_lacks_the_fences_that_the_isa_asks_for():
    with pytest.raises(ptx.KernelFault, match=r"missing fence.*no tcgen05\.fence"):
        RoundTrip((128, 32), 4, "cp", "16x256b").check(check_proxy_fences=True)


if __name__ == "__main__":
    LISTING.write_text("".join(f"{form}\n" for form in sorted(all_forms())), encoding="utf-8")
