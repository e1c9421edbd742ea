"""Tensor maps for kernels that run in the emulator. A real driver's bytes are opaque, and differ from these."""

import ctypes
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from tcsched._base.errors import Refused, unknown
from tcsched.emulator._library import core

# CUtensorMapDataType. It has no signed byte, and a copy does not care.
_DATA_TYPES = {"int8": 0, "uint8": 0, "uint16": 1, "uint32": 2, "int32": 3, "uint64": 4, "int64": 5}
_DATA_TYPES |= {"float16": 6, "float32": 7, "float64": 8}
_SWIZZLES = (0, 32, 64, 128)


def encode_tensor_map(
    dtype: DTypeLike,
    address: int,
    dims: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    element_strides: Sequence[int] | None = None,
    swizzle_bytes: int = 0,
    nan_fill: bool = False,
) -> bytes:
    """Does what cuTensorMapEncodeTiled does. Dimensions go innermost first; `strides` are bytes and omit the first."""
    name, rank = np.dtype(dtype).name, len(dims)
    element_strides = [1] * rank if element_strides is None else element_strides
    if name not in _DATA_TYPES:
        raise Refused(unknown("tensor map type", name, _DATA_TYPES))
    if swizzle_bytes not in _SWIZZLES:
        raise Refused(unknown("swizzle", swizzle_bytes, map(str, _SWIZZLES)))
    described = f"dims {tuple(dims)}, strides {tuple(strides)} and box {tuple(box)}"
    if not rank == len(strides) + 1 == len(box) == len(element_strides):
        raise Refused(f"the ranks of a tensor map's {described} do not agree")
    encoded = ctypes.create_string_buffer(128)
    wide = [(ctypes.c_uint64 * len(values))(*values) for values in (dims, strides)]
    narrow = [(ctypes.c_uint32 * rank)(*values) for values in (box, element_strides)]
    swizzle = _SWIZZLES.index(swizzle_bytes)
    rule = core().tcemu_encode_tensor_map(
        encoded, _DATA_TYPES[name], rank, address, *wide, *narrow, 0, swizzle, 0, nan_fill
    )
    if rule:
        raise Refused(f"no tensor map has {described}: {rule.decode()}")
    return encoded.raw
