import pytest

from emulate.formats import Format, resolve_format
from emulate.recipe import Recipe, resolve_recipe

INT4 = Format("int4", block=(1, 32))
FP8_ROWS = Format("e4m3", global_scale="row")


@pytest.mark.parametrize(
    ("weights", "arch", "activations", "accumulator", "promote_every"),
    [
        ("fp8_block", "sm_90", "fp8_block", "wgmma_fp8", 128),
        ("fp8_block", "sm_120", "fp8_block", "f8f6f4", 128),
        ("bf16", "sm_90", "bf16", "f16", None),
        ("fp16", "sm_100", "fp16", "f16", None),
        (INT4, "sm_90", "bf16", "f16", None),
        (Format("int12", block=(1, 32)), "sm_90", "bf16", "fma", 32),
        ("uint4_g128", "sm_120", "bf16", "f16", None),
        (Format("int4", block=(1, 32), decode_to="bf16"), "sm_100", "bf16", "f16", None),
        (FP8_ROWS, "sm_90", FP8_ROWS, "wgmma_fp8", 128),
    ],
)
def test_default_recipes(weights, arch, activations, accumulator, promote_every):
    recipe = resolve_recipe(None, resolve_format(weights), arch)
    assert recipe == Recipe(activations=activations, accumulator=accumulator, promote_every=promote_every)
    assert resolve_recipe(recipe, resolve_format(weights), arch) == recipe


def test_a_recipe_says_how_it_sums():
    assert str(resolve_recipe(Recipe(accumulator="fma"), INT4, "sm_90")) == (
        "activations bf16; sums by fma (FMAs in order of K, rounded to nearest in float32); "
        "promoted to float32 every 32 of K"
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"promote_every": 256}, "the scale changes every 128"),
        ({"promote_every": 0}, "promote_every is 0"),
        ({"accumulator": "fp64"}, "accumulator is 'fp64'"),
        ({"activations": Format("e4m3", block=(2, 32))}, "does not fit activations"),
    ],
)
def test_impossible_recipes_are_named(fields, message):
    with pytest.raises(ValueError, match=message):
        resolve_recipe(Recipe(**fields), resolve_format("fp8_block"), "sm_90")
