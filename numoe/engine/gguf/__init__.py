"""The host side of the kernels for weights from GGUF files."""
