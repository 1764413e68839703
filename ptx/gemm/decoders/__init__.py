"""Weights that are decoded to bf16 in registers: a file for each family, and the table that lists them."""
