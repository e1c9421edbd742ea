"""Reaching a tensor's memory without a copy, and past TVM's Python wrappers, which cost more than a launch does."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

OBJECT_HEADER_BYTES = 24  # by the ffi's C ABI, an object's fields follow it, such as a tensor's DLTensor


def dltensor_address(tensor: Any) -> int:
    return tensor.__chandle__() + OBJECT_HEADER_BYTES


def allocator_like(shape: Sequence[int], dtype: str) -> Callable[[Any], Any]:
    """A function that allocates such a tensor on another's device, as `tvm.runtime.empty` does."""
    import tvm_ffi

    allocate = tvm_ffi.get_global_func("runtime.TVMTensorAllocWithScope")
    own_shape, own_dtype = tvm_ffi.Shape(shape), tvm_ffi.dtype(dtype)
    return lambda like: allocate(own_shape, own_dtype, like.device, None)


def flattened(result: Any) -> Iterator[Any]:
    """The tensors and numbers that a function of the virtual machine returned, perhaps in nested tuples."""
    if isinstance(result, int | float) or hasattr(result, "__dlpack__"):
        yield result
    elif result is not None:
        for part in result:
            yield from flattened(part)
