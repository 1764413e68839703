import pytest


@pytest.fixture
def folder(tmp_path):
    """A small checkpoint whose experts are stored apart, in bfloat16."""
    from tests.numoe.torch_support import small_model

    small_model("glm4_moe", moe_intermediate_size=256).save_pretrained(tmp_path)
    return tmp_path
