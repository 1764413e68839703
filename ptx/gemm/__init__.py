"""The grouped GEMM: one frame, whose loaders, mainloop, ragged axis and epilogue are chosen apart."""
