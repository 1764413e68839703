"""The kernels that only a backward pass launches. Their twins are in `emulate.layer.backward`."""
