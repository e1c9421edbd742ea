"""Fatbins, made by the nvFatbin that the wheels install."""

import ctypes
from typing import Any

from tcsched._base.errors import Failed
from tcsched._cuda.binary import cuda_of
from tcsched._cuda.wheels import load_library


def fatbin(ptx: str, cubin: bytes, arch: str) -> bytes:
    """One image with the cubin for a GPU and, uncompressed, the PTX for the emulator.

    It is made by the CUDA that made the code, since an older driver need not read a later one's container.
    """
    library, handle, size = load_library(cuda_of(ptx), "nvfatbin"), ctypes.c_void_p(), ctypes.c_size_t()
    library.nvFatbinGetErrorString.restype = ctypes.c_char_p

    def call(function: str, *arguments: Any) -> None:
        if status := library[function](*arguments):
            reason = (library.nvFatbinGetErrorString(status) or b"no description").decode(errors="replace")
            raise Failed(f"{function} failed for {arch}: {reason}")

    # The label keeps its `a`: the driver goes by it, and must not offer such code to a later GPU.
    label, text = arch.removeprefix("sm_").encode(), ptx.encode() + b"\0"
    call("nvFatbinCreate", ctypes.byref(handle), (ctypes.c_char_p * 1)(b"-compress=false"), ctypes.c_size_t(1))
    try:
        call("nvFatbinAddCubin", handle, cubin, ctypes.c_size_t(len(cubin)), label, b"tcsched")
        call("nvFatbinAddPTX", handle, text, ctypes.c_size_t(len(text)), label, b"tcsched", b"")
        call("nvFatbinSize", handle, ctypes.byref(size))
        image = ctypes.create_string_buffer(size.value)
        call("nvFatbinGet", handle, image)
    finally:
        library.nvFatbinDestroy(ctypes.byref(handle))
    return image.raw
