"""Compiling, caching and launching kernels, on a GPU or in the interpreter."""
