"""What must happen before TVM is imported to compile or run a model."""

import contextlib
import ctypes
import functools
import os
import sys
from pathlib import Path

from tcsched._cuda import MOCK_DRIVER_VARIABLE
from tcsched._versions import require_pinned_tvm

CUDA_RUNTIME_LIBRARY = Path("lib", "libtvm_runtime_cuda.so")  # within TVM's package


def prepare_tvm() -> None:
    require_pinned_tvm()
    _load_cuda_runtime()


@functools.cache
def _load_cuda_runtime() -> None:
    """TVM quietly does without GPUs if it cannot find libcudart, and it does not look in the wheel.

    If TVM was imported first, its CUDA runtime is loaded now.
    """
    if MOCK_DRIVER_VARIABLE in os.environ:
        return
    from cuda.pathfinder import load_nvidia_dynamic_lib

    load_nvidia_dynamic_lib("cudart")
    if (tvm := sys.modules.get("tvm")) and tvm.__file__:
        with contextlib.suppress(OSError):  # there is no driver
            ctypes.CDLL(str(Path(tvm.__file__).parent / CUDA_RUNTIME_LIBRARY))
