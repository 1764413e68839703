"""A program's new kernels compile beside each other, and all are ready before the first launch."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("numba_cuda", reason="needs the extra cu12 or cu13")

from numoe.ops import missing_kernels
from numoe.ops.compiled import KernelDefinition, compiled, compiled_as_is
from numoe.ops.gemm import gemm_definition, plain_kernel
from numoe.ops.program import Program
from numoe.tactics.table import gemm_kernels
from ptx.device import Kernel
from ptx.gemm.epilogues import plain_stores
from ptx.language import instruction, pipeline
from ptx.runtime import compiler
from ptx.runtime.interpreted_device import InterpretedDevice

_UNKNOWN = instruction("frobnicate;")


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMOE_CACHE_DIR", str(tmp_path))


def idle(unused: int) -> None:
    pass


@compiled
def idle_kernel(target, name, config=None):
    return KernelDefinition(idle, 32, name)


def test_a_kernel_is_assembled_while_the_next_compiles(monkeypatch, tmp_path):
    barrier, assemble = threading.Barrier(2), compiler.assemble

    def assemble_together(text, arch):
        barrier.wait(60)
        return assemble(text, arch)

    monkeypatch.setattr(compiler, "assemble", assemble_together)
    kernel = idle_kernel.__wrapped__
    program = Program(InterpretedDevice("sm_90"))
    program.launch(kernel("sm_90", "first"), 1, 0)
    program.launch(kernel("sm_90", "without_blocks"), 0, 0)
    assert [(type(launch.kernel), launch.kernel.name) for launch in program.launches] == [(Kernel, "first")]
    assert len(list((tmp_path / "kernels").iterdir())) == 2


@pytest.fixture
def begun(monkeypatch):
    """The names of the kernels that the caller compiles, with one other process to help."""
    names, begin_kernel = [], compiler.begin_kernel

    def note(**definition):
        names.append(definition["name"])
        return begin_kernel(**definition)

    monkeypatch.setenv("NUMOE_COMPILE_PROCESSES", "1")
    monkeypatch.setattr("numoe.ops.compiled.begin_kernel", note)
    return names


@pytest.mark.parametrize("cache", ["kept", "not kept"])
def test_the_caller_compiles_the_largest_kernel_and_whatever_another_process_leaves(cache, begun, tmp_path):
    if cache == "not kept":
        (tmp_path / "kernels").touch()
    program = Program(InterpretedDevice("sm_90"))
    for name, shared_bytes in ("small", 0), ("large", 1024):
        program.launch(idle_kernel.__wrapped__("sm_90", name), 1, 0, shared_bytes=shared_bytes)
    assert [launch.kernel.name for launch in program.launches] == ["small", "large"]
    assert begun == (["large"] if cache == "kept" else ["large", "small"])


def test_kernels_of_one_configuration_stay_in_one_process(begun):
    tactics, program = gemm_kernels("sm_90", "bf16").tactics, Program(InterpretedDevice("sm_90"))
    for name, tactic in ("first", "wide"), ("second", "wide"), ("third", "narrow16"):
        program.launch(idle_kernel.__wrapped__("sm_90", name, tactics[tactic].config), 1, 0)
    assert [launch.kernel.name for launch in program.launches] == ["first", "second", "third"]
    assert begun == ["first", "second"]


def test_a_second_epilogue_compiles_no_loader_or_mainloop_again(monkeypatch):
    config, names, compile_one = gemm_kernels("sm_90", "fp8_block").tactics["wide"].config, [], pipeline._compile

    def note(function, *arguments, **options):
        names.append(function.__name__)
        return compile_one(function, *arguments, **options)

    def begin(epilogue):
        compiler.begin_kernel(**gemm_definition("gemm", config, epilogue)._asdict())

    begin(plain_stores(config))
    monkeypatch.setattr(pipeline, "_compile", note)
    begin(plain_stores(config))
    assert "kernel" in names and not {"weight_warp", "token_warps", "promoting_mainloop", "adjust"} & set(names)


def test_a_kernel_that_only_the_caller_knows_is_compiled_there_in_silence(monkeypatch, capfd):
    def build(target, name):
        return KernelDefinition(idle, 32, name)

    local = compiled(build)
    build.__module__, build.__qualname__ = "__main__", "kernel_of_a_script"
    monkeypatch.setattr("__main__.kernel_of_a_script", of_a_script := compiled(build), raising=False)
    monkeypatch.setenv("NUMOE_COMPILE_PROCESSES", "1")
    program, names = Program(InterpretedDevice("sm_90")), ["a", "b", "c", "d"]
    for kernel, name in zip((local, local, local, of_a_script), names, strict=True):
        program.launch(kernel("sm_90", name), 1, 0)
    assert [launch.kernel.name for launch in program.launches] == names
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("cores", "memory", "processes"),
    [("max 100000", "max", 8), ("200000 100000", "max", 0), ("550000 100000", "max", 3), ("max 100000", 9 << 30, 2)],
)
def test_a_containers_limits_bound_the_processes(cores, memory, processes, monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text(f"{cores}\n")
    (tmp_path / "memory.max").write_text(f"{memory}\n")
    monkeypatch.delenv("NUMOE_COMPILE_PROCESSES")
    monkeypatch.setattr(missing_kernels, "_CONTAINER", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert missing_kernels._most_processes() == processes


def test_a_wrong_number_of_processes_is_named(monkeypatch):
    monkeypatch.setenv("NUMOE_COMPILE_PROCESSES", "-1")
    program = Program(InterpretedDevice("sm_90"))
    for name in "first", "second":
        program.launch(idle_kernel.__wrapped__("sm_90", name), 1, 0)
    with pytest.raises(ValueError, match="NUMOE_COMPILE_PROCESSES is '-1'"):
        program.finish()


def test_a_kernel_that_does_not_assemble_is_named_before_anything_runs():
    @compiled_as_is(32)
    def faulty(unused: int) -> None:
        _UNKNOWN()

    program = Program(InterpretedDevice("sm_90"))
    program.launch(faulty("sm_90"), 1, 0)
    with pytest.raises(ValueError, match=r"(?s)does not assemble.*frobnicate.*The kernel is faulty"):
        program.finish()


@pytest.mark.slow
def test_nvvm_and_the_assembler_give_the_same_kernels_in_many_threads(monkeypatch):
    finishes = []
    monkeypatch.setattr("numoe.ops.compiled.cached_kernel", lambda key, begin: finishes.append(begin()))
    for arch in ("sm_80", "sm_90", "sm_100", "sm_120"):
        plain_kernel.__wrapped__(arch, gemm_kernels(arch, "bf16").tactics["narrow16"].config).begin()
    alone = [finish().cubin for finish in finishes]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda finish: finish().cubin, finishes * 4)) == alone * 4
