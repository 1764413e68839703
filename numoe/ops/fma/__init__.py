"""The float32 GEMV kernels for weights from GGUF files. They decode in registers and sum by FMAs, from sm_80 up."""
