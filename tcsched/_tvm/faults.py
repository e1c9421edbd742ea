"""Keeping TVM from freeing GPU memory. After a kernel's fault every free fails, and TVM then aborts the process."""

import atexit
import ctypes
import functools
import gc
from typing import Any

from tcsched._tvm.runtime import load_cuda_library


def never_free(value: Any) -> None:
    """Not even as the interpreter ends."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def clear_last_error() -> None:
    """TVM leaves a failed allocation as the CUDA runtime's last error, and PyTorch's next launch would report that."""
    # A library's handle also finds the symbols of the libcudart that it is bound to.
    load_cuda_library().cudaGetLastError()


def abandon_gpu_tensors() -> None:
    """All of TVM's that Python holds, the caller's too, so that the program lives to report the fault."""
    import tvm_ffi

    for value in gc.get_objects():
        if issubclass(type(value), tvm_ffi.Tensor) and value.__chandle__() and value.device.type == "cuda":
            never_free(value)


@functools.cache
def abandon_gpu_tensors_at_exit() -> None:
    """A fault may be waiting that nothing has seen yet, and the process's end frees the memory anyway."""
    atexit.register(abandon_gpu_tensors)
