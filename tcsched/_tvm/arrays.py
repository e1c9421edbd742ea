"""TVM tensors and NumPy arrays over the same memory. TVM's own conversions copy, and DLPack has no bfloat16."""

import ctypes
import math
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
import tvm_ffi

from tcsched._tvm.tensors import dltensor_address
from tcsched._tvm.vm import view_as

_DEVICE_OFFSET = 8  # in a DLTensor, it follows the address


def tensor_over(array: np.ndarray) -> tvm_ffi.Tensor:
    """`array` must be contiguous."""
    if array.dtype == ml_dtypes.bfloat16:
        return view_as(tensor_over(array.view(np.uint16)), array.shape, "bfloat16")
    # Before 2.1, NumPy exports no read-only array through DLPack.
    writable = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    return tvm_ffi.from_dlpack(np.asarray(SimpleNamespace(__array_interface__=writable, owner=array)))


def tensor_at(address: int, shape: tuple[int, ...], dtype: str, device: Any) -> tvm_ffi.Tensor:
    """Over a device's memory, which it does not keep alive. TVM makes such a tensor only for the host's."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    interface = {"version": 3, "data": (address, False), "shape": (nbytes,), "typestr": "|u1"}
    tensor = view_as(tvm_ffi.from_dlpack(np.asarray(SimpleNamespace(__array_interface__=interface))), shape, dtype)
    place = (ctypes.c_int32 * 2).from_address(dltensor_address(tensor) + _DEVICE_OFFSET)
    place[:] = [device.dlpack_device_type(), device.index]
    return tensor


def array_over(tensor: tvm_ffi.Tensor) -> np.ndarray:
    """It is read-only."""
    if str(tensor.dtype) == "bfloat16":
        return array_over(view_as(tensor, tuple(tensor.shape), "uint16")).view(ml_dtypes.bfloat16)
    array = np.from_dlpack(tensor)
    array.flags.writeable = False
    return array
