"""Small models in the place of those that the pages name, so that no test downloads anything."""

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GGUF_FILE = "Qwen3.5-35B-A3B-Q4_K_M.gguf"


def save_granite(folder):
    """With Granite's hidden size and experts per token, and a tokenizer. It skips the test without transformers."""
    from tests.numoe.torch_support import save_tokenizer, small_model

    sizes = {"hidden_size": 1024, "intermediate_size": 32, "head_dim": 16}
    small_model(**sizes, num_hidden_layers=6, num_experts_per_tok=8).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def save_gguf(folder):
    from tests.numoe.gguf.test_files import block, write

    return write(folder / GGUF_FILE, block(layer=5), keys={"block_count": 6})
