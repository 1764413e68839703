"""How products are summed: the plain definition, the compiled loops, and `mma`."""
