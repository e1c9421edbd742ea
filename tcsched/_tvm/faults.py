"""Keeping TVM from freeing GPU memory. After a kernel's fault every free fails, and TVM then aborts the process."""

import atexit
import ctypes
import functools
import gc
from pathlib import Path
from typing import Any

CUDA_RUNTIME_LIBRARY = Path("lib", "libtvm_runtime_cuda.so")  # within TVM's package


def never_free(value: Any) -> None:
    """Not even as the interpreter ends."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def clear_last_error() -> None:
    """TVM leaves a failed allocation as the CUDA runtime's last error, and PyTorch's next launch would report that."""
    import tvm

    # A library's handle also finds the symbols of the libcudart that it is bound to.
    ctypes.CDLL(str(Path(tvm.__file__).parent / CUDA_RUNTIME_LIBRARY)).cudaGetLastError()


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
