"""The GGUF kernels, for any architecture from sm_80 up."""

from collections.abc import Callable

from emulate.activations import Resolved
from numoe.ops.catalog import _kept
from numoe.ops.fma import by_list, by_token, floats
from numoe.ops.fma.operands import Team
from numoe.ops.fma.slots import VALUE_THREADS
from numoe.ops.fma.streams import Stream, one_stream, two_streams
from ptx.device import Kernel
from ptx.runtime.compiler import compile_kernel


def _stream(names: tuple[str, ...], arch: str) -> Stream:
    prefetches = int(arch.removeprefix("sm_")) >= 90  # Bulk prefetches came with Hopper.
    return one_stream(names[0], prefetches) if len(names) == 1 else two_streams(*names, prefetches)


def _compile(name: str, function: Callable[..., None], team: Team, arch: str) -> Kernel:
    return compile_kernel(function, threads=team.threads, arch=arch, name=name, resident=team.resident)


@_kept
def gate_and_up(names: tuple[str, str], activation: Resolved, team: Team, arch: str) -> Kernel:
    return _compile("gguf_gate_up", by_token.gate_and_up(_stream(names, arch), activation, team), team, arch)


@_kept
def down_and_sum(name: str, team: Team, arch: str) -> Kernel:
    return _compile("gguf_down_sum", by_token.down_and_sum(_stream((name,), arch), team), team, arch)


@_kept
def list_product(names: tuple[str, ...], activation: Resolved | None, team: Team, arch: str) -> Kernel:
    name = "gguf_lists" if activation is None else "gguf_lists_gate_up"
    return _compile(name, by_list.product(_stream(names, arch), activation, team), team, arch)


@_kept
def sum_slots(arch: str) -> Kernel:
    return compile_kernel(by_list.sum_slots, threads=VALUE_THREADS, arch=arch, name="gguf_sum_slots")


@_kept
def gather_floats(arch: str) -> Kernel:
    return compile_kernel(floats.gather, threads=VALUE_THREADS, arch=arch, name="gather_floats")


@_kept
def activate_floats(activation: Resolved, arch: str) -> Kernel:
    return compile_kernel(floats.activate(activation), threads=VALUE_THREADS, arch=arch, name="activate_floats")
