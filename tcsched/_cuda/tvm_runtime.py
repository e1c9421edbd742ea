"""What must happen before TVM is imported to compile or run a model."""

import contextlib
import ctypes
import os
import sys
from pathlib import Path

from tcsched._base.errors import Refused
from tcsched._base.versions import require_pinned_tvm
from tcsched._cuda.driver import DEFAULT_CUDA, MOCK_DRIVER_VARIABLE
from tcsched._cuda.wheels import load_library
from tcsched._tvm.faults import CUDA_RUNTIME_LIBRARY


def prepare_tvm() -> None:
    require_pinned_tvm()
    load_cuda_runtime()


def load_cuda_runtime() -> None:
    """TVM quietly does without GPUs if it cannot find libcudart, and it does not look in the wheel.

    If TVM was imported first, its CUDA runtime is loaded now.
    """
    if MOCK_DRIVER_VARIABLE in os.environ:
        return
    # With no driver or no libcudart, all but running a model still works.
    with contextlib.suppress(OSError, Refused):
        _load_cudart()
        if (tvm := sys.modules.get("tvm")) and tvm.__file__:
            ctypes.CDLL(str(Path(tvm.__file__).parent / CUDA_RUNTIME_LIBRARY))


def _load_cudart() -> None:
    try:  # TVM will bind to one that is loaded already, such as PyTorch's, and a second would only lie beside it
        ctypes.CDLL(f"libcudart.so.{DEFAULT_CUDA}", os.RTLD_NOLOAD)
    except OSError:
        load_library(DEFAULT_CUDA, "cudart")
