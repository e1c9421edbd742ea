"""The functions that TVM looks up by name and calls back, replaced for a while."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tvm_ffi

from tcsched._base.locks import ForkSafeLock

COMPILE_CALLBACK = "tvm_callback_cuda_compile"
_lock = ForkSafeLock()


def compiling_with(compiler: Callable[[str], bytes]) -> contextlib.AbstractContextManager[None]:
    """Within the block, `compiler` makes the image of any CUDA source that TVM builds or loads."""
    return callback(COMPILE_CALLBACK, lambda source, *_: bytearray(compiler(source)))


@contextlib.contextmanager
def callback(name: str, function: Callable[..., Any]) -> Iterator[None]:
    with _lock:
        before = tvm_ffi.get_global_func(name, allow_missing=True)
        tvm_ffi.register_global_func(name, function, override=True)
        try:
            yield
        finally:
            if before is None:
                tvm_ffi.remove_global_func(name)
            else:
                tvm_ffi.register_global_func(name, before, override=True)
