"""What must happen before TVM is imported, and loading its runtime alone."""

import contextlib
import ctypes
import os
import sys
from pathlib import Path

from tcsched._base.errors import Refused
from tcsched._base.versions import require_pinned_tvm
from tcsched._cuda.driver import DEFAULT_CUDA, MOCK_DRIVER_VARIABLE
from tcsched._cuda.wheels import library_path, load_library
from tcsched._tvm.runtime import load_cuda_library, load_runtime, runtime_paths


def prepare_tvm() -> None:
    require_pinned_tvm()
    load_cuda_runtime()


def load_tvm_runtime() -> None:
    """All that running a model needs of TVM, and not its compiler."""
    require_pinned_tvm()
    load_runtime()
    load_cuda_runtime()


def runtime_libraries() -> list[Path]:
    """The files that a compiled model needs beside the driver, each after those that it depends on."""
    require_pinned_tvm()
    return [library_path(DEFAULT_CUDA, "cudart"), *runtime_paths()]


def load_cuda_runtime() -> None:
    """TVM quietly does without GPUs if it cannot find libcudart, and it does not look in the wheel.

    If the rest of TVM's runtime was loaded first, its CUDA runtime is loaded now.
    """
    # With no driver or no libcudart, all but running a model still works.
    with contextlib.suppress(OSError, Refused):
        if MOCK_DRIVER_VARIABLE not in os.environ:
            _load_cudart()
        if "tvm_ffi" in sys.modules:
            load_runtime()
            load_cuda_library()


def _load_cudart() -> None:
    try:  # TVM will bind to one that is loaded already, such as PyTorch's, and a second would only lie beside it
        ctypes.CDLL(f"libcudart.so.{DEFAULT_CUDA}", os.RTLD_NOLOAD)
    except OSError:
        load_library(DEFAULT_CUDA, "cudart")
