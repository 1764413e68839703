"""The kernels for weights from GGUF files. They decode in registers and sum by float32 FMAs, from sm_80 up."""
