"""From PTX to a cubin, by nvJitLink. The driver gets cubins, as it may be older than the compiler."""

import re

from cuda.bindings import nvjitlink
from numba.cuda.cudadrv import nvvm

from ptx.device import is_hopper_or_later


def assemble(text: str, arch: str) -> bytes:
    return assemble_with_log(text, arch)[0]


def assemble_with_log(text: str, arch: str) -> tuple[bytes, str]:
    """The cubin, and what the assembler says about registers and spills."""
    arch += "a" * is_hopper_or_later(arch)
    options = [f"-arch={arch}", "-lto", "-lineinfo", "-Xptxas=-v", "-verbose", "-no-cache"]
    linker = nvjitlink.create(len(options), options)
    try:
        program = _as_whole_program(text, arch)
        nvjitlink.add_data(linker, nvjitlink.InputType.LTOIR, program, len(program), "kernel")
        nvjitlink.complete(linker)
        return _read(linker, "linked_cubin"), _read(linker, "info_log").decode().rstrip("\0")
    except nvjitlink.nvJitLinkError as error:
        log = _read(linker, "error_log").decode().rstrip("\0")
        raise ValueError(f"the PTX does not assemble for {arch}: {log}") from error
    finally:
        nvjitlink.destroy(linker)


def _as_whole_program(text: str, arch: str) -> bytes:
    """Given plain PTX, nvJitLink assembles it as one unit of many, and so drops `setmaxnreg`. Link-time optimisation
    assembles a whole program, and passes a module's inline assembly through untouched.
    """
    body = re.sub(r"^\s*\.(version|target|address_size)\b.*", "", text, flags=re.MULTILINE)
    escaped = "".join(f"\\{byte:02X}" for byte in body.encode())
    library = nvvm.NVVM()
    major, minor = library.get_ir_version()[:2]
    module = (
        f'target triple = "nvptx64-nvidia-cuda"\ntarget datalayout = "{library.data_layout}"\nmodule asm "{escaped}"\n'
        f"!nvvmir.version = !{{!0}}\n!0 = !{{i32 {major}, i32 {minor}}}\n"
    )
    return nvvm.compile_ir(module, **{"arch": f"compute_{arch.removeprefix('sm_')}", "gen-lto": None})


def _read(linker: int, part: str) -> bytes:
    contents = bytearray(getattr(nvjitlink, f"get_{part}_size")(linker))
    getattr(nvjitlink, f"get_{part}")(linker, contents)
    return bytes(contents)
