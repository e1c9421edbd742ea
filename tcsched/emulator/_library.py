"""The core's C interface (_core/api.h), for Python."""

import ctypes
from ctypes import POINTER, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from pathlib import Path

from tcsched._base.errors import Failed

PATH = Path(__file__).with_name("_libtcemu.so")
MESSAGE_BYTES = 8192


class Allocation(ctypes.Structure):
    _fields_ = (
        ("address", c_uint64),
        ("size", c_uint64),
        ("host", c_void_p),
        ("written", c_void_p),
        ("read_only", c_uint64),
    )


class LaunchArgs(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("cluster", c_uint32 * 3),
        ("programmatic", c_uint32),
        ("stream", c_void_p),
        ("shared_bytes", c_uint64),
        ("max_shared_bytes", c_uint64),
        ("params", c_char_p),
        ("param_bytes", c_uint64),
        ("allocations", POINTER(Allocation)),
        ("allocation_count", c_uint64),
        ("blocks", c_void_p),
        ("block_count", c_uint64),
        ("max_steps", c_uint64),
        ("checks", c_uint32),
        ("threads", c_uint32),
        ("counts", c_void_p),
        ("stop", POINTER(c_uint32)),
        ("blocks_run", POINTER(c_uint64)),
        ("touched_bytes", POINTER(c_uint64)),
    )


@cache
def core() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(PATH))
    except OSError as error:
        raise Failed(
            f"cannot load the emulator's core: {error}. Install tcsched again, with a C++17 compiler."
        ) from None
    library.tcemu_load.argtypes = (c_char_p, c_size_t, c_char_p, c_size_t)
    library.tcemu_load.restype = c_void_p
    library.tcemu_unload.argtypes = (c_void_p,)
    library.tcemu_unload.restype = None
    library.tcemu_create_stream.restype = c_void_p
    library.tcemu_destroy_stream.argtypes = (c_void_p,)
    library.tcemu_destroy_stream.restype = None
    library.tcemu_launch.argtypes = (c_void_p, POINTER(LaunchArgs), c_char_p, c_size_t)
    library.tcemu_encode_tensor_map.argtypes = (
        c_char_p,
        c_uint32,
        c_uint32,
        c_uint64,
        *[c_void_p] * 4,
        *[c_uint32] * 4,
    )
    library.tcemu_encode_tensor_map.restype = c_char_p
    return library
