"""What a bug report says about the machine: packages, loaded libraries, the driver and the environment."""

import contextlib
import ctypes
import os
import platform
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from tcsched._cuda.driver import version_text

_PACKAGES = re.compile(
    r"tcsched|apache-tvm.*|cuda-.*|nvidia-.*|cupy.*|jax.*|torch|triton|onnx.*|numpy|ml-dtypes|xgboost.*|click|rich"
)
_LIBRARIES = re.compile(r"(libcuda|libcudart|libnvrtc-builtins|libnvrtc|libnvfatbin|libtvm\w*|_libtcemu)[-.].*")
# By name, not by prefix: NVIDIA_API_KEY is a secret.
_VARIABLES = (
    "CUDA_DEVICE_ORDER",
    "CUDA_FORCE_PTX_JIT",
    "CUDA_HOME",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_MODULE_LOADING",
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
    "CUDA_MPS_PIPE_DIRECTORY",
    "CUDA_PATH",
    "CUDA_VISIBLE_DEVICES",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "NVIDIA_DRIVER_CAPABILITIES",
    "NVIDIA_VISIBLE_DEVICES",
    "PYTHONPATH",
    "TCSCHED_CACHE_DIR",
    "TCSCHED_CUDA",
    "TCSCHED_MOCK_DRIVER",
    "TVM_HOME",
    "TVM_LIBRARY_PATH",
)


def describe_python() -> dict[str, str]:
    return {"version": platform.python_version(), "executable": sys.executable, "platform": platform.platform()}


def packages() -> list[dict[str, str]]:
    """Where a package is installed twice, both are listed, in the order of the import path."""
    found = []
    for each in metadata.distributions():
        name = re.sub(r"[_.]", "-", (each.metadata["Name"] or "").lower())
        if _PACKAGES.fullmatch(name):
            found.append({"name": name, "version": each.version, "path": str(each.locate_file(""))})
    return sorted(found, key=lambda package: package["name"])


def environment() -> dict[str, str]:
    return {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def kernel_module() -> str | None:
    """The driver's part in the kernel. With `cuda-compat`, libcuda is of a later release than this."""
    with contextlib.suppress(OSError):
        return Path("/proc/driver/nvidia/version").read_text(errors="replace").partition("\n")[0]
    return None


def loaded_libraries() -> list[dict[str, Any]]:
    """Those of CUDA and TVM that this process has mapped, whoever loaded them."""
    try:
        lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    except OSError:
        return []
    paths = sorted({Path(line[line.index("/") :]) for line in lines if "/" in line})
    matches = ((path, _LIBRARIES.fullmatch(path.name)) for path in paths)
    return [{"name": m[1], "version": _version(m[1], path), "path": str(path)} for path, m in matches if m]


def _version(name: str, path: Path) -> str | None:
    """The CUDA version that the library itself reports."""
    first, second = ctypes.c_int(), ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        if function := {"libcuda": "cuDriverGetVersion", "libcudart": "cudaRuntimeGetVersion"}.get(name):
            return None if ctypes.CDLL(str(path))[function](ctypes.byref(first)) else version_text(first.value)
        if function := {"libnvrtc": "nvrtcVersion", "libnvfatbin": "nvFatbinVersion"}.get(name):
            failed = ctypes.CDLL(str(path))[function](ctypes.byref(first), ctypes.byref(second))
            return None if failed else f"{first.value}.{second.value}"
    return None
