"""TVM's runtime through the C ABI of its ffi, for a pack. `tvm_ffi` is built for one version of Python."""

import ctypes
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tcsched._base.errors import Failed
from tcsched._tvm.runtime import CUDA_RUNTIME, EXTRA_RUNTIME, FFI, RUNTIME
from tcsched._tvm.tensors import OBJECT_HEADER_BYTES

# Type indices, from the ffi's c_api.h. All from `_OBJECT` on are reference-counted.
_NONE, _INT, _BOOL, _DTYPE, _DEVICE, _C_STRING = 0, 1, 2, 5, 6, 8
_OBJECT, _FUNCTION, _TENSOR, _ARRAY = 64, 68, 70, 71
_CPU, _CUDA, _POOLED_ALLOCATOR = 1, 2, 2
_DLPACK_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}  # by NumPy's kind
_DLTENSOR = struct.Struct("<Q8xiBB2xQ8xQ")  # its address, rank, type code, bits, shape and offset


class _Value(ctypes.Structure):
    """`TVMFFIAny`."""

    _fields_ = (("type_index", ctypes.c_int32), ("padding", ctypes.c_uint32), ("bits", ctypes.c_int64))


class _Text(ctypes.Structure):
    """`TVMFFIByteArray`."""

    _fields_ = (("start", ctypes.c_char_p), ("size", ctypes.c_size_t))


class Object:
    """A reference to one of TVM's objects. A function can be called."""

    def __init__(self, ffi: ctypes.CDLL, type_index: int, handle: int) -> None:
        self._ffi, self.value = ffi, _Value(type_index, 0, handle)

    def __del__(self) -> None:
        self._ffi.TVMFFIObjectDecRef(ctypes.c_void_p(self.value.bits))

    def __call__(self, *arguments: Any) -> Any:
        held = [each.encode() if isinstance(each, str) else each for each in arguments]
        values, result = (_Value * len(held))(*map(_as_value, held)), _Value()
        if self._ffi.TVMFFIFunctionCall(ctypes.c_void_p(self.value.bits), values, len(held), ctypes.byref(result)):
            raise Failed(_last_error(self._ffi))
        if result.type_index >= _OBJECT:
            return Object(self._ffi, result.type_index, result.bits)
        return None if result.type_index == _NONE else result.bits


class Tensor:
    """What a tensor's `DLTensor` says. It keeps the tensor alive."""

    def __init__(self, owner: Object) -> None:
        fields = ctypes.string_at(owner.value.bits + OBJECT_HEADER_BYTES, _DLTENSOR.size)
        address, rank, code, bits, shape, offset = _DLTENSOR.unpack(fields)
        kind = next(kind for kind, own in _DLPACK_CODES.items() if own == code)
        self.owner, self.address, self.dtype = owner, address + offset, np.dtype(f"{kind}{bits // 8}").name
        self.shape = tuple((ctypes.c_int64 * rank).from_address(shape))


class Runtime:
    """The libraries in `folder`, on the first GPU. Memory comes from TVM's own pool, so use only one stream."""

    def __init__(self, folder: Path) -> None:
        self._ffi = ctypes.CDLL(str(folder / FFI), ctypes.RTLD_GLOBAL)
        for name in (RUNTIME, EXTRA_RUNTIME, CUDA_RUNTIME):
            ctypes.CDLL(str(folder / name), ctypes.RTLD_GLOBAL)

    def use_stream(self, stream: int) -> None:
        self._ffi.TVMFFIEnvSetStream(_CUDA, 0, ctypes.c_void_p(stream), None)

    def start_machine(self, library: Path) -> Object:
        machine = self.function_of(self._function("ffi.ModuleLoadFromFile")(str(library)), "vm_load_executable")()
        self.function_of(machine, "vm_initialization")(_CUDA, 0, _POOLED_ALLOCATOR, _CPU, 0, _POOLED_ALLOCATOR)
        return machine

    def function_of(self, module: Object, name: str) -> Object:
        return self._function("ffi.ModuleGetFunction")(module, name, False)

    def empty(self, shape: Sequence[int], dtype: str) -> Tensor:
        kind = np.dtype(dtype)
        as_dlpack = _Value(_DTYPE, 0, _DLPACK_CODES[kind.kind] | 8 * kind.itemsize << 8 | 1 << 16)  # of one lane
        allocate = self._function("runtime.TVMTensorAllocWithScope")
        return Tensor(allocate(self._function("ffi.Shape")(*shape), as_dlpack, _Value(_DEVICE, 0, _CUDA), None))

    def array(self, items: Sequence[Any]) -> Object:
        return self._function("ffi.Array")(*items)

    def tensors_in(self, result: Object) -> list[Tensor]:
        """Of a function of the machine, perhaps in nested tuples."""
        if result.value.type_index == _TENSOR:
            return [Tensor(result)]
        assert result.value.type_index == _ARRAY
        count, item = self._function("ffi.ArraySize")(result), self._function("ffi.ArrayGetItem")
        return [tensor for index in range(count) for tensor in self.tensors_in(item(result, index))]

    def _function(self, name: str) -> Object:
        handle = ctypes.c_void_p()
        self._ffi.TVMFFIFunctionGetGlobal(ctypes.byref(_Text(name.encode(), len(name))), ctypes.byref(handle))
        assert handle.value, f"TVM's runtime registers {name}"
        return Object(self._ffi, _FUNCTION, handle.value)


def _as_value(argument: Any) -> _Value:
    match argument:
        case _Value():
            return argument
        case Object():
            return argument.value
        case Tensor():
            return argument.owner.value
        case None:
            return _Value()
        case bytes():
            return _Value(_C_STRING, 0, ctypes.cast(ctypes.c_char_p(argument), ctypes.c_void_p).value)
    return _Value(_BOOL if isinstance(argument, bool) else _INT, 0, argument)


def _last_error(ffi: ctypes.CDLL) -> str:
    handle = ctypes.c_void_p()
    ffi.TVMFFIErrorMoveFromRaised(ctypes.byref(handle))
    _kind, message = (_Text * 2).from_address((handle.value or 0) + OBJECT_HEADER_BYTES)
    text = message.start[: message.size].decode(errors="replace")
    ffi.TVMFFIObjectDecRef(handle)
    return text
