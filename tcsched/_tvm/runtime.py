"""TVM's runtime libraries, loaded without `import tvm`, which also maps the compiler and takes seconds.

They are the files that TVM itself loads, in the same way, so it may be imported before or after.
"""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tcsched._tvm.without_pytorch import without_importing_pytorch

FFI = "libtvm_ffi.so"
RUNTIME, CUDA_RUNTIME, EXTRA_RUNTIME = "libtvm_runtime.so", "libtvm_runtime_cuda.so", "libtvm_runtime_extra.so"


def package_folder(package: str) -> Path:
    """Of `tvm` or `tvm_ffi`, which is not imported."""
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin, f"{package} is a dependency"
    return Path(spec.origin).parent


@functools.cache
def library_folder() -> Path:
    """Where `import tvm` takes its libraries from. A second copy of one would abort the process."""
    chosen = os.environ.get("TVM_LIBRARY_PATH")
    return Path(chosen) if chosen and Path(chosen, RUNTIME).is_file() else package_folder("tvm") / "lib"


def runtime_paths() -> list[Path]:
    own = (library_folder() / name for name in (RUNTIME, EXTRA_RUNTIME, CUDA_RUNTIME))
    return [package_folder("tvm_ffi") / "lib" / FFI, *own]


@functools.cache
def load_runtime() -> Any:
    """All but the CUDA runtime, which needs a driver. It returns `tvm_ffi`."""
    with without_importing_pytorch():
        import tvm_ffi

    ctypes.CDLL(str(library_folder() / RUNTIME), ctypes.RTLD_GLOBAL)
    ctypes.CDLL(str(library_folder() / EXTRA_RUNTIME))
    return tvm_ffi


def load_cuda_library() -> ctypes.CDLL:
    """It raises `OSError` unless the loader finds the driver and libcudart."""
    return ctypes.CDLL(str(library_folder() / CUDA_RUNTIME))


@functools.cache
def runtime_function(name: str) -> Callable[..., Any]:
    """One that the runtime's libraries register."""
    return load_runtime().get_global_func(name)


def cuda_device(ordinal: int) -> Any:
    return load_runtime().device("cuda", ordinal)


def has_cuda() -> bool:
    return runtime_function("runtime.RuntimeEnabled")("cuda")
