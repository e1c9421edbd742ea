"""CUDA text to PTX and cubin, with the NVRTC that the wheels install. No driver and no toolkit are needed.

It is called through ctypes, since cuda-bindings holds one NVRTC for the whole process, and takes any that is loaded.
"""

import ctypes
import functools
import os
import re
from dataclasses import dataclass

import msgspec

from tcsched._base import cache
from tcsched._base.errors import Failed, Refused
from tcsched._base.versions import installed_version
from tcsched._cuda.binary import Resources
from tcsched._cuda.driver import DEFAULT_CUDA
from tcsched._cuda.wheels import PACKAGES, include_folders, load_library
from tcsched._tvm.preamble import LIGHT_PREAMBLE, with_light_preamble

_OPTIONS = ("--std=c++17", "--ptxas-options=-v")  # no fast-math
_FIRST_WITH_CACHE = (12, 9)  # from which NVRTC loads the driver, to look for a cache of its own, unless told not to
_PERFORMANCE_WARNING = re.compile(r"Potential Performance Loss: (.*)|^(.*setmaxnreg.*ignored.*)", re.MULTILINE)


class CompileError(Failed):
    """NVRTC rejected generated code."""


@dataclass(frozen=True)
class Binary:
    ptx: str
    cubin: bytes
    resources: Resources


@functools.cache
def compiler_version(cuda: int = DEFAULT_CUDA) -> str:
    """Of the library that is loaded. It knows two numbers of its version, and its package the third."""
    loaded, packaged = ".".join(map(str, _release(cuda))), installed_version(PACKAGES[cuda]["nvrtc"]) or ""
    return packaged if packaged.startswith(f"{loaded}.") else loaded


@functools.cache
def compiler_key(cuda: int) -> tuple[str | None, ...]:
    """What a cached binary depends on. The headers need not be of NVRTC's release, since PyTorch pins only some."""
    return compiler_version(cuda), *(installed_version(PACKAGES[cuda][part]) for part in ("cudart", "crt"))


def supports(cuda: int, arch: str) -> bool:
    return int(arch.removeprefix("sm_").rstrip("af")) in _capabilities(cuda)


def require_arch(cuda: int, arch: str) -> None:
    if not supports(cuda, arch):
        or_later = f", or build with CUDA {DEFAULT_CUDA}" if cuda < DEFAULT_CUDA else ""
        raise Refused(
            f"NVRTC {compiler_version(cuda)} cannot compile for {arch}. "
            f"Install a later {PACKAGES[cuda]['nvrtc']} if one has it (PyTorch pins its own){or_later}."
        )


def compile_cuda(source: str, arch: str, cuda: int = DEFAULT_CUDA) -> Binary:
    """Compile, or read the cache. Threads may call this at once, and run in parallel."""
    key = cache.digest(source, arch, _OPTIONS, LIGHT_PREAMBLE, compiler_key(cuda))
    if stored := cache.load("binaries", key):
        return msgspec.convert(stored, Binary)
    require_arch(cuda, arch)
    binary = _run_nvrtc(with_light_preamble(source), arch, cuda)
    cache.store("binaries", key, msgspec.to_builtins(binary))
    return binary


def _release(cuda: int) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    load_library(cuda, "nvrtc").nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _capabilities(cuda: int) -> list[int]:
    nvrtc, count = load_library(cuda, "nvrtc"), ctypes.c_int()
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    capabilities = (ctypes.c_int * count.value)()
    nvrtc.nvrtcGetSupportedArchs(capabilities)
    return list(capabilities)


def _run_nvrtc(source: str, arch: str, cuda: int) -> Binary:
    nvrtc, program = load_library(cuda, "nvrtc"), ctypes.c_void_p()
    nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p

    def check(status: int, log: str = "") -> None:
        if status:
            errors = [line for line in log.splitlines() if re.search("error|fatal", line)]
            lines = errors[:5] or [nvrtc.nvrtcGetErrorString(status).decode(), log]
            raise CompileError(f"NVRTC failed for {arch}: " + "\n".join(lines)[:1500])

    def read(part: str) -> bytes:
        size = ctypes.c_size_t()
        check(nvrtc[f"nvrtcGet{part}Size"](program, ctypes.byref(size)))
        buffer = ctypes.create_string_buffer(size.value)
        check(nvrtc[f"nvrtcGet{part}"](program, buffer))
        return buffer.raw

    options = [f"--gpu-architecture={arch}", *_OPTIONS, *(f"--include-path={path}" for path in include_folders(cuda))]
    options += ["--no-cache"] if _release(cuda) >= _FIRST_WITH_CACHE else []
    encoded = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
    check(nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None))
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(options), encoded)
        log = read("ProgramLog").rstrip(b"\0").decode(errors="replace")
        check(status, log)
        return Binary(read("PTX").rstrip(b"\0").decode(), read("CUBIN"), read_resources(log))
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def read_resources(ptxas_log: str) -> Resources:
    def worst(pattern: str) -> int:
        return max(map(int, re.findall(pattern, ptxas_log)), default=0)

    return Resources(
        registers=worst(r"Used (\d+) registers"),
        stack_bytes=worst(r"(\d+) bytes stack frame"),
        spill_bytes=worst(r"(\d+) bytes spill stores"),
        warnings=tuple((loss or ignored).strip() for loss, ignored in _PERFORMANCE_WARNING.findall(ptxas_log)),
    )
