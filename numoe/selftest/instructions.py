"""Each architecture's tensor-core instructions, run one at a time beside `emulate.mma`."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

import emulate
from emulate.architectures import architecture_named
from numoe.selftest.corners import CORNERS, corner_operands
from numoe.selftest.scaled_corners import SCALED_CORNERS, scaled_operands
from ptx.targets import TARGETS


class ProbedInstruction(NamedTuple):
    arch: str
    family: str
    a: str
    b: str
    shape: tuple[int, int, int]  # M, N and K.
    scale: str | None = None
    span: int = 0  # How much of K shares a scale.

    @property
    def corners(self) -> list[str]:
        return list(SCALED_CORNERS if self.scale else CORNERS)

    def __str__(self) -> str:
        return f"{self.family} {self.a} x {self.b}" + f", {self.scale} scales" * bool(self.scale)


def _wgmma_instructions(arch: str) -> list[ProbedInstruction]:
    fp8_pairs = ("e4m3", "e4m3"), ("e5m2", "e5m2"), ("e4m3", "e5m2")
    return [
        *(ProbedInstruction(arch, "wgmma", a, b, (64, 8, 32)) for a, b in fp8_pairs),
        *(ProbedInstruction(arch, "wgmma", half, half, (64, 8, 16)) for half in ("bf16", "fp16")),
    ]


def _tiled_instructions(arch: str, family: str, m: int) -> list[ProbedInstruction]:
    """Those that the architecture has."""
    instruction, architecture = partial(ProbedInstruction, arch, family), architecture_named(arch)
    every = [
        *(instruction(half, half, (m, 16, 16)) for half in ("bf16", "fp16")),
        instruction("e4m3", "e4m3", (m, 16, 32)),
        *(instruction("e4m3", b, (m, 16, 32), "e8m0", 32) for b in ("e4m3", "e2m1")),
        *(instruction("e2m1", "e2m1", (m, 16, 64), *scales) for scales in (("e8m0", 32), ("e4m3", 16))),
    ]
    core_of = {True: architecture.block_scaled_core, False: architecture.tensor_core}
    return [each for each in every if core_of[each.scale is not None](each.a, each.b)]


_BY_MAINLOOP: dict[str, Callable[[str], list[ProbedInstruction]]] = {
    "wgmma": _wgmma_instructions,
    "tcgen05": partial(_tiled_instructions, family="tcgen05", m=128),
    "mma_sync": partial(_tiled_instructions, family="mma", m=64),
}
INSTRUCTIONS = {arch: _BY_MAINLOOP[target.mainloop](arch) for arch, target in TARGETS.items()}


class Products(NamedTuple):
    """What a device gave, d = c + a @ b.T, for a stack of tiles that go through the corners in turn."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    d: np.ndarray
    a_scale: np.ndarray | None = None
    b_scale: np.ndarray | None = None

    def tiles(self, index: Any) -> "Products":
        return Products._make(None if part is None else part[index] for part in self)


def measure(instruction: ProbedInstruction, run: Callable[..., object], rounds: int = 1) -> Products:
    """`run` is `ptx.interpret` or `ptx.runtime.cuda.run`."""
    _, family, a_type, b_type, shape, scale, span = instruction
    if scale is None:
        a, b, c, *scales = corner_operands(a_type, b_type, shape, rounds)
    else:
        a, b, c, *scales = scaled_operands(a_type, b_type, shape, scale, span, rounds)
    products = Products(a, b, c, c.copy(), *scales)
    module = import_module(f"numoe.selftest.{'wgmma' if family == 'wgmma' else 'blackwell'}_kernel")
    module.multiply(run, instruction, products)
    return products


def disagreement(products: Products, arch: str) -> str | None:
    """Where the emulator differs, NaN payloads included; None if nowhere."""
    tiles, names = map(products.tiles, range(len(products.d))), CORNERS if products.a_scale is None else SCALED_CORNERS
    emulated = np.stack([emulate.mma(*t[:3], arch=arch, a_scale=t.a_scale, b_scale=t.b_scale) for t in tiles])
    actual, expected = products.d.view(np.uint32), emulated.view(np.uint32)
    wrong = np.argwhere(actual != expected)
    if not len(wrong):
        return None
    counts, first = np.bincount(wrong[:, 0] % len(names), minlength=len(names)), tuple(wrong[0].tolist())
    corners = ", ".join(f"{count} in '{corner}'" for corner, count in zip(names, counts, strict=True) if count)
    return (
        f"{len(wrong)} of {actual.size} results differ ({corners}); "
        f"the first is at {list(first)}: {actual[first]:#010x}, expected {expected[first]:#010x}"
    )
