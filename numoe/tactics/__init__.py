"""The ways in which the kernels can run a layer. They differ in speed, and never in bits."""

from numoe.tactics.table import names

__all__ = ["names"]
