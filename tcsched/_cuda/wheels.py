"""NVIDIA's libraries and headers, taken from their pip packages by path.

Asked for a library by name, the loader gives whichever it met first: PyTorch's, or a system toolkit's.
"""

import ctypes
import functools
from pathlib import Path

from tcsched._base.errors import Refused
from tcsched._base.versions import install_command, installed_file, installed_version

# For each major version of CUDA, the package that holds each part.
PACKAGES = {
    12: {
        "nvrtc": "nvidia-cuda-nvrtc-cu12",
        "nvfatbin": "nvidia-nvfatbin-cu12",
        "cudart": "nvidia-cuda-runtime-cu12",
        "crt": "nvidia-cuda-nvcc-cu12",
    },
    13: {
        "nvrtc": "nvidia-cuda-nvrtc",
        "nvfatbin": "nvidia-nvfatbin",
        "cudart": "nvidia-cuda-runtime",
        "crt": "nvidia-cuda-crt",
        "cccl": "nvidia-cuda-cccl",
    },
}
# A header of each part, as it is included, and the folder that this is relative to.
_HEADERS = {
    "cudart": ("include", "cuda_fp16.h"),
    "crt": ("include", "crt/mma.h"),
    "cccl": ("include/cccl", "cuda/std/cstdint"),
}


def remedy(cuda: int) -> str:
    if cuda == 12:
        return f"Install the cuda12 extra: {install_command('cuda12')}"
    return "Install tcsched again, with its dependencies."


def package_faults(cuda: int) -> list[str]:
    """What keeps this environment from building kernels with that version of CUDA, and from running them."""
    faults = []
    for package, majors in [*((name, (cuda,)) for name in PACKAGES[cuda].values()), ("cuda-bindings", PACKAGES)]:
        if (found := installed_version(package)) is None:
            faults.append(f"{package} is not installed")
        elif found.partition(".")[0] not in map(str, majors):
            faults.append(f"{package} is at {found}, and not {' or '.join(f'{major}.x' for major in majors)}")
    return faults


def library_path(cuda: int, name: str) -> Path:
    return _file(cuda, name, f"lib/lib{name}.so.{cuda}")


@functools.cache
def load_library(cuda: int, name: str) -> ctypes.CDLL:
    """`nvrtc`, `nvfatbin` or `cudart`. Its symbols stay out of the global scope, so nobody else's calls reach it."""
    path = library_path(cuda, name)
    # NVRTC asks for its builtins by name at its first compile, and only some releases look in their own folder.
    builtins = [_file(cuda, name, "lib/libnvrtc-builtins.so.*")] if name == "nvrtc" else []
    try:
        return [ctypes.CDLL(str(file), ctypes.RTLD_LOCAL) for file in (*builtins, path)][-1]
    except OSError as error:
        raise Refused(f"{PACKAGES[cuda][name]} does not load: {error}. {remedy(cuda)}") from None


@functools.cache
def include_folders(cuda: int) -> tuple[Path, ...]:
    folders = [
        _file(cuda, part, f"{folder}/{header}").parents[header.count("/")]
        for part, (folder, header) in _HEADERS.items()
        if part in PACKAGES[cuda]
    ]
    return tuple(dict.fromkeys(folders))


def _file(cuda: int, part: str, pattern: str) -> Path:
    package = PACKAGES[cuda][part]
    if path := installed_file(package, pattern):
        return path
    lack = f"has no {Path(pattern).name}" if installed_version(package) else "is not installed"
    raise Refused(f"CUDA {cuda}'s package {package} {lack}. {remedy(cuda)}")
