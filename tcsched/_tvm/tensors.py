"""Making and copying TVM's tensors with its runtime alone. TVM's Python wrappers also cost more than a launch does."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tcsched._tvm.runtime import load_runtime, runtime_function

OBJECT_HEADER_BYTES = 24  # by the ffi's C ABI, an object's fields follow it, such as a tensor's DLTensor


def dltensor_address(tensor: Any) -> int:
    return tensor.__chandle__() + OBJECT_HEADER_BYTES


def empty(shape: Sequence[int], dtype: str, device: Any) -> Any:
    ffi = load_runtime()
    return runtime_function("runtime.TVMTensorAllocWithScope")(ffi.Shape(shape), ffi.dtype(dtype), device, None)


def allocator_like(shape: Sequence[int], dtype: str) -> Callable[[Any], Any]:
    """A function that allocates such a tensor on another's device."""
    ffi, allocate = load_runtime(), runtime_function("runtime.TVMTensorAllocWithScope")
    own_shape, own_dtype = ffi.Shape(shape), ffi.dtype(dtype)
    return lambda like: allocate(own_shape, own_dtype, like.device, None)


def uploaded(array: np.ndarray, device: Any) -> Any:
    """A copy of `array` on the device, which is complete when this returns."""
    array, tensor = np.asarray(array, order="C"), empty(array.shape, str(array.dtype), device)
    runtime_function("runtime.TVMTensorCopyFromBytes")(tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)
    return tensor


def copy_tensor(target: Any, source: Any) -> None:
    """On the default stream, which waits for no other."""
    runtime_function("runtime.TVMTensorCopyFromTo")(source, target)


def synchronize(device: Any, stream: int = 0) -> None:
    runtime_function("runtime.Device_StreamSync")(device, stream)


def flattened(result: Any) -> Iterator[Any]:
    """The tensors and numbers that a function of the virtual machine returned, perhaps in nested tuples."""
    if isinstance(result, int | float) or hasattr(result, "__dlpack__"):
        yield result
    elif result is not None:
        for part in result:
            yield from flattened(part)
