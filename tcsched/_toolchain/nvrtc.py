"""CUDA text to PTX and cubin, with the NVRTC that the wheels install. No driver and no toolkit are needed."""

import base64
import dataclasses
import functools
import importlib.metadata
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tcsched._errors import Failed
from tcsched._runtime.kernel import Resources
from tcsched._toolchain import cache
from tcsched._tvm.preamble import LIGHT_PREAMBLE, with_light_preamble

# No fast-math. `--no-cache` keeps NVRTC from loading the driver to look for a cache of its own.
_OPTIONS = ("--std=c++17", "--ptxas-options=-v", "--no-cache")
_HEADERS = {"nvidia-cuda-runtime": "cuda_fp16.h", "nvidia-cuda-cccl": "cccl/cuda/std/cstdint"}
_PERFORMANCE_WARNING = re.compile(r"Potential Performance Loss: (.*)|^(.*setmaxnreg.*ignored.*)", re.MULTILINE)


class CompileError(Failed):
    """NVRTC rejected generated code."""


@dataclass(frozen=True)
class Binary:
    ptx: str
    cubin: bytes
    resources: Resources


@functools.cache
def compiler_version() -> str:
    return importlib.metadata.version("nvidia-cuda-nvrtc")


def compile_cuda(source: str, arch: str) -> Binary:
    """Compile, or read the cache. Threads may call this at once, and run in parallel."""
    key = cache.digest(source, arch, _OPTIONS, LIGHT_PREAMBLE, compiler_version())
    if stored := cache.load("binaries", key):
        resources = Resources(**{**stored["resources"], "warnings": tuple(stored["resources"]["warnings"])})
        return Binary(stored["ptx"], base64.b64decode(stored["cubin"]), resources)
    binary = _run_nvrtc(with_light_preamble(source), arch)
    cache.store("binaries", key, {**dataclasses.asdict(binary), "cubin": base64.b64encode(binary.cubin).decode()})
    return binary


def fatbin(ptx: str, cubin: bytes, arch: str) -> bytes:
    """One image with the cubin for a GPU and, uncompressed, the PTX for the emulator."""
    from cuda.bindings import nvfatbin

    number, text = arch.removeprefix("sm_"), ptx.encode() + b"\0"
    handle = nvfatbin.create(["-compress=false"], 1)
    try:
        try:  # the driver goes by this label, and must not offer an `a` arch's code to a later GPU
            nvfatbin.add_cubin(handle, cubin, len(cubin), number, "tcsched")
        except nvfatbin.nvFatbinError:  # an older nvFatbin wants the bare number
            nvfatbin.add_cubin(handle, cubin, len(cubin), number.rstrip("a"), "tcsched")
        nvfatbin.add_ptx(handle, text, len(text), number, "tcsched", "")
        image = bytearray(nvfatbin.size(handle))
        nvfatbin.get(handle, image)
    finally:
        nvfatbin.destroy(handle)
    return bytes(image)


@functools.cache
def _include_options() -> tuple[str, ...]:
    folders = []
    for package, header in _HEADERS.items():
        found = [file for file in importlib.metadata.files(package) or () if file.match(f"include/{header}")]
        if not found:
            raise Failed(f"the package {package} has no {header}. Install it again; `tcsched doctor` says more.")
        folders.append(str(found[0].locate()).removesuffix(header.removeprefix("cccl/")))
    return tuple(f"--include-path={Path(folder)}" for folder in folders)


def _run_nvrtc(source: str, arch: str) -> Binary:
    from cuda.bindings import nvrtc

    def read(size_of: Any, get: Any) -> bytes:
        buffer = b" " * size_of(program)[1]
        get(program, buffer)
        return buffer

    options = [option.encode() for option in (f"--gpu-architecture={arch}", *_OPTIONS, *_include_options())]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            errors = [line for line in log.splitlines() if re.search("error|fatal", line)]
            raise CompileError(f"NVRTC failed for {arch}: " + "\n".join(errors[:5] or [status.name, log])[:1500])
        ptx = read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).rstrip(b"\0").decode()
        return Binary(ptx, read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), read_resources(log))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def read_resources(ptxas_log: str) -> Resources:
    def worst(pattern: str) -> int:
        return max(map(int, re.findall(pattern, ptxas_log)), default=0)

    return Resources(
        registers=worst(r"Used (\d+) registers"),
        stack_bytes=worst(r"(\d+) bytes stack frame"),
        spill_bytes=worst(r"(\d+) bytes spill stores"),
        warnings=tuple((loss or ignored).strip() for loss, ignored in _PERFORMANCE_WARNING.findall(ptxas_log)),
    )
