"""Arrays of any size that cost only the memory that is touched. They are ordinary NumPy arrays, aligned to a page."""

import ctypes
import math
import mmap
import os
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000  # Linux; Python 3.10's mmap module lacks both
# A prime number of pages, so that no power-of-two stride meets the same values again soon.
_PERIOD_BYTES = 509 * mmap.PAGESIZE


def lazy_zeros(shape: int | Sequence[int], dtype: DTypeLike) -> np.ndarray:
    count = shape if isinstance(shape, int) else math.prod(shape)
    size = max(1, count * np.dtype(dtype).itemsize)
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    except OSError as error:  # as under a limit on the address space
        raise MemoryError(f"cannot map an array of {size} bytes: {error.strerror}") from None
    return np.frombuffer(pages, dtype, count).reshape(shape)


def lazy_random(shape: int | Sequence[int], dtype: DTypeLike, draw: Callable[[int], np.ndarray]) -> np.ndarray:
    """An array that repeats the values of one `draw(count)`, by mapping the same pages again and again."""
    array = lazy_zeros(shape, dtype)
    if array.nbytes <= _PERIOD_BYTES:
        array.reshape(-1)[:] = draw(array.size)
        return array
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    libc.mmap.restype = ctypes.c_void_p
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
    with os.fdopen(os.memfd_create("tcsched-pattern"), "wb") as pattern:
        pattern.write(np.asarray(draw(_PERIOD_BYTES // array.itemsize), dtype).tobytes())
        pattern.flush()
        for offset in range(0, array.nbytes, _PERIOD_BYTES):
            address, size = array.ctypes.data + offset, min(_PERIOD_BYTES, array.nbytes - offset)
            if libc.mmap(address, size, protection, flags, pattern.fileno(), 0) != address:
                raise MemoryError(f"cannot map an array of {array.nbytes} bytes: {os.strerror(ctypes.get_errno())}")
    return array
