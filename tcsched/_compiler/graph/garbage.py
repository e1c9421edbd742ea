"""Giving the memory of weights that a pass has replaced back to the system.

Python collects cycles by the count of objects and not their size, and glibc keeps freed blocks of up to 32 MB.
"""

import ctypes
import gc
import mmap
from pathlib import Path

_GROWTH_BYTES = 2**27  # a collection takes some tenths of a second once PyTorch is imported
_least_resident = 0  # since the last one


def collect_if_grown() -> None:
    global _least_resident
    if (resident := _resident()) > _least_resident + _GROWTH_BYTES and _least_resident:
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        _least_resident = _resident()
    else:
        _least_resident = min(_least_resident or resident, resident)


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
