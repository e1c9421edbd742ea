"""Reading a DLPack capsule. It is never consumed, so its own destructor releases it."""

import ctypes
import struct
import sys
from typing import Any, TypeAlias

from tcsched._base.errors import Refused
from tcsched._cuda.tensors.layout import Layout, row_major_strides

VERSION = (1, 0)
_IN_HOST_MEMORY = (1, 3)  # kDLCPU and kDLCUDAHost
ON_GPU = (2, 13)  # kDLCUDA and kDLCUDAManaged
LEGACY_DEFAULT_STREAM = 1  # the protocol forbids 0
NO_SYNCHRONISATION = -1

_READ_ONLY, _IS_COPIED = 1, 2
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMED_CODES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}

# DLTensor: data, then device, ndim and dtype as they are, then shape, strides and byte_offset. A versioned one follows
# its version, two pointers and its flags.
_read_tensor = struct.Struct("=Q8si4sQQQ").unpack_from
_read_head, _HEAD_BYTES = struct.Struct("=I20xQ").unpack_from, 32
# Reading through one view of the whole address space is several times faster than ctypes' own structures.
_MEMORY: Any = (ctypes.c_char * sys.maxsize).from_address(0)

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

# All but a tensor's address, undecoded, for use as a key: flags, device, dtype, shape and strides.
Fields: TypeAlias = tuple[int, bytes, bytes, bytes, bytes]


def export(tensor: Any, stream: int | None) -> Any:
    try:
        return tensor.__dlpack__(stream=stream, max_version=VERSION)
    except TypeError:  # a producer from before DLPack 1.0
        return tensor.__dlpack__(stream=stream)


def read_capsule(capsule: Any) -> tuple[int, Fields]:
    """The address of the first element, and the rest."""
    try:
        pointer = _capsule_pointer(capsule, b"dltensor_versioned")
    except ValueError:
        return read_tensor(_capsule_pointer(capsule, b"dltensor"))
    major, flags = _read_head(_MEMORY, pointer)
    if major != VERSION[0]:
        raise Refused(f"it speaks DLPack {major}, and tcsched reads DLPack {VERSION[0]}.")
    return read_tensor(pointer + _HEAD_BYTES, flags)


def read_tensor(pointer: int, flags: int = 0) -> tuple[int, Fields]:
    """The same, from the address of a DLTensor."""
    data, device, ndim, dtype, shape, strides, offset = _read_tensor(_MEMORY, pointer)
    span = 8 * ndim
    strides = _MEMORY[strides : strides + span] if strides else b""
    return data + offset, (flags, device, dtype, _MEMORY[shape : shape + span], strides)


def layout_of(fields: Fields) -> Layout:
    flags, device, dtype, shape_bytes, stride_bytes = fields
    kind, ordinal = struct.unpack("=ii", device)
    if kind not in (*_IN_HOST_MEMORY, *ON_GPU):
        raise Refused(f"it is on a device of DLPack's kind {kind}, which is not an NVIDIA GPU.")
    code, bits, lanes = struct.unpack("=BBH", dtype)
    name = _NAMED_CODES.get(code) or f"{_KINDS.get(code, f'code{code}_')}{bits}"
    shape, strides = (tuple(memoryview(raw).cast("q")) for raw in (shape_bytes, stride_bytes))
    return Layout(
        dtype=name if lanes == 1 else f"{name}x{lanes}",
        itemsize=-(-bits * lanes // 8),
        shape=shape,
        strides=strides or row_major_strides(shape),
        gpu=ordinal if kind in ON_GPU else None,
        read_only=bool(flags & (_READ_ONLY | _IS_COPIED)),  # what is written to a producer's copy would be lost
    )
