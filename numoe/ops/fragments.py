"""The shapes in which a thread holds values in registers. Regrouping them costs no instruction."""

from typing import TypeAlias

from ptx.language import Floats, in_groups_of, repeated

RUN = 8
QUAD = 4

FloatRun: TypeAlias = Floats  # Eight neighbours in a row.
FloatQuad: TypeAlias = Floats  # Four neighbours, which one load or store moves.
FloatGrid: TypeAlias = tuple[Floats, ...]  # Rows of equal length.

run_of = repeated(RUN)
quads_of_run = in_groups_of(QUAD)
